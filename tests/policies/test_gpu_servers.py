"""The config in docs/gpu.md, before a script that takes only what both vLLM and SGLang document."""

import json
import re
import threading
from pathlib import Path

import httpx
import pytest

from agentspec.assembly import build_catalog, open_store
from agentspec.config import load_config
from tests.policies.conftest import calling
from tests.support.agents import AGENTS, SCHEMA
from tests.support.providers import Say
from tests.support.proxy import serving_here
from tests.support.upstream import chunk

PAGE = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
# The fields of both servers' ChatCompletionRequest that we have a use for. SGLang ignores add_generation_prompt.
FIELDS = {
    *("model", "messages", "stream", "stream_options", "max_tokens", "max_completion_tokens", "stop", "seed", "n"),
    *("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs"),
    *("top_logprobs", "tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort", "user"),
    *("continue_final_message", "add_generation_prompt", "chat_template_kwargs"),
}
CLIENTS_OWN = {"request_id", "min_tokens"}


def violations(body):
    last, tools, continuing = body["messages"][-1], body.get("tools"), body.get("continue_final_message")
    constrained = "response_format" in body or body.get("tool_choice", "auto") not in ("auto", "none")
    vllms_own = set() if body["model"] == "weak" else {"thinking_token_budget"}
    rules = {
        "unknown fields": set(body) - FIELDS - vllms_own - (set() if continuing else CLIENTS_OWN),
        "stream_options without a stream": "stream_options" in body and not body.get("stream"),
        "top_logprobs without logprobs": body.get("top_logprobs") and not body.get("logprobs"),
        "an empty list of tools": tools == [],
        "tool_choice without tools": body.get("tool_choice", "none") != "none" and not tools,
        "a tool that is no function": any(tool["type"] != "function" for tool in tools or ()),
        "an unknown effort": body.get("reasoning_effort")
        not in (None, "none", "minimal", "low", "medium", "high", "xhigh", "max"),
        "a limit beyond the window": (body.get("max_tokens") or 0) > 32_768,
        "continuing, and a new turn too": continuing and body.get("add_generation_prompt", True),
        "continuing what is not an assistant's text": continuing
        and not (last["role"] == "assistant" and isinstance(last["content"], str)),
        "SGLang would make the last turn the user's": last["role"] == "assistant" and not continuing,
        "a grammar that would begin again after the continued text": continuing and constrained,
    }
    return [rule for rule, broken in rules.items() if broken]


@pytest.fixture
def proxy(models, tmp_path):
    (example,) = [one for one in re.findall(r"```toml\n(.*?)```", PAGE, re.S) if "fork" in one]
    example = re.sub(r"http://127.0.0.1:\d+", models.server.url, example)
    example = example.replace('"Qwen/Qwen3-4B"', '"weak"')
    (tmp_path / "agentspec.toml").write_text(f'state_dir = "state"\n{example}')
    config = load_config(tmp_path / "agentspec.toml")
    with serving_here(build_catalog(config, store := open_store(config)), store) as running:
        yield running
    assert [problem for call in models.server.calls for problem in violations(call.body)] == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", AGENTS)
def test_review_and_the_cascade_send_only_what_they_take(proxy, models, protocol, stream):
    models.weak = calling(("cat", {"p": "a"}), reasoning="Hmm.")
    agent = AGENTS[protocol](proxy, stream)
    assert agent.ask("any", thinking=True).calls
    agent.answer("It is empty.")
    models.weak = Say("A draft.")
    assert agent.ask("any", thinking=True).text == "A draft."
    assert AGENTS[protocol](proxy, stream, tools=()).ask("any").text == "A draft."
    assert {"weak", "judge"} <= set(models.take())


@pytest.mark.parametrize("fields", [{"request_id": "1", "min_tokens": 200}, {"max_tokens": 64_000, "stream": True}])
def test_a_probe_is_a_plain_continuation(proxy, models, fields):
    probed = threading.Event()

    def script(call):
        if call.body.get("continue_final_message"):
            probed.set()
            return Say("x")(call)
        opening, *rest = Say(calls=(("call_1", "cat", json.dumps({"p": "a"})),)).events("chat")
        call.begin_stream()
        call.send(opening, opening | chunk(reasoning="I should look."))  # vLLM's name for it
        probed.wait(20)
        return call.send(*rest, b"")

    models.server.script = script
    tools = [{"type": "function", "function": {"name": "cat", "parameters": SCHEMA}}]
    body = {"model": "forked", "messages": [{"role": "user", "content": "Look."}], "tools": tools} | fields
    response = httpx.post(
        f"{proxy.url}/v1/chat/completions", json=body, headers={"x-agentspec-reads": '{"cat": 2}'}, timeout=60
    )
    assert (response.status_code, probed.is_set()) == (200, True)
