"""What each provider refuses in a request's body. The rules share no code with the proxy's profiles."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tests.support.providers import protocol_of

THREE_EFFORTS = (None, "low", "medium", "high")
OPEN_SERVER_FIELDS = {"chat_template_kwargs", "min_p", "top_k", "repetition_penalty"}
UNIONS = {"anyOf", "oneOf", "allOf"}


def replies(body: dict) -> list[dict]:
    return [message for message in body["messages"] if message["role"] == "assistant"]


def is_forced(body: dict) -> bool:
    choice = body.get("tool_choice", "auto")
    return (choice["type"] if isinstance(choice, dict) else choice) not in ("auto", "none")


def anthropic(body: dict) -> Iterator[str]:
    thinking = body.get("thinking", {}).get("type")
    if "haiku-4-5" in body["model"]:
        if thinking == "adaptive" or "effort" in body.get("output_config", {}):
            yield "adaptive thinking is not supported on this model"
        if "temperature" in body and "top_p" in body:
            yield "temperature and top_p cannot go together"
        if any(message["role"] == "system" for message in body["messages"]):
            yield "This model takes no system role"
    else:
        if is_forced(body):
            yield 'tool_choice: type "tool" and "any" are not supported for this model'
        if thinking in ("enabled", "disabled"):
            yield f"thinking.type.{thinking} is not supported for this model"
        if {"temperature", "top_p", "top_k"} & set(body):
            yield "sampling settings are not supported for this model"
    if any(UNIONS & set(tool["input_schema"]) for tool in body.get("tools", [])):
        yield "input_schema does not support oneOf, allOf, or anyOf at the top level"
    for block in (block for reply in replies(body) for block in reply["content"] if isinstance(block, dict)):
        if block["type"] == "thinking" and block["signature"] != f"signed:{block['thinking']}":
            yield "Invalid signature in thinking block"


def openai_responses(body: dict) -> Iterator[str]:
    if body.get("reasoning", {}).get("effort") == "minimal":
        yield "This model has no minimal effort"
    if "temperature" in body and body.get("reasoning", {}).get("effort") != "none":
        yield "Unsupported parameter: 'temperature'"
    if any(UNIONS & set(tool["parameters"]) for tool in body.get("tools", [])):
        yield "schema must not have anyOf at the top level"
    for item in body["input"]:
        if item.get("type") == "reasoning" and not item.get("encrypted_content", "").startswith("signed:"):
            yield "The encrypted content could not be verified"


def openai_chat(body: dict) -> Iterator[str]:
    if body.get("reasoning_effort") == "minimal":
        yield "This model has no minimal effort"
    if body.get("tools") and body.get("reasoning_effort") != "none":
        yield "Function tools are not supported while reasoning"
    if "max_tokens" in body:
        yield "The limit has another name for this model"
    if OPEN_SERVER_FIELDS & set(body):
        yield "Unrecognized request argument"


def gemini(body: dict) -> Iterator[str]:
    if {"store", "metadata", *OPEN_SERVER_FIELDS} & set(body):
        yield "The request has a field of an unknown name"
    if body.get("reasoning_effort") not in THREE_EFFORTS:
        yield "This model has no such thinking level"
    if any(not reply["tool_calls"][0].get("extra_content") for reply in replies(body) if reply.get("tool_calls")):
        yield "Function call is missing a thought_signature"


def openrouter(body: dict) -> Iterator[str]:
    if is_forced(body):
        yield "Provider returned error: a forced tool_choice is not supported"
    if json.dumps(body).count('"cache_control"') > 4:
        yield "A maximum of 4 blocks with cache_control may be provided"


def deepseek(body: dict) -> Iterator[str]:
    if body.get("reasoning_effort") == "none":
        yield "unknown variant of effort"
    if body.get("response_format", {}).get("type") == "json_schema":
        yield "This response_format type is unavailable now"
    if body.get("thinking") == {"type": "disabled"}:
        return
    if is_forced(body):
        yield "This tool_choice is not supported while the model thinks"
    if body.get("tools") and any(reply.get("reasoning_content") is None for reply in replies(body)):
        yield "The `reasoning_content` must be passed back to the API."


def mistral(body: dict) -> Iterator[str]:
    if {"max_completion_tokens", "seed", "store", "user", "safety_identifier", *OPEN_SERVER_FIELDS} & set(body):
        yield "Extra inputs are not permitted"
    if any(set(one) - {"role", "content", "tool_calls"} for one in replies(body)):
        yield "Extra inputs are not permitted"
    if "tool system" in " ".join(message["role"] for message in body["messages"]):
        yield "Expected the role 'assistant' after role 'tool'"
    for call in (call for reply in replies(body) for call in reply.get("tool_calls", [])):
        if not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
            yield "Tool call id must be a-z, A-Z, 0-9, with a length of 9"


def gpt_oss_host(body: dict) -> Iterator[str]:
    if body.get("reasoning_effort") not in THREE_EFFORTS:
        yield "The effort must be one of `low`, `medium`, or `high`"
    if any("reasoning_content" in reply for reply in replies(body)):
        yield "property 'reasoning_content' is unsupported"


def groq(body: dict) -> Iterator[str]:
    if "store" in body:
        yield "property 'store' is unsupported"
    yield from gpt_oss_host(body)


def chat_template(body: dict) -> Iterator[str]:
    if any(message["role"] == "system" for message in body["messages"][1:]):
        yield "System message must be at the beginning."


@dataclass(frozen=True)
class Provider:
    kind: str
    model: str
    refusals: Callable[[dict], Iterator[str]]
    settings: dict = field(default_factory=dict)


PROVIDERS = {
    "openai": Provider("responses", "gpt-5.6", openai_responses),
    "azure": Provider("openai", "production", openai_chat, {"family": "gpt-5.6"}),
    "anthropic": Provider("anthropic", "claude-opus-5-5", anthropic),
    "bedrock": Provider("anthropic", "us.anthropic.claude-haiku-4-5-20251001-v1:0", anthropic),
    "vertex": Provider("anthropic", "claude-sonnet-5-5@default", anthropic),
    "gemini": Provider("openai", "gemini-3.8-flash", gemini),
    "openrouter": Provider("openai", "anthropic/claude-opus-5.5", openrouter),
    "deepseek": Provider("openai", "deepseek-flash", deepseek),
    "mistral": Provider("openai", "mistral-small-latest", mistral),
    "groq": Provider("openai", "openai/gpt-oss-120b", groq),
    "cerebras": Provider("openai", "gpt-oss-120b", gpt_oss_host),
    "vllm": Provider("openai", "Qwen/Qwen3-8B", chat_template, {"server": "vllm"}),
    "sglang": Provider("openai", "Qwen/Qwen3-8B", chat_template, {"server": "sglang"}),
    "ollama": Provider("openai", "qwen3:8b", chat_template),
}


def refusing(script: Callable) -> Callable:
    """Wraps a script in the rules of the provider that the path begins with. A refused call has a `refusal`."""

    def answer(call) -> None:
        call.refusal = next(PROVIDERS[call.path.split("/")[1]].refusals(call.body), None)
        if call.refusal is None:
            script(call)
            return
        error = {"error": {"type": "invalid_request_error", "message": call.refusal}}
        call.answer(error | ({"type": "error"} if protocol_of(call) == "messages" else {}), 400)

    return answer
