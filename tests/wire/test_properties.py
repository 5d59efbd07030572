"""Laws of the codecs, without a socket."""

import json
from dataclasses import replace
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from agentspec.adapters.fitting.destination import UpstreamModelProfile
from agentspec.adapters.fitting.history import with_legal_ids, with_paired_results
from agentspec.adapters.wire import chat, messages, responses, sse
from agentspec.adapters.wire.protocol import TargetModel
from agentspec.core.errors import UpstreamError
from agentspec.core.events import Finish, text_of
from agentspec.core.messages import Image, Message, Text, ToolCall, ToolResult
from agentspec.core.reply import fold
from agentspec.core.request import OutputFormat, Request, SamplingSettings, Tool, ToolChoice
from agentspec.core.wire import OriginalJson
from tests.support.agents import PIXEL_URL, SCHEMA
from tests.support.providers import Say, check_request
from tests.support.upstream import sse as frame

CODECS = {codec.name: codec for codec in (chat.CODEC, responses.CODEC, messages.CODEC)}
protocols = st.sampled_from(list(CODECS))
texts = st.text('ab \n\r"\\\u2028\x85猫🙂', max_size=8)
words = texts.filter(str.strip)
arguments = st.dictionaries(texts, texts | st.integers(), max_size=2).map(
    lambda value: json.dumps(value, ensure_ascii=False, separators=(",", ":"))
)
calls = st.lists(arguments, max_size=3).map(lambda all: tuple((f"c{n}", f"f{n}", one) for n, one in enumerate(all)))
says = st.builds(Say, texts, calls, texts, st.sampled_from(["done", "limit", "filter"]), st.integers(1, 9)).filter(
    # In a whole Messages reply that was cut short, an empty last input may be a call that never began.
    lambda say: say.ending == "done" or not say.calls or say.calls[-1][2] != "{}"
)


def read(protocol, *chunks):
    reader, framer, events = CODECS[protocol].reply_reader(), sse.SseParser(), []
    for data in [*(data for chunk in chunks for data in framer.feed(chunk)), *framer.close()]:
        events += reader.feed(data)
        if events and isinstance(events[-1], Finish):
            return events
    return events + reader.close()


def on_the_wire(events):
    return b"".join(event if isinstance(event, bytes) else frame(event) for event in events)


def meaning(events):
    reply = fold(events)
    parts = [
        (type(part), getattr(part, "id", None), getattr(part, "name", None), text_of(part)) for part in reply.parts
    ]
    return parts, reply.finish.reason, reply.finish.usage


def writer(protocol):
    asked = {"thinking": {"type": "adaptive"}, "stream_options": {"include_usage": True}}
    return CODECS[protocol].reply_writer(Request("m", (), native=OriginalJson(protocol, asked)))


@given(protocols, says)
def test_an_upstreams_stream_and_whole_reply_give_the_same_message(protocol, say):
    streamed = meaning(read(protocol, on_the_wire(say.events(protocol))))
    assert streamed == meaning(CODECS[protocol].reply_reader().whole(say.whole(protocol)))
    assert [part[-1] for part in streamed[0]] == [*filter(None, (say.reasoning, say.text)), *(c[2] for c in say.calls)]


@given(protocols, says, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 4000), max_size=40))
def test_the_result_does_not_depend_on_how_the_bytes_are_split(protocol, say, newline, cuts):
    clean = on_the_wire(say.events(protocol))
    data = b"\xef\xbb\xbf" + clean.replace(b"\n\n", b"\n: comment\n\n\n").replace(b"\n", newline).rstrip()
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)])]
    assert read(protocol, *pieces) == read(protocol, *(bytes([byte]) for byte in data)) == read(protocol, clean)


@given(protocols, protocols, says)
def test_a_reply_keeps_its_meaning_in_another_protocol_streamed_or_whole(upstream, client, say):
    events = read(upstream, on_the_wire(say.events(upstream)))
    streamed = read(client, *map(writer(client).event, events))
    whole = CODECS[client].reply_reader().whole(json.loads(json.dumps(writer(client).whole(fold(events)))))
    assert meaning(streamed) == meaning(whole) == meaning(events)


@st.composite
def requests(draw):
    history = [Message("system", (Text(draw(words)),))]
    for turn in range(draw(st.integers(1, 3))):
        if turn:
            history.append(Message("assistant", (Text(draw(words)),)))
        history.append(Message("user", (Text(draw(words)), *[Image(PIXEL_URL)] * draw(st.integers(0, 1)))))
        if made := [ToolCall(f"t{turn}{call_id}", name, text) for call_id, name, text in draw(calls)]:
            history.append(Message("assistant", tuple(made)))
            history += [Message("tool", (ToolResult(call.id, (Text(draw(words)),)),)) for call in made]
    mode, name = draw(st.sampled_from([("auto", None), ("required", None), ("required", "f0"), ("none", None)]))
    return Request(
        "m",
        tuple(history),
        tools=(Tool("f0", draw(words), SCHEMA, strict=draw(st.booleans())),),
        tool_choice=ToolChoice(mode, name, mode == "none" or draw(st.booleans())),
        sampling=SamplingSettings(temperature=draw(st.sampled_from([None, 0, 0.5]))),
        max_tokens=draw(st.integers(16, 9999)),
        output=draw(st.sampled_from([None, OutputFormat(SCHEMA)])),
    )


def through(protocol, request):
    body = json.loads(json.dumps(CODECS[protocol].write_request(replace(request, native=None), TargetModel("m"))))
    check_request(protocol, body)
    back = CODECS[protocol].read_request(body)
    assert not back.untranslatable

    def plain(part):
        content = {"content": tuple(map(plain, part.content))} if isinstance(part, ToolResult) else {}
        return replace(part, native=None, **content, **({"detail": None} if isinstance(part, Image) else {}))

    history = tuple(Message(one.role, tuple(map(plain, one.parts))) for one in with_paired_results(back.messages))
    output = back.output and replace(back.output, name=None)
    return replace(back, messages=history, tools=tuple(map(plain, back.tools)), output=output, stream=False)


@given(protocols, protocols, requests())
def test_translating_a_request_there_and_back_keeps_its_meaning(first, second, request):
    assert through(first, through(second, through(first, request))) == request


odd_ids = st.sampled_from(["a", "a", "b", "", "fn.x:0", "fn.x.0", "x" * 70, "猫 1"])
odd_messages = st.one_of(
    st.builds(Message, st.sampled_from(["user", "assistant", "system"]), st.tuples(st.builds(Text, texts))),
    st.builds(
        Message,
        st.just("assistant"),
        st.lists(st.builds(ToolCall, odd_ids, st.just("f"), arguments), max_size=3).map(tuple),
    ),
    st.builds(Message, st.just("tool"), st.tuples(st.builds(ToolResult, odd_ids, st.just((Text("RESULT"),))))),
)
ID_RULES = {name: UpstreamModelProfile("m", name, frozenset()).call_id_pattern(Request("m", ())) for name in CODECS}


@given(protocols, st.lists(odd_messages, min_size=1, max_size=9), st.integers(0, 9))
def test_any_history_is_made_legal_with_no_result_lost_and_ids_that_never_change(protocol, history, cut):
    renamed = tuple(with_legal_ids(history, ID_RULES[protocol]))
    body = CODECS[protocol].write_request(Request("m", tuple(with_paired_results(renamed))), TargetModel("m"))
    check_request(protocol, body)
    assert json.dumps(body).count("RESULT") == sum(message.role == "tool" for message in history)
    assert tuple(with_legal_ids(history[:cut], ID_RULES[protocol])) == renamed[:cut]


@given(protocols, says.filter(lambda say: say.calls), st.data())
def test_a_stream_cut_anywhere_fails_or_has_the_whole_message(protocol, say, data):
    whole = on_the_wire(say.events(protocol))
    try:
        events = read(protocol, whole[: data.draw(st.integers(0, len(whole) - 1))])
    except (UpstreamError, ValueError):
        return
    assert meaning(events)[:2] == meaning(read(protocol, whole))[:2]
