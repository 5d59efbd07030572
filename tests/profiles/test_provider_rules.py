"""The fields and efforts that only some providers and models refuse."""

import pytest

from agentspec.adapters.fitting import messages_body, openai_body
from agentspec.adapters.fitting.families import profile_of, provider_at
from agentspec.config import RemoteModelSettings

LABELS = {"store": False, "user": "ada", "metadata": {"run": "1"}}


@pytest.mark.parametrize(
    ("model", "kept"),
    [("mistral", {"metadata"}), ("gemini", {"user"}), ("groq", {"user", "metadata"}), ("azure", set(LABELS))],
)
def test_bookkeeping_is_left_out_only_where_it_is_refused(post, upstream, model, kept):
    post("chat", model, **LABELS)
    assert LABELS.keys() & upstream.received.keys() == kept


def test_a_seed_and_a_limit_get_the_names_that_the_provider_reads(post, upstream):
    post("chat", "mistral", seed=7)
    assert upstream.received["random_seed"] == 7
    post("chat", "ollama", seed=7, max_completion_tokens=50)
    assert (upstream.received["seed"], upstream.received["max_tokens"]) == (7, 50)


@pytest.mark.parametrize(("model", "asked"), [("openai", "minimal"), ("azure", "minimal"), ("gemini", "none")])
def test_an_effort_below_the_models_lowest_is_raised(post, upstream, model, asked):
    post("responses", model, reasoning={"effort": asked})
    assert (upstream.received.get("reasoning_effort") or upstream.received["reasoning"]["effort"]) == "low"


@pytest.mark.parametrize(
    ("model", "provider", "asked", "sent"),
    [
        ("gpt-5-pro", None, "low", "high"),
        ("gpt-5.4-pro", None, "none", "medium"),
        ("gpt-5.2-chat-latest", None, "high", "medium"),
        ("gpt-5.2", None, "none", "none"),
        ("gemini-4-neon", None, "max", "xhigh"),
        ("kimi-k3", "cerebras", "medium", "high"),
    ],
)
def test_a_model_with_few_efforts_gets_the_nearest(model, provider, asked, sent):
    assert openai_body.nearest_effort(asked, profile_of(model, provider)) == sent


def test_haiku_4_5_gets_one_of_temperature_and_top_p(post, upstream):
    post("chat", "bedrock", temperature=0.5, top_p=0.9)
    assert upstream.received["temperature"] == 0.5


@pytest.mark.parametrize(
    ("model", "thinking", "effort"),
    [
        ("claude-opus-4-8", {"type": "disabled"}, "max"),
        ("claude-haiku-5-5", {"type": "disabled"}, "high"),
        ("claude-sonnet-5-5", {"type": "between_tools"}, "high"),
        ("claude-fable-5", None, "max"),
    ],
)
def test_disabled_thinking_at_the_highest_effort(model, thinking, effort):
    body = {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}
    sent = messages_body.fitted(body, profile_of(model))
    assert (sent.get("thinking"), sent["output_config"]["effort"]) == (thinking, effort)


@pytest.mark.parametrize("url", ["https://api.groq.com", "https://api.cerebras.ai", "https://api.mistral.ai"])
def test_no_blank_reasoning_is_added_where_the_field_is_refused(url):
    assert profile_of("kimi-k3").signs_calls == "reasoning_content"
    assert profile_of("kimi-k3", provider_at(url)).signs_calls is None


@pytest.mark.parametrize(
    ("choice", "effort"),
    [
        ("required", "none"),
        ({"type": "function", "name": "ls"}, "none"),
        ({"type": "allowed_tools", "mode": "auto"}, "high"),
        ("auto", "high"),
    ],
)
def test_deepseek_on_responses_stops_thinking_for_a_forced_call(choice, effort):
    entry = RemoteModelSettings(kind="responses", provider="deepseek")
    body = {"tool_choice": choice, "reasoning": {"effort": "high"}}
    sent = openai_body.fitted_responses(body, profile_of("deepseek-flash", entry.provider))
    assert sent["reasoning"] == {"effort": effort}
