"""Streams that break their protocol's rules in a way that has only one reading."""

import json

import pytest

from agentspec.core.errors import ApiError
from agentspec.core.events import PartEnd, text_of
from agentspec.core.reply import fold
from tests.support.providers import DONE, Say
from tests.support.upstream import chunk
from tests.wire.test_properties import CODECS, meaning, on_the_wire, read, writer

TWO = Say("So.", (("a", "cat", '{"p":1}'), ("b", "ls", '{"p":2}')))
END = chunk("tool_calls")


def call(arguments="", name=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def heard(protocol, events):
    reply = fold(read(protocol, on_the_wire(events)))
    assert len({part.id for part in reply.parts if hasattr(part, "id")} - {""}) == sum(
        hasattr(p, "id") for p in reply.parts
    )
    return [(getattr(part, "name", None), text_of(part)) for part in reply.parts], reply.finish.reason


CHAT = {
    "one index": [call('{"p":1}', "cat", id="a", index=0), call('{"p":2}', "ls", id="b", index=0), END],
    "no index": [call('{"p"', "cat", id="a"), call(":1}"), call('{"p":2}', "ls", id="b"), END],
    "no ids": [call('{"p":1}', "cat", index=0), call('{"p":2}', "ls", index=1), END],
    "one id": [call('{"p":1}', "cat", id="a", index=0), call('{"p":2}', "ls", id="a", index=1), END],
    "nothing to tell them apart": [call('{"p":1}', "cat"), call('{"p":2}', "ls"), END],
    "counted from one": [call('{"p":1}', "cat", id="a", index=1), call('{"p":2}', "ls", id="b", index=7), END],
    "interleaved": [
        *(call("", "cat", id="a", index=0), call("", "ls", id="b", index=1)),
        *(call('{"p"', index=1), call('{"p"', index=0), call(":2}", index=1), call(":1}", index=0), END),
    ],
    "interleaved by id under one index": [
        *(call("", "cat", id="a", index=0), call("", "ls", id="b", index=0)),
        *(call('{"p":1}', id="a", index=0), call('{"p":2}', id="b", index=0), END),
    ],
    "header repeated": [
        call('{"p"', "cat", id="a", index=0),
        call(":1}", "cat", id="a", index=0),
        call('{"p":2}', "ls", index=1),
        END,
    ],
    "a new id in each chunk": [
        call('{"p"', "cat", id="a", index=0),
        call(":1}", id="x", index=0),
        call('{"p":2}', "ls", index=1),
        END,
    ],
    "name in pieces": [
        call("", "c", id="a", index=0),
        call('{"p":1}', "at", index=0),
        call('{"p":2}', "ls", index=1),
        END,
    ],
    "name after the id": [call(id="a", index=0), call('{"p":1}', "cat", index=0), call('{"p":2}', "ls", index=1), END],
    "arguments as objects": [call({"p": 1}, "cat", id="a", index=0), call({"p": 2}, "ls", id="b", index=1), END],
    "the call once more": [
        *(call('{"p":1}', "cat", id="a", index=0), call("", "cat", id="a", index=0)),
        *(call('{"p":2}', "ls", id="b", index=1), call('{"p":2}', "ls", id="b", index=1), END),
    ],
    "stop for a reason": [call('{"p":1}', "cat", id="a"), call('{"p":2}', "ls", id="b"), chunk("stop"), DONE],
    "no reason": [call('{"p":1}', "cat", id="a"), call('{"p":2}', "ls", id="b"), DONE],
    "a reason after each": [call('{"p":1}', "cat", id="a"), END, call('{"p":2}', "ls", id="b"), END, chunk("stop")],
}
WANTED = ([(None, "So."), ("cat", '{"p":1}'), ("ls", '{"p":2}')], "tool_calls")


@pytest.mark.parametrize("fault", CHAT)
def test_chat(fault):
    assert heard("chat", [chunk(content="So."), *CHAT[fault]]) == WANTED


def without(events, *kinds):
    return [event for event in events if not any(kind in event["type"] for kind in kinds)]


def changed(events, **fields):
    return [event | {name: value for name, value in fields.items() if name in event} for event in events]


MESSAGES = {
    "no block stops": lambda events: without(events, "content_block_stop"),
    "no message_stop": lambda events: without(events, "message_stop"),
    "no message_delta": lambda events: without(events, "message_delta"),
    "no message_start": lambda events: without(events, "message_start"),
    "text with no start": lambda events: events[:1] + events[2:],
    "one index": lambda events: changed(events, index=0),
    "no index": lambda events: changed(events, index=None),
    "end_turn for a reason": lambda events: [*events[:-2], events[-2] | {"delta": {"stop_reason": "end_turn"}}],
}
RESPONSES = {
    "no deltas": lambda events: without(events, ".delta"),
    "no item ends": lambda events: without(events, ".done"),
    "only item ends": lambda events: without(events, ".delta", ".added", "text.done", "arguments.done"),
    "only the last event": lambda events: events[-1:],
    "no content parts": lambda events: without(events, "content_part"),
    "no output at the end": lambda events: [*events[:-1], {"type": "response.completed", "response": {"output": []}}],
    "one index": lambda events: changed(events, output_index=0),
    "ids that match nothing": lambda events: changed(events, item_id="other"),
}


@pytest.mark.parametrize(
    ("protocol", "fault"), [*(("messages", name) for name in MESSAGES), *(("responses", name) for name in RESPONSES)]
)
def test_messages_and_responses(protocol, fault):
    events = (MESSAGES if protocol == "messages" else RESPONSES)[fault](TWO.events(protocol))
    assert heard(protocol, events) == WANTED
    repaired = read(protocol, on_the_wire(events))
    assert meaning(read(protocol, *map(writer(protocol).event, repaired))) == meaning(repaired)


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_a_call_with_no_arguments_gets_an_empty_object_unless_it_was_cut_off(protocol):
    assert heard(protocol, Say(calls=(("a", "now", ""),)).events(protocol)) == ([("now", "{}")], "tool_calls")
    assert heard(protocol, Say(calls=(("a", "rm", ""),), ending="limit").events(protocol)) == ([], "length")


@pytest.mark.parametrize(
    ("protocol", "events", "message"),
    [
        ("chat", [call('{"p":', "rm", id="a"), DONE], "middle of a tool call"),
        ("chat", [call("", "rm", id="a"), DONE], "middle of a tool call"),
        ("chat", [call("{}", id="a"), END], "no name"),
        ("chat", [END, DONE], "empty"),
        ("chat", [chunk(content="So"), b'error: {"code":500,"message":"Broke."}\n\n', DONE], "Broke"),
        ("chat", [chunk(content="So"), b'event: error\ndata: {"message":"Broke."}\n\n', DONE], "Broke"),
        ("chat", [chunk(content="So"), chunk("error"), DONE], "gave up"),
        ("chat", [call("{}", "a", index=0), call("{}", "b", index=1), call("x", index=0), END], "was complete"),
        ("messages", [*TWO.events("messages")[:3], *TWO.events("messages")], "second message"),
        ("messages", [*TWO.events("messages")[:6], {"type": "message_stop"}], "middle of a tool call"),
        ("responses", TWO.events("responses")[:-1], "ended before"),
        ("responses", [{"type": "response.failed", "response": {"error": {"message": "Broke."}}}], "Broke"),
        ("responses", [{"type": "response.completed", "response": {"status": "cancelled"}}], "cancelled"),
        (
            "responses",
            [e | {"delta": "!"} if e.get("delta") == '":1' else e for e in TWO.events("responses")],
            "other arguments",
        ),
    ],
)
def test_what_has_no_one_reading_is_an_error(protocol, events, message):
    with pytest.raises(ApiError, match=message):
        heard(protocol, events)


def test_two_calls_with_only_names_stay_two():
    assert heard("chat", [call("", "ls", index=0), call("", "pwd", index=0), END])[0] == [("ls", "{}"), ("pwd", "{}")]


def test_a_malformed_call_does_not_take_later_ones_with_it():
    events = [call('{"p":1', "cat", id="a", index=0), call("{}", "ls", id="b", index=1), END]
    assert heard("chat", events) == ([("cat", '{"p":1'), ("ls", "{}")], "tool_calls")


def test_half_a_call_is_not_closed_by_the_next_block_starting():
    reader, events = (
        CODECS["messages"].reply_reader(),
        Say(calls=(("a", "rm", '{"p'), ("b", "ls", "{}"))).events("messages"),
    )
    assert not any(isinstance(one, PartEnd) for event in events[:5] for one in reader.feed(json.dumps(event).encode()))


@pytest.mark.parametrize(
    ("ending", "status"), [("completed", "incomplete"), ("incomplete", "in_progress"), ("incomplete", None)]
)
def test_a_free_form_call_that_is_not_known_to_be_whole_stays_open(ending, status):
    item = {"type": "custom_tool_call", "call_id": "a", "name": "exec", "input": "rm -rf /ho", "status": status}
    events = read("responses", on_the_wire([{"type": f"response.{ending}", "response": {"output": [item]}}]))
    assert (any(isinstance(event, PartEnd) for event in events), events[-1].reason) == (False, "length")


def test_a_last_event_with_new_ids_and_places_does_not_double_the_text():
    events = Say("Hello").events("responses")
    (message,) = events[-1]["response"]["output"]
    events[-1]["response"]["output"] = [{"type": "reasoning", "id": "x", "summary": []}, message | {"id": "y"}]
    assert "".join(text for _, text in heard("responses", events)[0]) == "Hello"


@pytest.mark.parametrize(("stated", "reason"), [("sensitive", "content_filter"), ("novel", "length"), ("eos", "stop")])
def test_an_unknown_finish_reason_is_not_a_success(stated, reason):
    events = read("chat", on_the_wire([chunk(stated, content="So"), DONE]))
    assert events[-1].reason == reason
    assert writer("chat").whole(fold(events))["choices"][0]["finish_reason"] == ("stop" if reason == "stop" else stated)
