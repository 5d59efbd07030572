"""Addresses, compression, and the routes that are not completions."""

import gzip
import json
import zlib

import anthropic
import brotli
import openai
import pytest

from agentspec.server.body import zstd
from tests.gateway.conftest import PATHS, each_client
from tests.support.providers import Say
from tests.support.upstream import sse

HI = [{"role": "user", "content": "hi"}]
CODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstd.compress}


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_clients_may_give_the_base_url_with_or_without_v1(proxy, upstream, suffix):
    chat = openai.OpenAI(base_url=proxy.url + suffix, api_key="k", max_retries=0)
    messages = anthropic.Anthropic(base_url=proxy.url + suffix, api_key="k", max_retries=0)
    assert chat.responses.create(model="chat", input="hi").output_text == "ok"
    assert messages.messages.create(model="chat", max_tokens=9, messages=HI).content[0].text == "ok"
    upstream.script = lambda call: call.answer({"data": []})
    assert [one.id for one in chat.models.list()] == [one.id for one in messages.models.list()] == list(PATHS)


@pytest.mark.parametrize(
    ("kind", "suffix", "path"),
    [
        ("chat", "/", "/v1/chat/completions"),
        ("responses", "/v1/", "/v1/responses"),
        ("messages", "/v1", "/v1/messages"),
        ("messages", "/anthropic", "/anthropic/v1/messages"),
        ("chat", "/v1beta/openai", "/v1beta/openai/chat/completions"),
        ("chat", "/openai/deployments/d?api-version=1", "/openai/deployments/d/chat/completions?api-version=1"),
    ],
)
def test_so_may_the_config(start, post, upstream, kind, suffix, path):
    post("chat", kind, via=start(base_url=upstream.url + suffix))
    assert upstream.calls[-1].path == path


def test_names_globs_and_the_default_choose_the_upstream(start, post, upstream):
    via = start(models={"mini*": {"kind": "openai", "model": None}}, top={"default": "messages"})
    for name in ("mini-2", "anything"):
        post("chat", name, via=via)
    assert [(call.path, call.body["model"]) for call in upstream.calls] == [
        ("/v1/chat/completions", "mini-2"),
        ("/v1/messages", "up"),
    ]


@pytest.mark.parametrize("coding", CODINGS)
def test_requests_and_replies_may_be_compressed(proxy, upstream, http, coding):
    def compressed_stream(call):
        call.begin_stream(content_encoding=coding)
        call.send(CODINGS[coding](b"".join(map(sse, Say("unzipped").events("messages")))), b"")

    upstream.script = compressed_stream
    body, url = json.dumps({"model": "messages", "messages": HI}).encode(), proxy.url + PATHS["chat"]
    response = http.post(url, content=CODINGS[coding](body), headers={"content-encoding": coding})
    assert response.json()["choices"][0]["message"]["content"] == "unzipped"
    assert http.post(url, content=body, headers={"content-encoding": coding}).status_code == 400


def test_a_body_that_inflates_without_end_is_refused(proxy, http):
    response = http.post(
        proxy.url + PATHS["chat"], content=zstd.compress(bytes(2**28)), headers={"content-encoding": "zstd"}
    )
    assert response.status_code == 413


def variations(value):
    """Copies of a JSON value with one place changed to something of another type."""
    yield from (7, "x", [None], {}, None)
    places = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for place, item in places:
        for changed in variations(item):
            yield (
                value | {place: changed} if isinstance(value, dict) else [*value[:place], changed, *value[place + 1 :]]
            )


@each_client
def test_no_wrong_type_anywhere_in_a_request_is_a_server_error(proxy, agent, upstream, http, client):
    user, upstream.script = agent(client, stream=False, tools=["ls"]), Say("So.", (("a", "ls", "{}"),), reasoning="Hm.")
    user.ask(client, thinking=True)
    user.answer(image=True)
    statuses = set()
    for number, body in enumerate(variations(user.body(client, thinking=True, schema={"type": "object"}, force="ls"))):
        body = body | {"model": list(PATHS)[number % 3]} if isinstance(body, dict) else body
        response = http.post(proxy.url + PATHS[client], content=json.dumps(body))
        assert response.status_code < 500, body
        statuses.add(response.status_code)
    assert statuses >= {200, 400}


def test_count_tokens_asks_anthropic_and_labels_an_estimate_elsewhere(proxy, post, upstream):
    upstream.script = lambda call: call.answer({"input_tokens": 41})
    assert proxy.anthropic().messages.count_tokens(model="messages", messages=HI).input_tokens == 41
    assert (upstream.calls[-1].path, upstream.received) == (
        "/v1/messages/count_tokens",
        {"model": "up", "messages": HI},
    )

    upstream.script = lambda call: call.answer({}, 404)
    for kind in ("chat", "messages"):
        response = post("messages", kind, path="/v1/messages/count_tokens", system="word " * 800)
        assert response.headers["x-agentspec-estimate"] == "true"
        assert 800 <= response.json()["input_tokens"] <= 1200


def test_embeddings_are_forwarded_under_the_right_name(start, upstream):
    vectors = {"object": "list", "model": "e", "data": [{"object": "embedding", "index": 0, "embedding": [0.5]}]}
    upstream.script = lambda call: call.answer(vectors)
    client = start(models={"vectors": {"kind": "openai", "model": "e5"}}, top={"default": "chat"}).openai()
    for name in ("text-embedding-3-small", "vectors"):
        assert client.embeddings.create(model=name, input="hi", dimensions=1).data[0].embedding == [0.5]
    assert [call.body["model"] for call in upstream.calls] == ["text-embedding-3-small", "e5"]
    assert (upstream.calls[0].path, upstream.received["dimensions"]) == ("/v1/embeddings", 1)
    with pytest.raises(openai.BadRequestError, match="has no embeddings"):
        client.embeddings.create(model="messages", input="hi")
