"""Plain completions, passed on to a server that has them."""

import openai
import pytest

from tests.gateway.conftest import KEY, events_of
from tests.support.providers import DONE
from tests.support.proxy import eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of this route

HEAD = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "up", "novel": True}
USAGE = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}


def choice(index, text, reason=None):
    logprobs = {"tokens": [text], "token_logprobs": [-1.0]}
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason, "stop_reason": None}


PIECES = [choice(0, "<think>"), choice(1, "b"), choice(1, "c", "length"), choice(0, "a", "stop")]
CHUNKS = [*(HEAD | {"choices": [piece]} for piece in PIECES), HEAD | {"choices": [], "usage": USAGE}]


@pytest.fixture
def complete(proxy, upstream, http):
    def send(via=proxy, **fields):
        return http.post(f"{via.url}/v1/completions", json={"model": "chat", "prompt": "One,"} | fields)

    return send


@pytest.mark.parametrize("model", ["chat", "responses"])
def test_a_request_and_its_reply_pass_unchanged(complete, upstream, model):
    reply = HEAD | {"choices": PIECES[:-3:-1], "usage": USAGE}
    upstream.script = lambda call: call.answer(reply, x_request_id="r1")
    fields = {"prompt": [[1, 2], [3]], "suffix": "!", "echo": True, "logprobs": 1, "max_tokens": 0, "novel": 1}
    response = complete(model=model, **fields)
    (call,) = upstream.calls
    assert (call.path, call.body) == ("/v1/completions", fields | {"model": "up"})
    assert call.headers["authorization"] == f"Bearer {KEY}"
    assert (response.json(), response.headers["x-request-id"]) == (reply, "r1")


@pytest.mark.parametrize("with_usage", [False, True])
def test_so_does_a_stream(complete, upstream, with_usage):
    upstream.streams(*CHUNKS, DONE)
    events = events_of(complete(stream=True, stream_options={"include_usage": with_usage}))
    assert events == [*(CHUNKS if with_usage else CHUNKS[:-1]), "[DONE]"]
    assert upstream.received["stream_options"] == {"include_usage": True}


def test_a_stream_that_was_not_asked_for_is_joined(complete, upstream):
    upstream.streams(*CHUNKS)
    choices = complete().json()["choices"]
    assert [(one["text"], one["finish_reason"], one["logprobs"]["tokens"]) for one in choices] == [
        ("<think>a", "stop", ["<think>", "a"]),
        ("bc", "length", ["b", "c"]),
    ]


def test_a_stream_that_breaks_off_is_an_error(proxy, upstream):
    upstream.streams(*CHUNKS[:3], broken=True)
    with pytest.raises(openai.APIError, match="upstream"):
        list(proxy.openai().completions.create(model="chat", prompt="One,", stream=True))


def test_it_is_retried_limited_and_metered_like_any_request(start, complete, upstream, http):
    answers = [({"error": {"message": "Loading model", "code": 503}}, 503), (CHUNKS[3] | {"usage": USAGE}, 200)]
    upstream.script = lambda call: call.answer(*answers.pop(0))
    via = start(retries=1, max_tokens=5)
    assert complete(via).json()["choices"] == [PIECES[3]]
    assert [call.body["max_tokens"] for call in upstream.calls] == [5, 5]
    eventually(lambda: 'route="/v1/completions"' in http.get(f"{via.url}/metrics").text)
    metrics = http.get(f"{via.url}/metrics").text.splitlines()
    assert any("usage_output_tokens" in line and line.endswith(" 4.0") for line in metrics)


def test_a_limit_of_minus_one_is_sent_as_null(complete, upstream):
    upstream.script = lambda call: call.answer(CHUNKS[3])
    complete(max_tokens=-1)
    assert upstream.received["max_tokens"] is None


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "messages"}, 400, "no plain completions"),
        ({"model": "nobody"}, 404, "No model is named"),
        ({"prompt": None}, 400, "prompt is required"),
        *(({"prompt": prompt}, 400, "prompt must be") for prompt in (7, [], ["a", 1], [[]], [1.5], [True])),
        ({"prompt": ["a"] * 50, "n": 50}, 400, "more than 2,048 choices"),
        ({"max_tokens": -2}, 400, "max_tokens must be"),
    ],
)
def test_a_bad_request_is_told_why(complete, upstream, fields, status, words):
    response = complete(**fields)
    assert (response.status_code, upstream.calls) == (status, [])
    assert words in response.json()["error"]["message"]
