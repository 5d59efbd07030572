"""Each kind of request that a model would refuse. The upstream answers 400 to whatever is left unfitted."""

import json

import jsonschema
import pytest

from agentspec.adapters.fitting.families import FAMILIES, profile_of, provider_at
from agentspec.adapters.fitting.openai_body import nearest_effort
from agentspec.assembly import remote_backend
from agentspec.config import RemoteModelSettings
from agentspec.core.errors import SetupError
from tests.profiles.conftest import HI
from tests.profiles.refusals import PROVIDERS, refusing
from tests.support.agents import AGENTS
from tests.support.providers import PROTOCOLS, Say

CALL = ("call_1", "ls", '{"p": "."}')
FUNCTIONS = [{"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize("client", PROTOCOLS)
def test_a_forced_call_is_asked_for_in_words_only_where_it_is_refused(proxy, upstream, client):
    upstream.script = refusing(Say(calls=(CALL,), reasoning="Bound to the added words."))
    agent = AGENTS[client](proxy)
    for name in PROVIDERS:
        agent.history = [HI]
        heard = agent.ask(name, force="ls", thinking=True)
        assert heard.calls == [("ls", {"p": "."})]
        in_words = name in ("anthropic", "vertex", "openrouter")
        assert ("a call to the tool ls" in json.dumps(upstream.received)) == in_words, name
        assert ("ls" in json.dumps(upstream.received["tool_choice"])) != in_words, name
        assert bool(heard.reasoning) != in_words, name


@pytest.mark.parametrize(
    ("model", "asked", "thinking", "effort"),
    [
        ("anthropic", {"type": "disabled"}, None, "low"),
        ("vertex", {"type": "disabled"}, {"type": "between_tools"}, None),
        ("bedrock", {"type": "disabled"}, {"type": "disabled"}, None),
        ("bedrock", {"type": "adaptive"}, {"type": "enabled", "budget_tokens": 6750}, None),
        ("vertex", {"type": "enabled", "budget_tokens": 5000}, {"type": "adaptive", "display": "summarized"}, "medium"),
    ],
)
def test_thinking_takes_the_form_that_the_model_knows(post, upstream, model, asked, thinking, effort):
    post("messages", model, thinking=asked)
    assert upstream.received.get("thinking") == thinking
    assert upstream.received.get("output_config", {}).get("effort") == effort


def test_sampling_is_left_out_only_where_it_is_refused(post, upstream):
    post("messages", "anthropic", temperature=0.5)
    post("responses", "openai", temperature=0.5)
    post("responses", "openai", temperature=0.5, reasoning={"effort": "none"})
    post("messages", "bedrock", temperature=0.5)
    assert [call.body.get("temperature") for call in upstream.calls] == [None, None, 0.5, 0.5]


@pytest.mark.parametrize("model", ["anthropic", "openai"])
@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "allOf"])
def test_a_union_at_a_schemas_root_becomes_one_object(post, upstream, model, keyword):
    by_path = {"properties": {"id": {"type": "integer"}, "path": {"type": "string"}}, "required": ["id", "path"]}
    by_line = {"properties": {"id": {"type": "integer"}, "line": {"type": "integer"}}, "required": ["id", "line"]}
    schema = {keyword: [by_path, {"$ref": "#/$defs/by_line"}], "$defs": {"by_line": by_line}}
    post("messages", model, tools=[{"name": "ls", "input_schema": schema}])
    tool = upstream.received["tools"][0]
    sent = jsonschema.Draft202012Validator(tool.get("input_schema") or tool["parameters"])
    assert sent.is_valid({"id": 1, "path": "a", "line": 2})
    assert sent.is_valid({"id": 1, "line": 2}) == (keyword != "allOf")
    assert not sent.is_valid({"path": "a", "line": 2})
    assert not sent.is_valid({"id": 1, "path": "a", "line": "two"})


def test_gpt_on_chat_stops_reasoning_only_beside_tools(post, upstream):
    post("chat", "azure", reasoning_effort="high", max_tokens=50)
    post("chat", "azure", reasoning_effort="high", max_tokens=50, tools=FUNCTIONS)
    sent = [(call.body["reasoning_effort"], call.body["max_completion_tokens"]) for call in upstream.calls]
    assert sent == [("high", 50), ("none", 50)]


@pytest.mark.parametrize(("asked", "sent"), [("none", "low"), ("medium", "medium"), ("xhigh", "high")])
def test_an_effort_becomes_the_nearest_that_the_model_takes(post, upstream, asked, sent):
    post("responses", "groq", reasoning={"effort": asked})
    assert upstream.received["reasoning_effort"] == sent


def test_a_host_changes_the_profile_of_an_open_model():
    groq = provider_at("https://api.groq.com/openai/v1")
    assert nearest_effort("high", profile_of("qwen/qwen3-32b", groq)) == "default"
    assert nearest_effort("high", profile_of("qwen/qwen3-32b", provider_at("https://example.com"))) == "high"


def test_deepseek_is_told_to_stop_thinking_in_its_own_words(post, upstream):
    post("chat", "deepseek", reasoning_effort="none", max_completion_tokens=50)
    assert (upstream.received["thinking"], upstream.received["max_tokens"]) == ({"type": "disabled"}, 50)


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [("deepseek", None, " "), ("deepseek", "Own.", "Own."), ("mistral", "Hm.", None), ("groq", "Hm.", None)],
)
def test_past_reasoning_is_added_or_removed(post, upstream, model, given, sent):
    reply = {"role": "assistant", "content": "Hello.", "reasoning_content": given}
    post("chat", model, [HI, reply, HI], tools=FUNCTIONS)
    assert upstream.received["messages"][1].get("reasoning_content") == sent


def test_mistral_keeps_the_words_that_follow_a_result(post, upstream):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
    step = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "a"}]
    post("chat", "mistral", [HI, *step, {"role": "user", "content": "Be brief."}])
    assert upstream.received["messages"][-1] == {"role": "user", "content": "Be brief."}
    # Mistral's own API takes a user right after a result, but its models' chat template does not.
    assert upstream.received["messages"][-2]["role"] == "assistant"


def test_claude_behind_a_chat_gateway_gets_cache_marks(post, upstream):
    mark = {"type": "ephemeral", "ttl": "1h"}
    system = [{"type": "text", "text": "Rules.", "cache_control": mark}]
    post("messages", "openrouter", system=system)
    assert upstream.received["messages"] == [{"role": "system", "content": system}, HI]
    post("chat", "openrouter", [HI, {"role": "assistant", "content": "Hello."}, HI])
    assert ["cache_control" in str(message) for message in upstream.received["messages"]] == [True, False, True]
    post("messages", "ollama", system=system)
    assert "cache_control" not in str(upstream.received)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("prod-gpt-5-mini", "gpt-5"),
        ("gpt-6-luna", "gpt-5.6"),
        ("gpt-6.1-sol", "gpt-6-astra"),
        ("claude-sonnet-4.5", "claude-4-5"),
        ("claude-haiku-5-5", "claude-5"),
        ("claude-opus-5-6", "claude-opus-5-5"),
        ("claude-3-7-sonnet-latest", "claude-4"),
        ("claude-mythos-5", "claude-fable-5"),
        ("claude-fable-5-1", "claude-opus-5-5"),
        ("gpt-5.5-pro", "gpt-5.2-pro"),
        ("gpt-5.3-chat-latest", "gpt-5.1-chat"),
        ("allenai/olmo3", "generic"),
    ],
)
def test_a_name_shows_its_family(name, family):
    assert profile_of(name) == next(one.profile for one in FAMILIES if one.name == family)


def test_every_family_can_be_named_and_an_unknown_one_lists_them():
    for family in FAMILIES:
        remote_backend("m", RemoteModelSettings(kind="openai", family=family.name))
        assert profile_of(family.name) == family.profile
    with pytest.raises(SetupError, match=r"models\.m.*'gtp'.*claude-opus-5-5.*deepseek"):
        remote_backend("m", RemoteModelSettings(kind="openai", family="gtp"))


def test_an_output_schema_that_the_provider_lacks_is_refused_by_name(post, upstream):
    output = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    refusal = post("messages", "deepseek", output_config=output, status=400)
    assert 'drop = ["json_schema"]' in refusal["error"]["message"]
    assert upstream.calls == []
