"""Builds and reads a fork's probe for Chat Completions servers that can continue an assistant turn.

These are vLLM, SGLang and llama.cpp.
"""

from agentspec.adapters.backends.local.formats import ToolCallFormat, before_a_call
from agentspec.adapters.backends.local.parser import ReplyParser
from agentspec.adapters.wire.fields import others
from agentspec.core.errors import UpstreamError
from agentspec.core.events import Event, Logprobs
from agentspec.core.jsontext import Json
from agentspec.core.request import ForkProbePrefix, Request, Tool

_NOT_FOR_A_PROBE = (
    *("stream_options", "max_completion_tokens", "n", "stop", "presence_penalty", "frequency_penalty"),
    # A server's grammar would start afresh in the middle of the call that the probe has begun.
    *("structured_outputs", "regex", "ebnf"),
    # The reply is still running under its id.
    *("request_id", "rid"),
    # vLLM's and SGLang's own, which change when a probe ends or how its tokens are spelled.
    *("echo", "min_tokens", "ignore_eos", "return_tokens_as_token_ids"),
)


def streamed(body: Json) -> Json:
    """Return the body with streaming on, even if the client wants the reply whole.

    A reply can only be forked while it is being written.
    """
    if body.get("stream") or (body.get("n") or 1) > 1:
        return body
    return body | {"stream": True, "stream_options": {"include_usage": True}}


def continuing(body: Json, request: Request, probe: ForkProbePrefix, form: ToolCallFormat) -> Json:
    """Return the body of a probe, which continues the reply so far with the start of a tool call.

    The tools stay as they are, so that the server's prefix cache hits. The probe is not streamed, because llama.cpp
    streams no logprobs with tools.
    """
    thought = form.thought
    reasoning = ""
    if probe.reasoning:
        reasoning = thought.opening + thought.padding + probe.reasoning.lstrip()
    if reasoning and probe.text:
        reasoning = reasoning.rstrip("\n") + thought.ending
    begun = {"role": "assistant", "content": reasoning + probe.text + before_a_call(probe, form) + form.call_start}
    probe_body = others(body, _NOT_FOR_A_PROBE) | {
        "messages": [*body["messages"], begun],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "stream": False,
        "temperature": 0,
        "max_tokens": request.max_tokens,
        "logprobs": True,
        "top_logprobs": 1,
    }
    if form.closing:
        probe_body["stop"] = [form.closing]
    return probe_body


def read(answer: list[Event], request: Request, form: ToolCallFormat) -> list[Event]:
    """Parse a probe's tool call from the tokens in its logprobs.

    A server's own parsers may take the rest of a call for reasoning, or for text.
    """
    tokens = tuple(token for event in answer if isinstance(event, Logprobs) for token in event.tokens)
    if not tokens:
        raise UpstreamError("The server gave no log probabilities.")
    text = b"".join(token.token.encode() if token.utf8 is None else token.utf8 for token in tokens)
    tools = {tool.name: tool.parameters for tool in request.tools if isinstance(tool, Tool)}
    parser = ReplyParser(form, tools, single_call=True)
    return [Logprobs(tokens), *parser.feed(form.call_start + text.decode(errors="replace")), *parser.close()]
