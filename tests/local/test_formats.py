"""Every format's calls: what is written is read back, and what its grammar allows fits the tool's schema."""

import json
from dataclasses import replace
from typing import get_args

import jsonschema_rs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentspec.adapters.backends.local.constraints import GrammarCompiler
from agentspec.adapters.backends.local.formats import FORMATS, format_named
from agentspec.adapters.backends.local.notations import markers_in
from agentspec.adapters.backends.local.parser import ReplyParser
from agentspec.config.models import ToolFormatName
from agentspec.core.events import PartDelta, PartEnd, PartStart, text_of
from agentspec.core.messages import Reasoning, Text, ToolCall
from agentspec.core.request import ForkProbePrefix, OutputFormat, Request, Tool, ToolChoice
from agentspec.engine.arrays import no_ints
from agentspec.engine.sampler import TokenSampler
from tests.support.templates import ASK, byte_prompter, follows, transcribed

SIZE = 300
NAMED = [form for form in FORMATS if not form.whole_objects]
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "minLength": 1, "maxLength": 4},
        "count": {"type": "integer", "minimum": 1, "maximum": 30},
        "mode": {"anyOf": [{"enum": ["1", "all"]}, {"type": "null"}]},
        "note": {"type": ["string", "null"]},
        "sure": {"type": "boolean"},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
        "extra": {},
    },
    "required": ["code", "count"],
    "$defs": {"row": {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}},
}
GOOD = {
    "count": 2,
    "code": "007",
    "text": '\n  if a < b:\n\tprint("it\'s \\n é")\n',
    "mode": "1",
    "note": None,
    "sure": False,
    "rows": [{"id": "1"}, {"id": "a, b]"}],
    "extra": {"deep": [1.5, None, {"k": "v"}]},
}
TOOLS = (Tool("put", None, SCHEMA), Tool("put-all", None, None), Tool("any", None, {"type": "object"}))
AUTO = Request("m", ASK, tools=TOOLS)


class Family:
    def __init__(self, form, folder):
        source = "{{ messages }}{# " + form.thought.write("") + " #}"
        special = sorted(set(markers_in(form.markup)) - {"<parameter=a>", "<function={name}>"})
        self.prompt_builder = byte_prompter(source, folder, special, tool_format=form.name)
        self.form = self.prompt_builder.form
        self.constraints = GrammarCompiler(self.prompt_builder, SIZE)
        self.encode = self.prompt_builder.vocabulary.encode
        self.end = min(self.prompt_builder.end_tokens)

    def grammar(self, request):
        return self.constraints.of(request, self.prompt_builder.prompt(request))[0]

    def allows(self, text, request=AUTO):
        grammar = self.grammar(request)
        return follows(grammar, self.encode(text)) and grammar.allows([self.end])

    def said(self, text):
        return self.form.channels.text_headers[0] + text if self.form.channels else text


@pytest.fixture(scope="module", params=NAMED, ids=lambda form: form.name)
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp("format"))


def parsed(form, pieces, **options):
    """The finished parts, with a call as its name and arguments, and then "cut" if the last did not end."""
    parser = ReplyParser(form, {tool.name: tool.parameters for tool in TOOLS}, **options)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.close()
    parts = [event.part for event in events if isinstance(event, PartEnd)]
    return [(p.name, p.arguments) if isinstance(p, ToolCall) else p for p in parts] + ["cut"] * parser.cut_off


def test_the_setting_names_every_format():
    assert sorted(get_args(ToolFormatName)) == sorted(form.name for form in FORMATS)


def test_reasoning_text_and_calls_are_read_back_and_allowed(family):
    form = family.form
    calls = [("put", GOOD), ("put-all", {}), ("any", {"n": 1, "s": "x y"})]
    text = form.thought.write("Hm.") + family.said("Sure.") + (form.gap if form.channels else "\n") + form.write(calls)
    wanted = [Reasoning("Hm."), Text("Sure."), *((name, json.dumps(one, ensure_ascii=False)) for name, one in calls)]
    assert parsed(form, [text]) == parsed(form, text) == wanted
    assert family.allows(text)


@pytest.mark.parametrize(
    "change", [{"count": 31}, {"code": "12345"}, {"mode": "2"}, {"rows": [{}]}, {"sure": 1}, {"invented": 1}]
)
def test_arguments_that_do_not_fit_are_not_allowed(family, change):
    assert not family.allows(family.form.write([("put", GOOD | change)]))


def test_a_tool_or_a_required_key_cannot_be_made_up_or_left_out(family):
    assert not family.allows(family.form.write([("get", {})]))
    assert not family.allows(family.form.write([("put", {"count": 1})]))


NODE = {"$ref": "#/$defs/node"}
TREE = {"type": "object", "properties": {f"k{n}": {"anyOf": [NODE, {"type": "null"}]} for n in range(8)}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {"a": NODE}, "$defs": {"node": TREE}}, {"k1": {"k2": None}}),
        ({"properties": {"a": {"$ref": "#"}}}, {"a": {}}),
        ({"properties": {"a": NODE}, "$defs": {"node": {"anyOf": [NODE] * 30 + [{"type": "string"}]}}}, "x"),
        ({"properties": {"a": {"type": "string", "minLength": 1.0}}}, "x"),
        ({"additionalProperties": {"type": "integer"}}, 1),
    ],
)
def test_a_tool_with_an_unusual_schema_can_be_called(family, schema, value):
    request = Request("m", ASK, tools=(Tool("put", None, schema),))
    text = family.form.write([("put", {"a": value})])
    assert family.allows(text, request)
    assert json.loads(transcribed(family.prompt_builder, request, text).parts[0].arguments) == {"a": value}


def test_no_call_comes_out_even_as_text_when_calls_are_forbidden(family):
    request = replace(AUTO, tool_choice=ToolChoice("none"))
    call = family.form.write([("put-all", {})])
    if family.form.channels:
        assert family.allows(family.said("No."), request) and not family.allows(call, request)
    else:
        assert transcribed(family.prompt_builder, request, f"No.{call}").parts == (Text("No."),)


def test_a_call_that_is_cut_off_never_ends(family):
    form = family.form
    text = form.write([("put", {"code": "a", "count": 25})])
    for size in range(len(form.lead_in + form.head("put")), text.rindex("25") + 3):
        assert parsed(form, [text[:size]]) == ["cut"], text[:size]


def test_a_long_string_streams(family):
    form = family.form
    text = form.write([("put", {"text": "one two END"})])
    start, *deltas = ReplyParser(form, {"put": SCHEMA}).feed(text[: text.index(" END")])
    assert isinstance(start, PartStart) and deltas == [PartDelta('{"text": "one two')]


def test_an_answer_or_a_required_call_may_follow_reasoning(family):
    thought = family.form.thought.write("Hm.")
    answer = replace(AUTO, output=OutputFormat({"type": "array"}))
    assert family.allows(thought + family.said("[1]"), answer)
    assert not family.allows(thought + family.said("No."), answer)
    required = replace(AUTO, tool_choice=ToolChoice("required"), reasoning_effort="high")
    assert family.allows(thought + family.form.write([("put-all", {})]), required)
    assert not family.allows(thought + family.said("No."), required)


@pytest.mark.parametrize("probe", [ForkProbePrefix("Hm", ""), ForkProbePrefix("", "Well")])
def test_a_fork_goes_on_with_a_call(family, probe):
    form = family.form
    so_far = form.thought.opening + probe.reasoning if probe.reasoning else family.said(probe.text)
    fork = family.prompt_builder.forked(AUTO, probe, family.encode(so_far))
    rest = form.write([("put-all", {})]).removeprefix(fork.begun)
    first, call = parsed(form, [family.prompt_builder.vocabulary.decode(fork.tokens) + rest])
    assert (text_of(first), call) == (probe.reasoning or probe.text, ("put-all", "{}"))
    assert follows(family.constraints.of(AUTO, fork)[0], family.encode(rest))


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32))
def test_a_model_that_slips_still_writes_calls_that_fit(family, seed):
    chance = np.random.default_rng(seed)
    grammar = family.grammar(AUTO)
    meant = family.encode(family.form.write([("put", GOOD)]))
    written = []
    for token in [*meant, *meant[-40:] * 4, family.end]:
        logits = chance.random(SIZE, np.float32)
        logits[token] = 9 * (chance.random() > 0.01)
        pick = TokenSampler().pick(logits, 0, no_ints(), grammar).token
        if pick == family.end:
            break
        grammar.advance(pick)
        written.append(pick)
    parser = ReplyParser(family.form, {tool.name: tool.parameters for tool in TOOLS})
    events = parser.feed(family.prompt_builder.vocabulary.decode(written)) + parser.close()
    for part in (event.part for event in events if isinstance(event, PartEnd)):
        if isinstance(part, ToolCall):
            jsonschema_rs.validate(SCHEMA if part.name == "put" else {"type": "object"}, json.loads(part.arguments))
    assert pick != family.end or not parser.cut_off


@settings(max_examples=300)
@given(data=st.data(), form=st.sampled_from(NAMED))
def test_any_text_parses_the_same_whole_and_by_characters(data, form):
    whole = form.write([("put", {"code": "a", "rows": [1]})])
    cuts = st.integers(0, len(whole))
    fragments = st.builds(lambda start, end: whole[start:end], cuts, cuts) | st.sampled_from(
        [whole, form.lead_in, form.head("put"), form.gap, form.thought.opening, form.thought.ending, " ", "\\"]
    )
    text = "".join(data.draw(st.lists(fragments, max_size=6)))
    assert parsed(form, [text]) == parsed(form, text)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("function_tags", "<function=put><parameter=code>1</parameter></function></tool_call>", {"code": "1"}),
        ("function_tags", "<tool_call><function=put><parameter=sure>\nTrue\n</parameter></function>", {"sure": True}),
        (
            "function_tags",
            "<function=put><parameter=rows>[{'id': 'a'}]</parameter></function>",
            {"rows": [{"id": "a"}]},
        ),
        ("function_tags", "<function=put><parameter=count>a few</parameter></function>", {"count": "a few"}),
        ("function_tags", '<function=put><parameter=note>"a"</parameter></function>', {"note": '"a"'}),
        ("key_value_tags", "<tool_call>put<arg_key>note</arg_key><arg_value>5</arg_value></tool_call>", {"note": "5"}),
        ("lfm2", r"<|tool_call_start|>[put(text='it\'s \d\x41\n', note=None)]", {"text": "it's \\dA\n", "note": None}),
        ("harmony", ' to=functions.put<|channel|>commentary json<|message|>{"count": 1}', {"count": 1}),
        ("hermes", '\n{"name": "put", "arguments": {"count": 1}}\n</tool_call>', {"count": 1}),
        ("hermes", '```json\n{\n  "name": "put",\n  "arguments": {"count": 1}\n}\n```', {"count": 1}),
        ("mistral", '[{"name": "put", "arguments": {"count": 1}}]', {"count": 1}),
    ],
)
def test_calls_as_models_vary_them(name, text, arguments):
    ((tool, written),) = parsed(format_named(name), text)
    assert (tool, json.loads(written)) == ("put", arguments)


def test_a_bare_call_is_held_to_its_schema_and_is_not_taken_from_an_answer(tmp_path):
    family = Family(format_named("hermes"), tmp_path)
    fenced = '```json\n{"name": "put", "arguments": {"code": "a", "count": %d}}\n```'
    assert (family.allows(fenced % 1), family.allows(fenced % 99)) == (True, False)
    assert family.allows("```python\nprint(1)\n```")
    answer = '{"name": "put", "arguments": {}}'
    assert transcribed(family.prompt_builder, replace(AUTO, output=OutputFormat(None)), answer).parts == (Text(answer),)


def test_what_a_notation_cannot_enforce_is_logged(tmp_path, caplog):
    family = Family(format_named("function_tags"), tmp_path)
    dated = Tool("put", None, {"properties": {"day": {"type": "string", "format": "date"}}})
    assert family.allows(family.form.write([("put", {"day": "soon"})]), Request("m", ASK, tools=(dated,)))
    assert "in put, format" in caplog.text
