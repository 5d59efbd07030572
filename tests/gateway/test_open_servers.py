"""Models behind vLLM, SGLang and llama.cpp: their fields, their templates' rules, their errors and their lists."""

import json

import pytest
from pydantic import ValidationError

from agentspec.adapters.wire.servers import server_of
from agentspec.config import RemoteModelSettings
from tests.gateway.conftest import each_client, each_mode, each_upstream, events_of
from tests.support.providers import DONE, Say
from tests.support.upstream import chunk

HI = {"role": "user", "content": "hi"}
YES = {"role": "assistant", "content": "yes"}
EXTRAS = {"min_p": 0.1, "repetition_penalty": 1.2, "chat_template_kwargs": {"style": "terse"}}
LIMITS = {"chat": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
ON, OFF = ({"enable_thinking": state, "thinking": state} for state in (True, False))


@pytest.fixture(scope="module")
def servers(start):
    models = {name: {"kind": "openai", "server": name} for name in ("vllm", "sglang", "llama.cpp")}
    models["gpt"] = {"kind": "openai", "model": "gpt-5"}
    models["gpt-dropping"] = models["gpt"] | {"drop": list(EXTRAS)}
    models["haiku"] = {"kind": "anthropic", "model": "claude-haiku-4-5"}
    return start(models=models)


def turns(client, *messages):
    return {"input" if client == "responses" else "messages": list(messages)}


@each_client
def test_extra_fields_reach_a_server_as_the_client_sent_them(post, upstream, client):
    assert post(client, "chat", **EXTRAS).status_code == 200
    assert upstream.received.items() >= EXTRAS.items()


@pytest.mark.parametrize(("client", "model"), [("messages", "gpt"), ("chat", "messages"), ("chat", "responses")])
def test_they_are_refused_by_name_toward_a_provider(servers, post, upstream, client, model):
    refused = post(client, model, via=servers, **EXTRAS)
    assert (refused.status_code, upstream.calls) == (400, [])
    assert all(name in refused.json()["error"]["message"] for name in EXTRAS)

    neutral = {"min_p": 0, "repetition_penalty": 1, "chat_template_kwargs": {}}
    assert post(client, model, via=servers, **neutral).status_code == 200
    assert post(client, "gpt-dropping", via=servers, **EXTRAS).status_code == 200
    assert not any(call.body.keys() & EXTRAS.keys() for call in upstream.calls)


@pytest.mark.parametrize("name", ["add_generation_prompt", "include_reasoning"])
def test_a_switch_that_is_on_by_default_is_refused_only_when_it_is_off(post, name):
    assert post("chat", "messages", **{name: True}).status_code == 200
    assert post("chat", "messages", **{name: False}).json()["error"]["param"] == name


@pytest.mark.parametrize(
    ("url", "model", "server"),
    [
        ("https://api.openai.com", "anything", "provider"),
        ("https://api.groq.com/openai/v1", "qwen/qwen3-32b", "provider"),
        ("https://gateway.example", "prod-gpt-5-mini", "provider"),
        ("https://gateway.example", "openai/gpt-oss-20b", "unknown"),
        ("http://localhost:8080", "Qwen3-14B-Gemini-3-Pro-Distill", "unknown"),
        ("http://localhost:8080", "someone/Novel-8B-Claude-Opus-Reasoning", "unknown"),
        ("https://notopenai.com", "allenai/olmo3", "unknown"),
    ],
)
def test_providers_are_known_by_address_or_model_unless_the_server_is_named(url, model, server):
    assert (server_of(None, url, model), server_of("vllm", url, model)) == (server, "vllm")


def test_only_a_chat_completions_entry_names_its_server():
    with pytest.raises(ValidationError, match='only with kind = "openai"'):
        RemoteModelSettings(kind="anthropic", server="vllm")


@pytest.mark.parametrize(
    ("client", "fields", "server", "sent"),
    [
        ("messages", {}, "vllm", {"chat_template_kwargs": OFF}),
        ("messages", {"thinking": {"type": "adaptive"}}, "vllm", {"chat_template_kwargs": ON}),
        *(
            (
                "messages",
                {"thinking": {"type": "enabled", "budget_tokens": 50}},
                server,
                {"chat_template_kwargs": ON} | budget,
            )
            for server, budget in [
                ("vllm", {"thinking_token_budget": 50}),
                ("llama.cpp", {"thinking_budget_tokens": 50}),
                ("sglang", {}),
            ]
        ),
        ("messages", {"chat_template_kwargs": {"thinking": True}}, "sglang", {"chat_template_kwargs": ON}),
        ("messages", {"chat_template_kwargs": {"enable_thinking": None}}, "vllm", {"chat_template_kwargs": OFF}),
        *(
            ("messages", {"chat_template_kwargs": effort}, "vllm", {"chat_template_kwargs": switches | effort})
            for effort, switches in [({"reasoning_effort": "none"}, OFF), ({"reasoning_effort": "high"}, ON)]
        ),
        ("responses", {}, "vllm", {}),
        ("responses", {"reasoning": {"effort": "none"}}, "vllm", {"chat_template_kwargs": OFF}),
        (
            "responses",
            {"reasoning": {"effort": "high"}, "thinking_token_budget": 0},
            "vllm",
            {"chat_template_kwargs": OFF},
        ),
        ("responses", {"repetition_penalty": 1.1, "top_k": 5}, "llama.cpp", {"repeat_penalty": 1.1, "top_k": 5}),
        ("responses", {"repeat_penalty": 1.1, "min_p": 0}, "vllm", {"repetition_penalty": 1.1, "min_p": 0}),
        ("chat", {"repetition_penalty": 0}, "llama.cpp", {"repetition_penalty": 0}),
    ],
)
def test_a_named_server_is_asked_in_its_own_fields(servers, post, upstream, client, fields, server, sent):
    assert post(client, server, via=servers, **fields).status_code == 200
    usual = ("model", "messages", "stream", "max_tokens", "reasoning_effort")
    assert {name: value for name, value in upstream.received.items() if name not in usual} == sent


def test_a_budget_that_the_server_was_not_started_for_is_left_out(servers, post, upstream):
    refusal = {"error": {"message": "thinking_token_budget is set but reasoning_config is not configured."}}
    upstream.script = lambda call: (
        call.answer(refusal, 400) if "thinking_token_budget" in call.body else Say("ok")(call)
    )
    assert post("messages", "vllm", via=servers, thinking={"type": "enabled", "budget_tokens": 50}).status_code == 200
    assert (
        post("chat", "vllm", via=servers, thinking_token_budget=50).json()["error"].items() >= refusal["error"].items()
    )


@pytest.mark.parametrize(
    ("fields", "budget", "effort"),
    [
        ({"thinking_token_budget": 3000}, 3000, "low"),
        ({"reasoning_budget_tokens": 20_000}, 20_000, "high"),
        ({"custom_params": {"thinking_budget": 10}}, 1024, "low"),
        ({"thinking_budget_tokens": 0, "reasoning_effort": "high"}, None, "none"),
        ({"thinking_budget_tokens": -1}, None, None),
        ({"thinking_budget": 0}, None, "none"),
        ({"enable_thinking": False}, None, "none"),
        ({"think": True}, 8192, "medium"),
        ({"think": "low"}, 2048, "low"),
    ],
)
def test_a_budget_becomes_what_a_provider_takes(servers, post, upstream, fields, budget, effort):
    post("chat", "haiku", via=servers, **fields)
    assert upstream.received.get("thinking", {}).get("budget_tokens") == budget
    post("chat", "responses", via=servers, **fields)
    assert upstream.received.get("reasoning", {}).get("effort") == effort


@each_client
@each_upstream
def test_a_limit_of_minus_one_is_none(post, upstream, client, kind):
    assert post(client, kind, **{LIMITS[client]: -1}).status_code == 200
    assert upstream.received.get(LIMITS[kind]) == (16_000 if kind == "messages" else None)


@each_client
@pytest.mark.parametrize(("name", "value"), [("min_p", 2), ("repeat_penalty", -1), ("chat_template_kwargs", "on")])
def test_a_bad_extra_field_is_named(post, client, name, value):
    response = post(client, "chat", **{name: value})
    assert (response.status_code, response.json()["error"]["message"].split()[0]) == (400, name)


@each_client
@each_upstream
def test_reasoning_tokens_are_reported_in_every_protocol(post, upstream, client, kind):
    fields = {
        "chat": ("completion_tokens_details", "reasoning_tokens"),
        "responses": ("output_tokens_details", "reasoning_tokens"),
        "messages": ("output_tokens_details", "thinking_tokens"),
    }
    reply = Say("ok").whole(kind)
    group, name = fields[kind]
    reply["usage"] = reply["usage"] | {group: {name: 5}}
    upstream.script = lambda call: call.answer(reply)
    group, name = fields[client]
    assert post(client, kind).json()["usage"][group][name] == 5


def test_message_start_counts_the_prompt_if_the_server_has(servers, post, upstream):
    usage = {"prompt_tokens": 12, "completion_tokens": 1, "reasoning_tokens": 1}
    upstream.streams(chunk(content="ok") | {"usage": usage}, chunk("stop"), DONE)
    events = events_of(post("messages", "sglang", via=servers, stream=True))
    assert upstream.received["stream_options"] == {"include_usage": True, "continuous_usage_stats": True}
    assert events[0]["message"]["usage"].items() >= {"input_tokens": 12, "output_tokens": 0}.items()
    assert events[-2]["usage"]["output_tokens_details"] == {"thinking_tokens": 1}


def test_opening_system_messages_become_one(post, upstream):
    post("responses", "chat", instructions="Be kind.", input=[{"role": "developer", "content": "Be brief."}, HI])
    assert upstream.received["messages"] == [{"role": "system", "content": "Be kind.\n\nBe brief."}, HI]


TEMPLATES = {
    "System message must be at the beginning.": lambda roles: "system" in roles[1:],
    "Conversation roles must alternate user/assistant/user/assistant/...": (
        lambda roles: roles[roles[0] == "system" :] != ["user", "assistant", "user"]
    ),
    "System role not supported": lambda roles: "system" in roles,
}


@each_client
@pytest.mark.parametrize(("complaint", "status"), list(zip(TEMPLATES, [400, 500, 400], strict=True)))
def test_system_messages_are_fitted_to_a_template_that_refuses_them(start, post, upstream, client, complaint, status):
    def script(call):
        if TEMPLATES[complaint]([message["role"] for message in call.body["messages"]]):
            return call.answer({"error": {"message": complaint, "code": status}}, status)
        return Say("ok")(call)

    upstream.script, via = script, start()
    history = turns(
        client, {"role": "system", "content": "Rules."}, HI, YES, HI, {"role": "system", "content": "Tick."}
    )
    assert post(client, "chat", via=via, **history).status_code == 200
    fitted = upstream.received["messages"]
    assert "Rules." in json.dumps(fitted[0])
    assert fitted[-1] == {"role": "user", "content": "hi\n\n<system-reminder>\nTick.\n</system-reminder>"}

    upstream.calls.clear()
    post(client, "chat", via=via, **history)
    assert [call.body["messages"] for call in upstream.calls] == [fitted]


@pytest.mark.parametrize(("replies", "status"), [([YES], 200), ([YES, YES], 400)])
def test_one_odd_conversation_does_not_cost_later_ones_their_system_message(start, post, upstream, replies, status):
    def script(call):
        if [message["role"] for message in call.body["messages"]] != ["user", "assistant", "user"]:
            return call.answer({"error": {"message": "Conversation roles must alternate"}}, 400)
        return Say("ok")(call)

    upstream.script = script
    via, history = start(), [{"role": "system", "content": "Rules."}, *replies, HI]
    assert post("chat", "chat", via=via, messages=history).status_code == status
    upstream.script = Say("ok")
    post("chat", "chat", via=via, messages=history)
    assert upstream.received["messages"] == history


def llama_error(status, kind, message):
    return status, {"error": {"code": status, "message": message, "type": kind}}


def vllm_error(message):
    return 400, {"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": 400}


OVERFLOWS = [
    llama_error(400, "exceed_context_size_error", "request (4476 tokens) exceeds the available context size"),
    llama_error(500, "server_error", "Context size has been exceeded."),
    vllm_error("The decoder prompt (length 44) is longer than the maximum model length of 16."),
    vllm_error("max_tokens must be at least 1, got -7584."),
    vllm_error("Input length (900 tokens) exceeds the maximum allowed length (512 tokens)."),
    (422, {"error": "Input validation error: `inputs` must have less than 512 tokens.", "error_type": "validation"}),
]


def failing(status, body, inside):
    return lambda call: call.stream(body) if inside else call.answer(body, status)


@each_client
@pytest.mark.parametrize("inside", [False, True], ids=["status", "inside a 200"])
def test_a_prompt_that_is_too_long_is_said_in_the_clients_words(post, upstream, client, inside):
    for kind in ("chat", client):
        for status, body in OVERFLOWS:
            upstream.script = failing(status, body, inside)
            response = post(client, kind, stream=True)
            error = response.json()["error"]
            assert response.status_code == 400, body
            if client == "messages":
                assert (error["type"], error["message"][:18]) == ("invalid_request_error", "prompt is too long")
            else:
                assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("kind", ["chat", "messages"])
@pytest.mark.parametrize("inside", [False, True], ids=["status", "inside a 200"])
@pytest.mark.parametrize(
    ("status", "body", "meaning"),
    [
        (*llama_error(503, "unavailable_error", "Loading model"), "overloaded_error"),
        (*llama_error(500, "server_error", "failed to load model: try a smaller context size"), "api_error"),
        (429, {"error": "Model is overloaded", "error_type": "overloaded"}, "rate_limit_error"),
        (404, {"error": {"type": "NotFoundError", "message": "The model `up` does not exist."}}, "not_found_error"),
    ],
)
def test_other_errors_keep_their_meaning(post, upstream, kind, inside, status, body, meaning):
    upstream.script = failing(status, body, inside)
    response = post("messages", kind, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (status, meaning)
    assert error["message"] in json.dumps(body)


@each_client
def test_an_overflow_in_mid_stream_is_its_last_event(post, upstream, client):
    upstream.streams(chunk(content="So"), b"error: %s\n\n" % json.dumps(OVERFLOWS[1][1]["error"]).encode())
    last = json.dumps(events_of(post(client, "chat", stream=True))[-1])
    assert ("prompt is too long" if client == "messages" else "context_length_exceeded") in last


def test_anthropics_word_on_a_limit_that_does_not_fit_is_unchanged(post, upstream):
    message = "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"
    body = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    upstream.script = failing(400, body, inside=False)
    assert post("messages", "messages").json() == body


@pytest.mark.parametrize("message", ["Invalid value for search_context_size.", "Unknown parameter: 'context_length'."])
def test_an_error_about_a_field_with_such_a_name_is_no_overflow(post, upstream, message):
    upstream.script = failing(*vllm_error(message), inside=False)
    assert post("messages", "chat").json()["error"]["message"] == message


@each_mode
@pytest.mark.parametrize(
    "message",
    [
        "'max_tokens' is too large: 32000. This model's maximum context length is 4096 tokens "
        "and your request has 2104 input tokens.",
        "max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=4096.",
    ],
)
def test_a_translated_limit_that_does_not_fit_is_left_to_the_server(post, upstream, stream, message):
    status, body = vllm_error(message)
    upstream.script = lambda call: call.answer(body, status) if "max_tokens" in call.body else Say("ok")(call)
    assert post("messages", "chat", stream=stream, max_tokens=32_000).status_code == 200
    assert post("chat", "chat", stream=stream, max_tokens=32_000).status_code == 400


@pytest.mark.parametrize(
    ("listed", "window"),
    [
        ([{"id": "other", "max_model_len": 1}, {"id": "up", "max_model_len": 4096}], 4096),
        ([{"id": "model.gguf", "meta": {"n_ctx": 2048, "n_ctx_train": 32_768}}], 2048),
        ([{"id": "model.gguf", "meta": {"n_ctx_train": 32_768}}], None),
        ([{"id": "other", "max_model_len": 1}, {"id": "up", "max_model_len": "many"}], None),
        ("none", None),
    ],
)
def test_models_tell_the_window_that_their_server_does(start, upstream, listed, window):
    upstream.script = lambda call: call.answer({"data": listed})
    via = start(requests_per_minute=1)
    assert via.openai().models.retrieve("chat").to_dict().get("max_model_len") == window
    assert via.anthropic().models.retrieve("chat").max_input_tokens == window
    assert len(upstream.calls) == 1


def test_a_server_that_is_silent_does_not_hold_up_the_list(start, upstream, monkeypatch):
    monkeypatch.setattr("agentspec.adapters.backends.remote.backend._LISTING_SECONDS", 0.1)
    upstream.script = lambda call: call.wait_for_hang_up()
    assert [model.to_dict().get("max_model_len") for model in start().openai().models.list()] == [None] * 3
