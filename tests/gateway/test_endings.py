"""An upstream that has finished its reply, and does not close its connection."""

import gzip
import json
import select
import time

import pytest

from agentspec.adapters.wire.sequencer import ReplyPartSequencer
from agentspec.core.events import Finish, PartEnd, Usage
from agentspec.core.messages import ToolCall
from tests.gateway.conftest import each_upstream
from tests.support.providers import Say
from tests.support.upstream import chunk, sse


def never_closing(*events, **headers):
    """It goes on sending white space, which is no reason to wait. If the proxy is still there after 20 s, it fails."""

    def script(call):
        call.begin_stream(**headers)
        call.send(*events)
        for _ in range(100):
            if select.select([call.connection], [], [], 0.2)[0]:
                return
            if not headers:
                call.send(b": ping\n\n")
        call.send(b'event: error\ndata: "The proxy kept waiting."\n\n', b"")

    return script


@each_upstream
def test_a_stream_ends_with_its_reply(post, upstream, kind):
    events = Say("Whole.").events(kind)
    upstream.script = never_closing(*(events if kind == "responses" else events[:-1]))
    reply = post("messages", kind).json()
    assert (reply["content"][0]["text"], reply["usage"]["output_tokens"]) == ("Whole.", 7)


def test_a_whole_reply_ends_with_its_json(post, upstream):
    body = {"choices": [{"message": {"content": "Whole."}, "finish_reason": "stop"}]}
    upstream.script = never_closing(json.dumps(body).encode(), content_type="application/json")
    assert post("messages", "chat").json()["content"][0]["text"] == "Whole."


@pytest.mark.parametrize("whole", [True, False])
def test_a_compressed_stream_is_read_through_its_members_and_not_past_a_cut(post, upstream, whole):
    first, second = (gzip.compress(sse(one)) for one in (chunk(content="Who"), chunk("stop", content="le.")))

    def script(call):
        call.begin_stream(content_encoding="gzip")
        call.send(first + (second if whole else second[:30]), b"")

    upstream.script = script
    response = post("messages", "chat")
    assert (response.status_code, "Whole." in response.text) == ((200, True) if whole else (502, False))


def test_a_later_choice_is_waited_for(post, upstream):
    def script(call):
        call.begin_stream()
        call.send(chunk("stop", content="First.") | {"usage": {"completion_tokens": 1}})
        time.sleep(1.3)
        call.send({"choices": [{"index": 1, "delta": {"content": "Second."}, "finish_reason": "stop"}]}, b"")

    upstream.script = script
    assert "Second." in post("chat", "chat", n=2, stream=True).text


def test_a_call_that_stops_short_is_not_closed_though_a_later_one_is_whole():
    sequencer = ReplyPartSequencer()
    sequencer.open(0, ToolCall("a", "rm", '{"p": "a'))
    sequencer.open(1, ToolCall("b", "ls", "{}"))
    assert not any(isinstance(event, PartEnd) for event in sequencer.finish(Finish("length", Usage())))
