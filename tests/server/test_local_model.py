"""The real SmolLM2-135M-Instruct, behind the real SDK, on a real socket."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.agents import AGENTS
from tests.support.models import SMALL_MODEL
from tests.support.proxy import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /completions

CONFIG = f"""
[models.fast]
kind = "local"
model = "{SMALL_MODEL}"
device = "cpu"
threads = 2

[models.plain]
kind = "local"
model = "{SMALL_MODEL}"
device = "cpu"
speculate = false
prefix_cache = false
threads = 1

[models.exact]
kind = "local"
model = "{SMALL_MODEL}"
precision = "float32"
kv_memory = "24MB"
"""
POEM = "The tide comes in, the tide goes out, the gulls complain and wheel about, the harbour lights come on."
COPY = [{"role": "user", "content": f"Repeat this sentence exactly: {POEM}"}]
MILD = {"min_p": 0.02, "repetition_penalty": 1.05}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Weather now.", "parameters": PARAMETERS}}
]
# So small a model needs an example.
OSLO = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'}}
WEATHER = [
    {"role": "user", "content": "Get the weather for the city Oslo."},
    {"role": "assistant", "tool_calls": [OSLO]},
    {"role": "tool", "tool_call_id": "a", "content": "Snow."},
    {"role": "user", "content": "Get the weather for the city Paris."},
]


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("local"), CONFIG) as running:
        yield running


@pytest.fixture
def client(proxy):
    """Each test is a new caller, and so starts with an empty cache."""
    with proxy.openai(uuid.uuid4().hex) as sdk:
        yield sdk


def ask(client, messages=COPY, model="fast", **options):
    return client.chat.completions.create(
        model=model, messages=messages, **{"temperature": 0, "max_tokens": 30} | options
    )


def text(reply):
    return reply.choices[0].message.content


@pytest.fixture(scope="module")
def reference():
    return AutoTokenizer.from_pretrained(SMALL_MODEL), AutoModelForCausalLM.from_pretrained(
        SMALL_MODEL, dtype="float32"
    )


def test_float32_writes_what_transformers_does(client, reference):
    tokenizer, model = reference
    prompt = tokenizer.apply_chat_template(COPY, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]

    reply = ask(client, model="exact")
    assert text(reply) == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt["input_ids"].shape[1], len(tokens))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_p": 0.9, "seed": 4, "extra_body": MILD}])
def test_reuse_drafts_and_batching_change_neither_text_nor_logprobs(client, sampling):
    conversations = [[{"role": "user", "content": f"{COPY[0]['content']} Verse {n}."}] for n in range(4)]
    plain = [ask(client, messages, "plain", logprobs=True, **sampling) for messages in conversations]
    fast = [ask(client, conversations[0], logprobs=True, **sampling)]
    with ThreadPoolExecutor(3) as threads:
        fast += threads.map(lambda messages: ask(client, messages, logprobs=True, **sampling), conversations[1:])

    assert [reply.choices for reply in fast] == [reply.choices for reply in plain]
    for replies, expected in [(fast, True), (plain, False)]:
        assert any(reply.usage.completion_tokens_details.accepted_prediction_tokens for reply in replies) == expected
        assert any(reply.usage.prompt_tokens_details.cached_tokens for reply in replies) == expected


def test_min_p_and_the_repetition_penalty_take_effect(client):
    plain = text(ask(client, max_tokens=12))
    assert text(ask(client, max_tokens=12, temperature=2, extra_body={"min_p": 1})) == plain
    assert text(ask(client, max_tokens=12, extra_body={"repeat_penalty": 2})) != plain
    with pytest.raises(openai.BadRequestError, match="repetition_penalty must be between"):
        ask(client, extra_body={"repetition_penalty": 0})


def test_a_plain_completion_is_what_transformers_writes(client, reference):
    tokenizer, model = reference
    prompt = tokenizer(POEM[:36], return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False, repetition_penalty=1.3)[0].tolist()
    given = prompt["input_ids"][0].tolist()

    options = {"model": "exact", "temperature": 0, "extra_body": {"repetition_penalty": 1.3}}
    reply = client.completions.create(prompt=POEM[:36], **options)
    assert reply.choices[0].text == tokenizer.decode(tokens[len(given) :], skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(given), len(tokens))
    echoed = client.completions.create(prompt=given, echo=True, **options)
    assert echoed.choices[0].text == POEM[:36] + reply.choices[0].text


def test_a_completions_choices_are_those_of_single_requests_streamed_or_not(client):
    prompts, options = ["One, two,", "Red, green,"], {"model": "fast", "max_tokens": 5, "logprobs": 2}
    singles = [client.completions.create(prompt=one, seed=seed, **options) for one in prompts for seed in (7, 8)]
    whole = client.completions.create(prompt=prompts, n=2, seed=7, **options)
    Completion.model_validate(whole.to_dict(), strict=True)
    assert [(one.text, one.logprobs) for one in whole.choices] == [
        (one.choices[0].text, one.choices[0].logprobs) for one in singles
    ]
    assert whole.usage.prompt_tokens == singles[0].usage.prompt_tokens + singles[2].usage.prompt_tokens
    assert whole.usage.completion_tokens == sum(one.usage.completion_tokens for one in singles)

    texts = [""] * 4
    for chunk in client.completions.create(prompt=prompts, n=2, seed=7, stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [one.text for one in whole.choices]


def test_a_completion_ends_at_a_stop_string(client):
    options = {"model": "fast", "prompt": "1, 2, 3,", "temperature": 0}
    (choice,) = client.completions.create(max_tokens=-1, stop=[", 7"], **options).choices
    assert (choice.text, choice.finish_reason) == (" 4, 5, 6", "stop")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": [[1], [10**30]]}, "prompt names token"),
        ({"prompt": ["Hello", "word " * 9000]}, "maximum context length"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"suffix": "!", "best_of": 2, "echo": True, "logprobs": 0}, "suffix, best_of, echo.logprobs cannot be"),
    ],
)
def test_a_completion_that_cannot_be_written_is_told_why(client, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.completions.create(**{"model": "fast", "prompt": "Hello"} | fields)


def test_message_start_counts_the_prompt_and_what_was_cached(proxy):
    sdk = proxy.anthropic(uuid.uuid4().hex)
    for is_cached in (False, True):
        first, *_, ending, _ = sdk.messages.create(model="fast", messages=COPY, max_tokens=2, stream=True)
        early, late = first.message.usage, ending.usage
        assert (early.input_tokens, early.cache_read_input_tokens) == (late.input_tokens, late.cache_read_input_tokens)
        assert (early.input_tokens > 0, early.cache_read_input_tokens > 0) == (True, is_cached)


def test_a_model_tells_the_window_that_it_enforces(client):
    window = client.models.retrieve("exact").max_model_len
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {window} tokens"):
        client.completions.create(model="exact", prompt=[1] * window)


def test_seeds_differ_and_no_seed_is_random(client):
    story = [{"role": "user", "content": "Invent a word."}]
    seeds = [{"seed": 1}, {"seed": 2}, {}, {}]
    assert len({text(ask(client, story, temperature=1.9, max_tokens=12, **seed)) for seed in seeds}) == 4


def test_a_stream_says_what_the_whole_reply_says(client):
    whole = ask(client, logprobs=True, top_logprobs=3)
    options = {"temperature": 0, "max_tokens": 30, "logprobs": True, "top_logprobs": 3}
    with client.chat.completions.stream(
        model="fast", messages=COPY, stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = stream.get_final_completion()

    assert (text(streamed), streamed.choices[0].finish_reason) == (text(whole), whole.choices[0].finish_reason)
    tokens = whole.choices[0].logprobs.content
    assert streamed.choices[0].logprobs.content == tokens
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == text(whole)
    assert all(len(token.top_logprobs) == 3 and token.top_logprobs[0].token == token.token for token in tokens)
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_replies_fit_the_sdks_types(proxy):
    body = {"model": "fast", "messages": WEATHER, "tools": TOOLS, "tool_choice": "required", "temperature": 0}
    url, body = f"{proxy.url}/v1/chat/completions", body | {"logprobs": True, "max_tokens": 20}
    ChatCompletion.model_validate_json(httpx.post(url, json=body, timeout=60).content, strict=True)
    *chunks, done = httpx.post(url, json=body | {"stream": True}, timeout=60).text.strip().split("\n\n")
    assert all(
        ChatCompletionChunk.model_validate_json(one.removeprefix("data: "), strict=True).choices for one in chunks
    )
    assert done == "data: [DONE]"


def test_limits_and_stop_strings_cut_the_reply(client):
    full = text(ask(client))
    stopped, short = ask(client, stop=["zzz", "ulls com"]), ask(client, max_tokens=7)
    assert (text(stopped), stopped.choices[0].finish_reason) == (full[: full.index("ulls com")], "stop")
    assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (7, "length")
    assert full.startswith(text(short))


def test_a_tool_call_streams_and_the_next_turn_reuses_it(client):
    named = {"type": "function", "function": {"name": "get_weather"}}
    with client.chat.completions.stream(
        model="fast", messages=WEATHER, tools=TOOLS, tool_choice=named, temperature=0, max_tokens=40
    ) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, len(pieces) > 2) == ("tool_calls", "get_weather", True)
    assert "Paris" in json.loads(call.function.arguments).values()

    first = ask(client, WEATHER, tools=TOOLS, tool_choice=named, max_tokens=40)
    history = [*WEATHER, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}]
    second = ask(client, history, tools=TOOLS, tool_choice="none")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert second.choices[0].message.tool_calls is None
    assert text(second)
    assert "<tool_call>" not in text(second)


def test_a_required_call_names_one_of_the_tools(client):
    clock = {"type": "function", "function": {"name": "get_time"}}
    for question in ("What is 2+2?", "Is it raining in Paris?"):
        reply = ask(client, [{"role": "user", "content": question}], tools=[*TOOLS, clock], tool_choice="required")
        assert reply.choices[0].message.tool_calls[0].function.name in ("get_weather", "get_time")


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]
    nights: int = pydantic.Field(ge=1, le=9)
    flying: bool


TRIP = [{"role": "user", "content": "Plan three nights in Paris, by train."}]


def test_each_sdk_parses_the_answer_that_it_asked_for(proxy, client):
    options = {"model": "fast", "extra_body": {"temperature": 0}}
    trips = [
        client.chat.completions.parse(messages=TRIP, response_format=Trip, **options).choices[0].message.parsed,
        client.responses.parse(input=TRIP, text_format=Trip, **options).output_parsed,
    ]
    schema = Trip.model_json_schema() | {"additionalProperties": False}
    output = {"format": {"type": "json_schema", "schema": schema}}
    message = proxy.anthropic().messages.create(messages=TRIP, output_config=output, max_tokens=99, **options)
    assert [type(trip) for trip in [*trips, Trip.model_validate_json(message.content[0].text)]] == [Trip] * 3


@pytest.mark.parametrize("seed", range(3))
def test_a_call_fits_its_schema_however_hot_and_is_the_same_without_drafts(client, seed):
    tools = [{"type": "function", "function": {"name": "book", "parameters": Trip.model_json_schema()}}]
    options = {"tools": tools, "tool_choice": "required", "temperature": 1.5, "seed": seed, "max_tokens": 70}
    fast, plain = (ask(client, TRIP, model, **options) for model in ("fast", "plain"))
    first, second = (reply.choices[0].message.tool_calls[0].function for reply in (fast, plain))
    assert Trip.model_validate_json(first.arguments, strict=True)
    assert first == second
    assert fast.usage.completion_tokens_details.accepted_prediction_tokens


def test_a_schema_that_cannot_be_followed_is_refused_by_name(client):
    schema = {"name": "set", "strict": True, "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(client, response_format={"type": "json_schema", "json_schema": schema})


def test_callers_do_not_share_a_cache(proxy, client):
    ask(client, max_tokens=1)
    with proxy.openai("someone else") as other:
        assert ask(other, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0


def test_models_and_health(proxy, client):
    assert [model.id for model in client.models.list()] == ["fast", "plain", "exact"]
    assert client.models.retrieve("fast").id == "fast"
    assert httpx.get(f"{proxy.url}/health").json() == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match="Did you mean 'fast'"):
        ask(client, model="fsat")


@pytest.mark.parametrize(("model", "remedy"), [("fast", "8192 tokens.*Shorten"), ("exact", "520 tokens.*kv_memory")])
def test_a_prompt_over_the_window_is_refused_not_cut(client, model, remedy):
    with pytest.raises(openai.BadRequestError, match=remedy) as refusal:
        ask(client, [{"role": "user", "content": "word " * 9000}], model, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_a_reply_ends_at_the_window(client):
    reply = ask(client, [{"role": "user", "content": "word " * 480}], "exact", max_tokens=9999, logit_bias={"2": -100})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (520, "length")


def body(**changes):
    return json.dumps({"model": "fast", "messages": WEATHER} | changes).encode()


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        (b'{"model": "fast",', "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[]", "must be an object, not an array"),
        (body(temperature=float("nan")), "NaN is not a JSON value"),
        (body(model=None), "model is required"),
        (body(messages=[]), "messages must not be empty"),
        (body(messages=[{"role": "robot"}]), "messages[0].role must be one of"),
        (body(messages=[{"role": "user", "content": 7}]), "messages[0].content must be a string or an array"),
        (
            body(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
            "image",
        ),
        (body(temperature="hot"), "temperature must be a number"),
        (body(top_p=3), "top_p must be between 0 and 1"),
        (body(max_tokens=0), "max_tokens must be at least 1"),
        (body(n=2), "n cannot be carried to 'fast', which is a local model"),
        (body(stop=[1]), "stop must hold only strings"),
        (body(logit_bias={"99999": 1}), "logit_bias names token 99999"),
        (body(tool_choice="required"), "there are no tools"),
        (body(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "x"}}), "names 'x'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_named_and_the_server_lives_on(proxy, client, sent, named):
    response = httpx.post(f"{proxy.url}/v1/chat/completions", content=sent)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert ask(client, WEATHER, max_tokens=1).usage.completion_tokens == 1


def test_an_unknown_route_lists_the_known_ones(proxy):
    response = httpx.post(f"{proxy.url}/v1/images", json={})
    assert response.status_code == 404
    assert "POST /v1/chat/completions" in response.json()["error"]["message"]


@pytest.mark.parametrize("protocol", AGENTS)
@pytest.mark.parametrize("stream", [False, True])
def test_every_protocol_runs_a_tool_loop_on_the_local_model(proxy, protocol, stream):
    agent = AGENTS[protocol](proxy, stream, key=uuid.uuid4().hex, tools=["cat"])
    agent.history = [{"role": "user", "content": 'Call cat with the arguments {"p": "a.txt"}.'}]
    first = agent.ask("fast", {"temperature": 0}, force="cat", limit=60)
    assert ([name for name, _ in first.calls], first.ending) == (["cat"], "calls")
    agent.answer()
    second = agent.ask("fast", {"temperature": 0}, limit=3)
    assert second.usage[1] >= first.usage[0]


def test_messages_counts_tokens_exactly_and_names_the_stop_sequence(proxy):
    client = proxy.anthropic()
    reply = client.messages.create(
        model="plain", messages=COPY, max_tokens=40, stop_sequences=["gulls"], extra_body={"temperature": 0}
    )
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "gulls")
    assert client.messages.count_tokens(model="plain", messages=COPY).input_tokens == reply.usage.input_tokens
