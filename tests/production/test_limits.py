"""Just past each stated limit is a refusal in the client's format, and just under it is not."""

import gzip
import json
import socket
import zlib

import brotli
import pytest

from agentspec.core import limits
from agentspec.server.body import zstd
from tests.gateway.conftest import PATHS, each_client, proxy, start, upstream, upstream_server  # noqa: F401
from tests.production.conftest import HI, body_for, remote
from tests.support.providers import Say
from tests.support.proxy import serving

pytestmark = pytest.mark.usefixtures("upstream")


def refusal(response, client):
    assert response.json().get("type") == ("error" if client == "messages" else None)
    return response.status_code, response.json()["error"]["message"]


def tools(client, count=1, **schema):
    schema = {"type": "object"} | schema
    if client == "messages":
        return [{"name": f"t{number}", "input_schema": schema} for number in range(count)]
    functions = [{"name": f"t{number}", "parameters": schema} for number in range(count)]
    return [{"type": "function"} | (one if client == "responses" else {"function": one}) for one in functions]


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@each_client
def test_counts_and_schemas(proxy, ask, client):
    turns = "input" if client == "responses" else "messages"
    for under, over, words in [
        (tools(client, limits.TOOLS), tools(client, limits.TOOLS + 1), "may have 2,048"),
        (*(tools(client, title="x" * (limits.SCHEMA_BYTES + more)) for more in (-100, 0)), "'t0' is larger than 1 MB"),
        (*(tools(client, **nested(limits.NESTING + more)) for more in (-10, 0)), "past 200 levels"),
    ]:
        assert {ask(proxy, kind, client, tools=under).status_code for kind in PATHS} == {200}
        status, message = refusal(ask(proxy, "chat", client, tools=over), client)
        assert (status, words in message) == (400, True), message
    assert refusal(ask(proxy, "chat", client, **{turns: HI * (limits.MESSAGES + 1)}), client)[0] == 400


def test_the_slower_parser_has_the_same_depth(proxy, http):
    """Half an emoji is what sends a body there."""
    for depth, status in [(limits.NESTING - 10, 200), (limits.NESTING + 10, 400), (100_000, 400)]:
        body = json.dumps(body_for("chat", "chat", user="\ud83d"))[:-1] + f', "deep": {"[" * depth}{"]" * depth}}}'
        assert http.post(proxy.url + PATHS["chat"], content=body).status_code == status


@each_client
def test_a_large_body_is_refused_before_it_is_sent_or_once_it_is_inflated(proxy, http, client):
    with socket.create_connection(("127.0.0.1", int(proxy.url.rpartition(":")[2])), 30) as line:
        head = f"POST {PATHS[client]} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {limits.BODY_BYTES + 1}\r\n\r\n"
        line.sendall(head.encode())
        assert line.recv(100).startswith(b"HTTP/1.1 413")
    inflating = {"content": gzip.compress(bytes(limits.BODY_BYTES + 1), 1), "headers": {"content-encoding": "gzip"}}
    assert refusal(http.post(proxy.url + PATHS[client], **inflating), client) == (413, "The body is larger than 64 MB.")


def test_stored_items_count_toward_the_body(proxy, upstream, ask):
    upstream.script = Say("x" * 2**20)
    reference = {"type": "item_reference", "id": ask(proxy, "chat", "responses").json()["output"][0]["id"]}
    assert [ask(proxy, "chat", "responses", input=[reference] * times).status_code for times in (2, 65)] == [200, 413]


def test_headers_without_end_are_cut_off(tmp_path, upstream, ask):
    with serving(tmp_path, remote("m", upstream.url)) as served:
        assert ask(served, "m", headers={"x-long": "x" * 60_000}, user="x" * 2 * limits.HEADER_BYTES).is_success
        with socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])), 30) as line:
            line.sendall(b"GET /v1/models HTTP/1.1\r\nx-long: ".ljust(limits.HEADER_BYTES + 1, b"x"))
            assert line.recv(100).startswith(b"HTTP/1.1 431")


def test_a_body_that_never_comes_is_given_up(proxy, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", int(proxy.url.rpartition(":")[2])), 30) as line:
        line.sendall(b"POST /v1/responses HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
        assert line.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("opening", [b"data: ", b'{"choices": "'], ids=["an event", "a whole reply"])
def test_an_upstream_that_never_ends_a_piece_is_cut_off(proxy, upstream, ask, opening):
    def endless(call):
        call.begin_stream()
        call.send(opening)
        while True:
            call.send(b"x" * 2**20)

    upstream.script = endless
    assert refusal(ask(proxy, "chat", "messages"), "messages") == (
        502,
        "The upstream sent more than 64 MB in one piece.",
    )


def test_past_the_open_requests_the_next_is_refused(proxy, upstream, ask, http, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_REQUESTS", 1)
    usual, refused = upstream.script, []
    upstream.script = lambda call: (refused.append(ask(proxy, "chat", "messages")), usual(call))
    assert ask(proxy, "chat").status_code == 200
    assert (refusal(refused[0], "messages")[0], refused[0].headers["retry-after"]) == (503, "1")


@each_client
def test_parts_and_stop_strings(proxy, ask, client):
    turns, kind = ("input", "input_text") if client == "responses" else ("messages", "text")
    half = {"role": "user", "content": [{"type": kind, "text": "a"}] * (limits.PARTS // 2)}
    one = half | {"content": half["content"][:1]}
    assert ask(proxy, client, client, **{turns: [half, half]}).status_code == 200
    assert "100,000 parts" in refusal(ask(proxy, client, client, **{turns: [half, half, one]}), client)[1]
    if client != "responses":
        name = "stop" if client == "chat" else "stop_sequences"
        stops = [["x" * limits.STOP_CHARACTERS] * limits.STOP_STRINGS, ["x"] * 1001, ["x" * 1001]]
        assert [ask(proxy, client, client, **{name: one}).status_code for one in stops] == [200, 400, 400]


def test_json_values_are_counted_outside_strings(proxy, ask):
    crowded = [[]] * limits.JSON_CONTAINERS
    as_text = json.dumps(['\\"', *crowded])
    assert ask(proxy, "chat", user=as_text).status_code == 200
    assert refusal(ask(proxy, "chat", user=crowded), "chat") == (
        413,
        "The body has more than 500,000 JSON objects and arrays.",
    )
    assert "2,000,000 JSON values" in refusal(ask(proxy, "chat", user=[0] * limits.JSON_VALUES), "chat")[1]
    calls = [{"id": "a", "function": {"name": "f", "arguments": one}} for one in ('{"cut": "', as_text)]
    history = [*HI, {"role": "assistant", "tool_calls": calls}]
    assert "arguments has more than 500,000" in refusal(ask(proxy, "messages", messages=history), "chat")[1]


COMPRESSORS = {"gzip": gzip.compress, "zstd": zstd.compress, "deflate": zlib.compress, "br": brotli.compress}


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_read_whole_or_refused(proxy, http, encoding):
    def sent(data):
        return http.post(proxy.url + PATHS["chat"], content=data, headers={"content-encoding": encoding})

    body, compress = json.dumps(body_for("chat", "chat")).encode(), COMPRESSORS[encoding]
    assert sent(compress(body)).status_code == 200
    assert f"not valid {encoding}" in refusal(sent(compress(body)[:-1]), "chat")[1]
    assert sent(compress(body) + compress(b"and more")).status_code == 400
    in_two = sent(compress(body[:20]) + compress(body[20:]))
    assert in_two.status_code == (200 if encoding in ("gzip", "zstd") else 400)
