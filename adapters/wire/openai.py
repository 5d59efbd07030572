"""What OpenAI's two protocols have in common."""

from collections.abc import Iterable
from typing import Any

from agentspec.adapters.wire import thinking
from agentspec.adapters.wire.errors import raw_error
from agentspec.adapters.wire.fields import JsonFields, present
from agentspec.adapters.wire.quirks import ModelQuirks
from agentspec.core.errors import CONTEXT_OVERFLOW, ApiError
from agentspec.core.events import TokenLogprob
from agentspec.core.jsontext import Json
from agentspec.core.request import OutputFormat, Request, Tool, ToolChoice

KEY_HEADER = ("authorization", "Bearer ")
PASSED_HEADERS = ("openai-beta",)

# Bookkeeping and hints, which do not change what the model is asked. docs/protocols.md lists them.
HARMLESS_FIELDS = frozenset(
    {"user", "metadata", "safety_identifier", "service_tier", "store", "stream_options"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


def read_cache_mark(part: JsonFields) -> Json | None:
    """OpenAI's own mark, or Anthropic's as other gateways accept it."""
    explicit = {"type": "ephemeral"} if part.raw.get("prompt_cache_breakpoint") else None
    return part.get("cache_control", dict) or explicit


def read_tool_choice(body: JsonFields, *, nested: bool) -> ToolChoice | None:
    """None for a form that no other protocol has. `nested`: a tool's name is inside a field named after its type."""
    choice = body.get("tool_choice", str, dict)
    parallel = body.get("parallel_tool_calls", bool) is not False
    if choice is None:
        return ToolChoice(parallel=parallel)
    if isinstance(choice, str):
        return ToolChoice(body.choice("tool_choice", ("auto", "none", "required")), None, parallel)
    named = body.child("tool_choice")
    if (kind := named.text("type")) not in ("function", "custom"):
        return None
    return ToolChoice("required", (named.child(kind) if nested else named).text("name"), parallel)


def untranslatable_choice(body: JsonFields, choice: ToolChoice | None) -> list[str]:
    return [] if choice else [f"tool_choice.{body.raw['tool_choice']['type']}"]


def write_parameters(tool: Tool) -> Json:
    """OpenAI refuses an object schema that lists no properties."""
    parameters = tool.parameters or {"type": "object"}
    return parameters if "properties" in parameters else parameters | {"properties": {}}


def write_tool_choice(request: Request) -> Json:
    """All but a forced tool's name, which the two protocols put in different places."""
    choice = request.tool_choice
    mode = {"type": "function"} if choice.name else None if choice.mode == "auto" else choice.mode
    return present(tool_choice=mode, parallel_tool_calls=None if choice.parallel else False) if request.tools else {}


def read_output_format(kind: JsonFields, details: JsonFields) -> OutputFormat | None:
    match kind.choice("type", ("text", "json_object", "json_schema")) if kind.raw else "text":
        case "json_schema":
            return OutputFormat(
                details.get("schema", dict), details.get("name", str), bool(details.get("strict", bool))
            )
        case "json_object":
            return OutputFormat(None)
    return None


def write_schema(output: OutputFormat) -> Json:
    return {
        "name": output.name or "reply",
        "schema": output.schema,
        "strict": output.strict and is_strict(output.schema),
    }


def is_strict(schema: Any) -> bool:
    """OpenAI enforces a schema only if each object requires all its properties and allows no others."""
    if isinstance(schema, list):
        return all(map(is_strict, schema))
    if not isinstance(schema, dict):
        return True
    properties = schema.get("properties")
    if schema.get("type") == "object" and isinstance(properties, dict):
        required = set(map(str, listed)) if isinstance(listed := schema.get("required"), list) else set()
        if schema.get("additionalProperties") is not False or not required.issuperset(properties):
            return False
    return all(map(is_strict, schema.values()))


def with_postscript(items: list[Json], request: Request, quirks: ModelQuirks, text_type: str) -> list[Json]:
    if request.postscript is None:
        return items
    if quirks.cache_breakpoints and items:
        # Left alone, these models cache only up to the last message, which the next request will not have.
        items = [*items[:-1], _with_breakpoint(items[-1], text_type)]
    return [*items, {"role": "user", "content": request.postscript}]


def _with_breakpoint(item: Json, text_type: str) -> Json:
    field = "output" if "output" in item else "content"
    if not (content := item.get(field)) or not isinstance(content, str | list):
        return item
    *before, last = [{"type": text_type, "text": content}] if isinstance(content, str) else content
    return item | {field: [*before, last | {"prompt_cache_breakpoint": {"mode": "explicit"}}]}


def write_sampling(request: Request, quirks: ModelQuirks) -> Json:
    return present(temperature=request.sampling.temperature, top_p=request.sampling.top_p) if quirks.sampling else {}


def effort(request: Request, quirks: ModelQuirks) -> str | None:
    if quirks.reasoning == "none":
        return None
    asked = thinking.effort_of(request)
    if request.native and request.native.protocol == "messages":
        # A client of Anthropic's did not choose its level for this model, so keep to the three that all take.
        level = {"none": None, "xhigh": "high", "max": "high"}
        return level.get(asked or "none", asked)
    return asked


def read_logprob(entry: JsonFields) -> TokenLogprob:
    alternatives = tuple(map(read_logprob, entry.children("top_logprobs")))
    spelling = entry.get("bytes", list)
    utf8 = None if spelling is None else bytes(spelling)
    return TokenLogprob(entry.text("token"), entry.get("logprob", int, float) or 0.0, utf8, alternatives)


def write_logprobs(tokens: Iterable[TokenLogprob]) -> list[Json]:
    def entry(token: TokenLogprob) -> Json:
        utf8 = token.token.encode(errors="replace") if token.utf8 is None else token.utf8
        return {"token": token.token, "logprob": token.logprob, "bytes": list(utf8)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.alternatives))} for token in tokens]


def write_error(error: ApiError, protocol: str) -> Json:
    kind = "server_error" if error.status >= 500 else "rate_limit_error" if error.status == 429 else None
    raw = raw_error(error, protocol)
    details = {"message": error.message, "type": kind or "invalid_request_error", "param": error.param}
    details |= {"code": error.code} | raw.get("error", {})
    if error.code == CONTEXT_OVERFLOW:
        details["code"] = CONTEXT_OVERFLOW
    return raw | {"error": details}


def as_data_url(file_data: str) -> str:
    return file_data if file_data.startswith("data:") else f"data:application/pdf;base64,{file_data}"
