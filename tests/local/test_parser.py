import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentspec.adapters.backends.local.formats import FORMATS, format_named
from agentspec.adapters.backends.local.parser import ReplyParser
from agentspec.adapters.backends.local.stops import StopStringScanner
from agentspec.core.events import Finish, PartDelta, PartEnd, PartStart, Usage
from agentspec.core.messages import Reasoning, ToolCall
from agentspec.core.reply import fold

LS, CAT = ("ls", "{}"), ("cat", '{"p": "a"}')
LS_JSON, CAT_JSON = '{"name": "ls", "arguments": {}}', '{"name": "cat", "arguments": {"p": "a"}}'


def parse(form, pieces, tools=("ls", "cat"), **options):
    """Text as itself, reasoning in a list, a call as a pair, and "cut" after a call that did not end."""
    parser = ReplyParser(format_named(form), dict.fromkeys(tools), **options)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.close()
    streamed = ""
    for event in events:
        streamed = "" if isinstance(event, PartStart) else streamed + getattr(event, "text", "")
        if isinstance(event, PartEnd):
            assert streamed == getattr(event.part, "text", None) or streamed == event.part.arguments
    parts = [
        (p.name, p.arguments) if isinstance(p, ToolCall) else [p.text] if isinstance(p, Reasoning) else p.text
        for p in fold([*events, Finish("stop", Usage())]).parts
    ]
    return parts + ["cut"] * parser.cut_off


CASES = [
    ("smollm2", f"<tool_call>[{LS_JSON}, {CAT_JSON}]</tool_call>", [LS, CAT]),
    ("smollm2", f"Sure.\n<tool_call>[\n{CAT_JSON},\n]</tool_call>\nDone. ", ["Sure.", CAT, "Done. "]),
    ("smollm2", f"<tool_call>{CAT_JSON}", [CAT]),
    ("smollm2", "<tool_call>[]</tool_call>No tool fits.", ["No tool fits."]),
    ("smollm2", " a < b, and <tool_call> is a tag <tool_c", [" a < b, and <tool_call> is a tag <tool_c"]),
    ("smollm2", '<tool_call>[{"oops": 1}]</tool_call>', ['<tool_call>[{"oops": 1}]</tool_call>']),
    ("smollm2", '<tool_call>[{"name": "cat", "arguments": {"p": "/ho', [("cat", '{"p": "/ho'), "cut"]),
    ("smollm2", '<tool_call>[{"name": "cat", "arguments": {"p": {}</tool_call>', [("cat", '{"p": {}')]),
    ("hermes", f"<tool_call>\n{LS_JSON}\n</tool_call>\n<tool_call>\n{CAT_JSON}\n</tool_call>", [LS, CAT]),
    ("hermes", f"<think>\nHm.\n\nOK.\n</think>\n\n<tool_call>\n{CAT_JSON}\n</tool_call>", [["Hm.\n\nOK."], CAT]),
    ("hermes", f"<think>or <tool_call>{LS_JSON}?</think>No.", [[f"or <tool_call>{LS_JSON}?"], "No."]),
    ("hermes", "<think>\n\n</think>\n\nHi <think>", ["Hi <think>"]),
    ("hermes", "<think>never ends", [["never ends"]]),
    ("hermes", '<tool_call>{"arguments": {"p": "a"}, "name": "cat"}</tool_call>', [CAT]),
    ("hermes", '<tool_call>{"name": "cat", "arguments": "{\\"p\\": \\"a\\"}"}</tool_call>', [CAT]),
    ("hermes", '<tool_call>{"name": "ls"}</tool_call><tool_call>{"name": "ls", "arguments": null}', [LS, LS]),
    ("hermes", '<tool_call>{"name": "unlisted", "arguments": {}}</tool_call>', [("unlisted", "{}")]),
    ("llama3", '{"name": "cat", "parameters": {"p": "a"}}', [CAT]),
    ("llama3", '<|python_tag|>{"type": "function", "name": "ls", "parameters": {}}; ' + CAT_JSON, [LS, CAT]),
    ("llama3", '{"name": "Ada", "parameters": {}}', ['{"name": "Ada", "parameters": {}}']),
    ("llama3", f"For example {LS_JSON}", [f"For example {LS_JSON}"]),
    ("llama3", "[]", ["[]"]),
    ("llama3", '{"name": "ls", "use": "lists"} is it', ['{"name": "ls", "use": "lists"} is it']),
    ("hermes", '<tool_call>{"name": "cat", "args": {"p": "a"}}}\n</tool_call>', [CAT]),
    ("smollm2", f'Hm <tool_call>[{LS_JSON}, {{"name": "cat", "argu', ["Hm", LS, "cut"]),
    ("smollm2", "Use <tool_call>[]</tool_call> ok", ["Use ok"]),
    ("mistral", f'[TOOL_CALLS] [{CAT_JSON[:-1]}, "id": "abcdefghi"}}, {LS_JSON}]', [CAT, LS]),
    ("smollm2", f"<tool_call>[{LS_JSON}]</tool", [LS]),
    ("mistral", "[1, 2] [TOOL]", ["[1, 2] [TOOL]"]),
]


@pytest.mark.parametrize(("form", "text", "wanted"), CASES)
def test_replies_parse_the_same_wherever_they_are_split(form, text, wanted):
    assert parse(form, text) == wanted
    for at in range(len(text)):
        assert parse(form, [text[:at], text[at:]]) == wanted


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>", LS_JSON, CAT_JSON),
    *('{"name": "ls"', '"arguments":', *'{}[],:;"\\< \nx猫'),
]


@settings(max_examples=400)
@given(st.sampled_from(FORMATS), st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_any_text_parses_the_same_whole_and_by_characters(form, fragments):
    text = "".join(fragments)
    assert parse(form.name, [text]) == parse(form.name, text) == parse(form.name, fragments)


strings = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
values = st.recursive(
    strings | st.integers() | st.none(), lambda v: st.lists(v) | st.dictionaries(strings, v), max_leaves=5
)


@given(st.sampled_from([form for form in FORMATS if form.whole_objects]), st.dictionaries(strings, values, max_size=3))
def test_any_arguments_come_back_as_written(form, arguments):
    assert parse(form.name, form.write([("cat", arguments)])) == [("cat", json.dumps(arguments, ensure_ascii=False))]


def test_arguments_stream_before_the_call_is_complete():
    parser = ReplyParser(format_named("hermes"), {"cat": None})
    start, delta = parser.feed('<tool_call>\n{"name": "cat", "arguments": {"p": "/ho')
    assert (start.part.name, delta) == ("cat", PartDelta('{"p": "/ho'))


def test_without_tools_a_call_is_text():
    text = f"<tool_call>{LS_JSON}</tool_call>"
    assert parse("hermes", text, tools=()) == [text]


def test_a_template_may_open_the_reasoning():
    assert parse("hermes", "Hm.</think> Yes.", thinking=True) == [["Hm."], "Yes."]


def test_parallel_calls_can_be_turned_off():
    assert parse("smollm2", f"<tool_call>[{CAT_JSON}, {LS_JSON}]</tool_call>", single_call=True) == [CAT]


@given(st.lists(st.text("ab", max_size=4), max_size=8), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_stop_strings_cut_at_the_first_one_to_be_complete(pieces, stops):
    scanner, text = StopStringScanner(stops), "".join(pieces)
    got = "".join(map(scanner.feed, pieces)) + scanner.flush()
    ends = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    assert got == (text[: min(ends)[1]] if ends else text)
    assert (scanner.found is not None) == bool(ends)


def test_a_repeated_closing_marker_is_no_part_of_the_answer():
    parser = ReplyParser(format_named("hermes"), {})
    events = [event for character in "<think>Hm.</think>\n\n</think>\nFour." for event in parser.feed(character)]
    assert [event.part.text for event in events + parser.close() if isinstance(event, PartEnd)] == ["Hm.", "Four."]
