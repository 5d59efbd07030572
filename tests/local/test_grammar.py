"""Whatever a model writes under the grammar, the reply that the client gets fits the request's schemas."""

import json
from copy import copy
from dataclasses import replace

import jsonschema_rs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from agentspec.adapters.backends.local.constraints import GrammarCompiler
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.core.errors import InvalidRequestError
from agentspec.core.messages import Reasoning, Text, ToolCall
from agentspec.core.request import OutputFormat, Request, Tool, ToolChoice
from agentspec.engine.arrays import no_ints
from agentspec.engine.drafting.lookup import SchemaDraftSource
from agentspec.engine.picking import SamplingRequest, sample_on_host
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from tests.support.templates import ASK, TEMPLATES, WRITTEN, prompter_with, transcribed

SIZE = 49_152
BOOKING = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "nights": {"type": "integer", "minimum": 1, "maximum": 30},
        "room": {"enum": ["single", "double"]},
        "guests": {"type": "array", "items": {"$ref": "#/$defs/guest"}},
        "note": {"type": ["string", "null"], "maxLength": 5},
    },
    "required": ["city", "nights"],
    "$defs": {"guest": {"type": "object", "properties": {"adult": {"type": "boolean"}}, "required": ["adult"]}},
}
TOOLS = (Tool("book", None, BOOKING), Tool("book_now", None, None))
ANSWER = {"type": "object", "properties": {"ok": {"type": "boolean"}, "name": {"type": "null"}}, "required": ["ok"]}
GOOD = '{"nights": 2, "guests": [{"adult": true}], "city": "Köln \\"\\u00e9"}'
REQUESTS = {
    "auto": Request("m", ASK, tools=TOOLS),
    "required": Request("m", ASK, tools=TOOLS, tool_choice=ToolChoice("required")),
    "named": Request("m", ASK, tools=TOOLS, tool_choice=ToolChoice("required", "book")),
    "answer": Request("m", ASK, output=OutputFormat(ANSWER)),
    "either": Request("m", ASK, tools=TOOLS, output=OutputFormat(ANSWER)),
    "object": Request("m", ASK, tools=TOOLS, tool_choice=ToolChoice("none"), output=OutputFormat(None)),
}


class Family:
    def __init__(self, name, template, folder):
        self.name, self.prompt_builder = name, prompter_with(template, folder)
        self.constraints = GrammarCompiler(self.prompt_builder, SIZE)
        self.encode, self.end = self.prompt_builder.vocabulary.encode_within, min(self.prompt_builder.end_tokens)

    def grammar(self, request):
        return self.constraints.of(request, self.prompt_builder.prompt(request))[0]

    def allows(self, request, text):
        grammar = self.grammar(request)
        for token in self.encode(text):
            if not grammar.allows([token]):
                return False
            grammar.advance(token)
        return grammar.allows([self.end])

    def call(self, arguments=GOOD, name="book"):
        return WRITTEN[self.name].replace('"cat"', json.dumps(name)).replace('{"p": "café"}', arguments)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {name: Family(name, TEMPLATES.get(name), tmp_path_factory.mktemp(name)) for name in WRITTEN}


@pytest.fixture(params=WRITTEN)
def family(request, families):
    return families[request.param]


@pytest.mark.parametrize("kind", ["auto", "either"])
def test_a_valid_call_is_allowed_with_its_keys_in_any_order(family, kind):
    for name, arguments in [("book", GOOD), ("book", '{\n  "city":"",\n  "nights":30\n}'), ("book_now", "{}")]:
        text = family.call(arguments, name)
        assert family.allows(REQUESTS[kind], text)
        call = transcribed(family.prompt_builder, REQUESTS[kind], text).parts[-1]
        assert (call.name, call.arguments) == (name, arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": "Oslo"}',
        '{"city": "Oslo", "nights": "2"}',
        '{"city": "Oslo", "nights": 31}',
        '{"city": "Oslo", "nights": 2, "nights": 2}',
        '{"city": "Oslo", "nights": 2, "invented": 1}',
        '{"city": "Oslo", "nights": 2, "guests": [{}]}',
        '{"city": "Oslo", "nights": 2,}',
    ],
)
def test_an_invalid_call_is_not(family, arguments):
    assert not family.allows(REQUESTS["auto"], family.call(arguments))


def test_required_calls_come_without_prose(families):
    family, request = families["smollm2"], REQUESTS["required"]
    rest = family.call().removeprefix(family.prompt_builder.prompt(request).begun)
    assert (family.allows(request, rest + family.call()), family.allows(request, f"{rest} Done.")) == (True, False)


def test_no_tool_can_be_made_up(family):
    text, request = family.call("{}", "cancel"), REQUESTS["auto"]
    if family.prompt_builder.form.unannounced:
        assert transcribed(family.prompt_builder, request, text).parts == (Text(text),)
        text = family.prompt_builder.form.opening + text
    assert not family.allows(request, text)


@pytest.mark.parametrize(
    "text", ["", "Hello.", '{"city": 1} < b', "Write <tool_call> or [TOOL_CALLS] to call.", "é😀\n"]
)
def test_prose_is_free_beside_tools(family, text):
    assert family.allows(REQUESTS["auto"], text)


def test_reasoning_may_spell_anything_and_comes_before_the_answer(families, tmp_path):
    thought = 'Say <tool_call>{"name": 1}?</think>\n\n'
    assert families["hermes"].allows(REQUESTS["auto"], f"<think>{thought}No.")
    assert families["hermes"].allows(REQUESTS["answer"], f'<think>{thought}{{"ok": true}}')
    assert not families["hermes"].allows(REQUESTS["answer"], f"<think>{thought}No.")
    assert not families["smollm2"].allows(REQUESTS["answer"], f'<think>{thought}{{"ok": true}}')
    opened = Family("hermes", "<tool_call>{{ messages }}<think>", tmp_path)
    assert opened.allows(REQUESTS["answer"], f'{thought}{{"ok": true}}')
    assert not opened.allows(REQUESTS["answer"], '{"ok": true}')


@pytest.mark.parametrize("kind", ["answer", "either"])
def test_an_answer_keeps_the_schemas_order(family, kind):
    assert family.allows(REQUESTS[kind], '{"ok": true, "name": null}')
    assert family.allows(REQUESTS[kind], '\n{\n  "ok": true\n}')
    assert not any(family.allows(REQUESTS[kind], text) for text in ('{"name": null, "ok": true}', "Yes.", ""))


def mistyped(family, request, text, seed):
    """What a model writes that means this text, but slips now and then, and likes to finish."""
    chance, grammar, written = np.random.default_rng(seed), family.grammar(request), []
    wanted, closers = family.encode(text), [family.end, *(family.encode(one)[0] for one in '"}]>')]
    while len(written) < 400:
        logits = chance.random(SIZE, np.float32)
        logits[closers] += chance.uniform(-0.5, 3, len(closers))
        if wanted and (token := wanted.pop(0)) and chance.random() > 0.05:
            logits[token] = 9
        if (token := TokenSampler().pick(logits, 0, no_ints(), grammar).token) == family.end:
            return written
        grammar.advance(token)
        written.append(token)
    return None


@settings(max_examples=25)
@pytest.mark.parametrize("kind", REQUESTS)
@given(seed=st.integers(0, 2**32), meant=st.integers(0, 4))
def test_every_finished_reply_fits(family, kind, seed, meant):
    request, call = REQUESTS[kind], family.call()
    text = [call, call + call, f"Well. {call}", family.call("{}", "book_now"), '{"ok": false, "name": null}'][meant]
    if begun := family.prompt_builder.prompt(request).begun:
        text = call[call.index(begun) + len(begun) :]
    if (written := mistyped(family, request, text, seed)) is None:
        return
    reply = transcribed(family.prompt_builder, request, written)
    calls = [part for part in reply.parts if isinstance(part, ToolCall)]
    for call in calls:
        schema = {"book": BOOKING, "book_now": {"const": {}}}[call.name]
        jsonschema_rs.validate(schema, json.loads(call.arguments))
    assert reply.finish.reason == ("tool_calls" if calls else "stop")
    assert calls or not begun
    assert not calls or request.tool_choice.mode != "none"
    assert kind != "named" or [call.name for call in calls] == ["book"]
    if request.output and not calls:
        (answer,) = (part for part in reply.parts if not isinstance(part, Reasoning))
        jsonschema_rs.validate(request.output.schema or {"type": "object"}, json.loads(answer.text))


def test_a_tool_whose_schema_cannot_be_compiled_can_still_be_called(families, caplog):
    odd = {"properties": {"a": {"type": "array", "uniqueItems": True}, "b": {"type": "string", "pattern": "(?=x)"}}}
    family, request = families["smollm2"], Request("m", ASK, tools=(Tool("book", None, odd),))
    assert family.allows(request, family.call('{"a": [1], "b": "x"}'))
    assert not family.allows(request, family.call('{"a": 1}'))
    assert "not enforced" in caplog.text and "uniqueItems" in caplog.text


def record(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) * required}


TEXT, ODD = {"type": "string"}, {"type": "string", "pattern": "^(?=.*a)"}
PAIR = record(False, a=TEXT, b=TEXT)
NODE = {"$ref": "#/$defs/node"}
TREE = {"$defs": {"node": record(a=ODD, next={"anyOf": [NODE, {"type": "null"}], "default": None})}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(p={"anyOf": [ODD, {"type": "null"}]}), {"p": "a"}, {"p": [1]}),
        (record(u=NODE) | TREE, {"u": {"next": {"a": "a", "next": None}, "a": "a"}}, {"u": {"a": "a", "next": {}}}),
        (record(u=NODE) | TREE, {"u": {"a": "a", "next": None}}, {"u": {"a": "a", "next": None, "more": 1}}),
        (PAIR | {"additionalProperties": True}, {"ab": [1], "b": "1", "c": 1, "a": "2"}, {"c": 1, "a": 2}),
        (PAIR | {"additionalProperties": {"type": "integer"}}, {"b": "1", "c": 1}, {"c": "1"}),
        (PAIR | {"$id": "x", "strict": True}, {"b": "1", "a": "2"}, {"c": 1}),
        (record(p={"type": "array", "items": PAIR, "maxItems": 2}), {"p": [{"a": "1"}]}, {"p": [{"c": 1}]}),
        (record(), {}, {"a": 1}),
        (PAIR | {"minProperties": 1}, {"a": "1"}, {"c": 1}),
        (record(p={"type": "number", "minimum": 1, "maximum": 1e300}), {"p": 2}, {"p": 0}),
        (record(a=TEXT, b={"$ref": "#/absent"}), {"a": "", "b": 1}, {"b": 1}),
        (record(p={"$ref": "#/parts/text"}) | {"parts": {"text": TEXT}}, {"p": "a"}, {"p": 1}),
        (record(pattern=TEXT, title={"const": {"title": 1}}), {"title": {"title": 1}, "pattern": "("}, {"pattern": ""}),
    ],
)
def test_schemas_as_frameworks_write_them(families, schema, good, bad):
    family, request = families["hermes"], Request("m", ASK, tools=(Tool("book", None, schema),))
    assert [family.allows(request, family.call(json.dumps(one))) for one in (good, bad)] == [True, False]


@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":")])
def test_an_answer_may_begin_like_a_call(family, separators):
    for value in ({"name": "Ada"}, {"type": "cat"}, {"name": "book", "parameters": {"bad": 1}}):
        request, text = replace(REQUESTS["auto"], output=OutputFormat(None)), json.dumps(value, separators=separators)
        is_text = transcribed(family.prompt_builder, request, text).parts == (Text(text),)
        assert family.allows(request, text) == is_text
        assert is_text or (family.name, value["name"]) == ("llama3", "book")


@pytest.mark.parametrize(
    "start", ['"type": null, "name": "book"', '"name": "x", "name": "book"', r'"name": "b\u006fok"']
)
def test_what_the_grammar_leaves_free_is_not_read_as_a_call(families, start):
    family, text = families["llama3"], f'{{{start}, "parameters": {{"bad": 1}}}}'
    assert family.allows(REQUESTS["auto"], text)
    assert transcribed(family.prompt_builder, REQUESTS["auto"], text).parts == (Text(text),)


@pytest.mark.parametrize(
    ("schema", "named"), [({"type": "array", "uniqueItems": True}, "uniqueItems"), ({"items": ODD}, "look-ahead")]
)
def test_a_strict_answer_is_refused_unless_all_of_it_can_be_enforced(families, schema, named):
    family, output = families["smollm2"], OutputFormat(schema, strict=False)
    assert family.allows(Request("m", ASK, output=output), '["a"]')
    with pytest.raises(InvalidRequestError, match=named):
        family.grammar(Request("m", ASK, output=replace(output, strict=True)))


@given(st.text(min_size=1, max_size=8).filter(str.isprintable))
@settings(max_examples=20)
def test_names_and_keys_stay_text_in_the_grammar(families, word):
    word = f'{word}"/\\ | TEXT'
    family, schema = families["smollm2"], {"properties": {word: {"const": word}}, "required": [word]}
    request = Request("m", ASK, tools=(Tool(word, None, schema),))
    spelled = json.dumps(word, ensure_ascii=False)
    text = f'<tool_call>[{{"name": {spelled}, "arguments": {{{spelled}: {spelled}}}}}]</tool_call>'
    assert (family.allows(request, text), family.allows(request, text.replace("TEXT", "TEST"))) == (True, False)


def test_a_sentencepiece_model_is_held_to_a_schema_too(families):
    pieces = ["▁", "o", "k", "▁o", "ok", *(f"<0x{byte:02X}>" for byte in range(256))]
    numbered = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(numbered, [("▁", "o"), ("o", "k")], byte_fallback=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(["</s>"])
    family = copy(families["mistral"])
    family.prompt_builder, family.end = copy(family.prompt_builder), len(pieces)
    family.prompt_builder.vocabulary, family.prompt_builder.end_tokens = Vocabulary("m", tokenizer), {family.end}
    family.constraints, family.encode = (
        GrammarCompiler(family.prompt_builder, 270),
        family.prompt_builder.vocabulary.encode_within,
    )

    assert family.allows(REQUESTS["answer"], ' {"ok": true}')
    assert not family.allows(REQUESTS["answer"], '{" ok": true}')
    assert family.allows(REQUESTS["auto"], family.call())
    assert family.allows(REQUESTS["named"], f" {GOOD}}}]")


def test_the_schemas_draft_the_fixed_text_of_the_tool_that_is_being_called(families):
    family, request = families["smollm2"], REQUESTS["auto"]
    sequence = Sequence([1], TokenSampler(), 99)
    sequence.grammar, sequence.fixed_text = family.constraints.of(request, family.prompt_builder.prompt(request))
    for token in family.encode('<tool_call>[{"name": "book", "arguments": {"city": "Oslo", "n'):
        sequence.append(token)
    assert SchemaDraftSource().guess(sequence, sequence.tokens).token == family.encode("ights")[0]


def test_a_drafted_token_that_the_model_prefers_is_still_held_to_the_grammar(families):
    family, request = families["smollm2"], REQUESTS["auto"]
    grammar, _ = family.constraints.of(request, family.prompt_builder.prompt(request))
    wish = family.encode('<tool_call>[{"name": "zebra crossing"')
    rows = np.zeros((len(wish), len(grammar.next_tokens())), np.float32)
    rows[np.arange(len(wish)), wish] = 1
    picked = []
    for pick in sample_on_host(SamplingRequest(no_ints(), len(wish), draft=wish[:-1], grammar=grammar), rows).picks:
        picked.append(pick.token)
        if picked != wish[: len(picked)]:
            break
        grammar.advance(pick.token)
    assert 5 < len(picked) < len(wish)
    assert grammar.allows(picked[-1:])
