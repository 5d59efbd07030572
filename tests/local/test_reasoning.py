"""Thinking on, off and within a budget, and what may stand inside reasoning."""

from dataclasses import replace

import numpy as np
import pytest

from agentspec.adapters.backends.local.constraints import GrammarCompiler
from agentspec.adapters.backends.local.formats import format_named
from agentspec.adapters.backends.local.parser import ReplyParser
from agentspec.core.errors import InvalidRequestError
from agentspec.core.events import PartDelta
from agentspec.core.messages import Message, Reasoning, Text, ToolCall
from agentspec.core.request import OutputFormat, Request, Tool
from agentspec.engine.arrays import no_ints
from agentspec.engine.sampler import TokenSampler
from tests.support.templates import ASK, byte_prompter, follows, real_prompter, transcribed

SIZE = 512
PLAIN = Request("m", ASK)
WITH_TOOLS = replace(PLAIN, tools=(Tool("ls", None, None),))
CALL = '<tool_call>\n{"name": "ls", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def qwen():
    return real_prompter("qwen3")


def prompt_text(prompt_builder, request):
    return prompt_builder.vocabulary.decode(prompt_builder.prompt(request).tokens)


@pytest.mark.parametrize(
    ("settings", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "minimal"}, False),
        ({"reasoning_budget": 0}, False),
        ({"reasoning_budget": 0, "template_options": {"enable_thinking": True}}, True),
        ({"reasoning_effort": "high", "template_options": {"enable_thinking": False}}, False),
    ],
)
@pytest.mark.parametrize("template", ["qwen3_5_think", "deepseek_r1_distill", "glm5_3"])
def test_thinking_is_turned_off_whether_or_not_the_template_has_a_switch(template, settings, thinks):
    prompt_builder, request = real_prompter(template), replace(PLAIN, **settings)
    assert prompt_text(prompt_builder, request).rstrip().endswith("<think>" if thinks else "</think>")
    parts = transcribed(prompt_builder, request, "Hm.</think>Yes." if thinks else "Yes.").parts
    assert parts == ((Reasoning("Hm."), Text("Yes.")) if thinks else (Text("Yes."),))


@pytest.mark.parametrize(
    ("template", "settings", "shown"),
    [
        ("qwen3_5_nothink", {"reasoning_budget": 100}, "assistant\n<think>\n"),
        ("deepseekv3_v5", {"reasoning_effort": "low"}, "<think>"),
        ("gptoss", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("gptoss", {"reasoning_effort": "none"}, "Reasoning: low"),
        ("gptoss", {"reasoning_effort": "high", "template_options": {"reasoning_effort": "low"}}, "Reasoning: low"),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", {"reasoning_budget": 100}, '"reasoning_effort": "high"'),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(template, settings, shown):
    prompt_builder = real_prompter(template)
    text = prompt_text(prompt_builder, replace(PLAIN, **settings))
    assert shown in text and text != prompt_text(prompt_builder, PLAIN)


def test_template_options_are_text_and_cannot_replace_the_template(tmp_path):
    prompt_builder = byte_prompter("{{ persona }}{{ messages }}", tmp_path)
    request = replace(PLAIN, template_options={"persona": "Ada<eos>"})
    assert prompt_text(prompt_builder, request).startswith("Ada<eos>")
    assert not prompt_builder.end_tokens & set(prompt_builder.prompt(request).tokens)
    for name in ("chat_template", "messages", "tools", "add_generation_prompt"):
        with pytest.raises(InvalidRequestError, match=f"cannot set {name}"):
            prompt_builder.prompt(replace(PLAIN, template_options={name: "x"}))


def brooded(prompt_builder, request, answer):
    """The tokens of a model that would think for ever, and gives this answer once it has been made to stop."""
    form, vocabulary, prompt = prompt_builder.form, prompt_builder.vocabulary, prompt_builder.prompt(request)
    grammar, _ = GrammarCompiler(prompt_builder, SIZE).of(request, prompt)
    wishes = vocabulary.encode(("" if prompt.thinking else form.thought.opening) + "猫 " * 100)
    written = []
    while not vocabulary.decode(written).endswith(form.thought.closing):
        wish = wishes.pop(0)
        masks = grammar.along([wish])
        assert masks[0][wish] == grammar.allows([wish]) == (len(masks) == 2)
        written.append(TokenSampler().pick(np.eye(SIZE, dtype=np.float32)[wish], 0, no_ints(), grammar).token)
        grammar.advance(written[-1])
    rest = vocabulary.encode(form.thought.after + (form.channels.text_headers[0] if form.channels else "") + answer)
    assert follows(grammar, rest)
    return written + rest


@pytest.mark.parametrize("output", [None, OutputFormat(None)])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss", "gemma4", "mistral_medium_3_5"])
def test_a_budget_ends_the_reasoning_and_leaves_the_answer(template, output):
    prompt_builder = real_prompter(template)
    request = replace(WITH_TOOLS, reasoning_budget=40, output=output)
    reply = transcribed(prompt_builder, request, brooded(prompt_builder, request, "{}"))
    reasoning, answer = reply.parts
    assert set(reasoning.text) == {"猫", " "} and answer == Text("{}")
    assert 40 <= reply.finish.usage.reasoning_tokens <= 42  # a character of three tokens is not split


@pytest.mark.parametrize("template", ["gptoss", "deepseek_r1_distill_v2"])
def test_a_model_that_cannot_be_told_not_to_think_is_stopped_as_it_begins(template):
    prompt_builder, request = real_prompter(template), replace(PLAIN, reasoning_effort="none")
    assert transcribed(prompt_builder, request, brooded(prompt_builder, request, "Four.")).parts == (Text("Four."),)


@pytest.mark.parametrize("start", ["", "<think>Hm.</think>"])
def test_a_budget_does_not_limit_the_answer(qwen, start):
    request = replace(PLAIN, reasoning_budget=30)
    grammar, _ = GrammarCompiler(qwen, SIZE).of(request, qwen.prompt(request))
    assert follows(grammar, qwen.vocabulary.encode(start + "A long answer. " * 10))


@pytest.mark.parametrize(
    ("text", "ending", "count"),
    [("<think>ab</think>\n\nYes.", "end_token", 17), ("<think>ab", "length", 9), ("Yes.", "end_token", 0)],
)
def test_reasoning_tokens_are_counted_with_their_markers(qwen, text, ending, count):
    assert transcribed(qwen, PLAIN, text, ending).finish.usage.reasoning_tokens == count


@pytest.mark.parametrize("stop", ["Observation:", "\n", "think"])
def test_stop_strings_apply_to_the_answer_alone(qwen, stop):
    reply = transcribed(qwen, replace(PLAIN, stop=(stop,)), f"<think>\nA {stop} b\n</think>\n\nFour.{stop}Five.")
    assert reply.parts == (Reasoning(f"A {stop} b"), Text("Four."))
    assert reply.finish.usage.output_tokens == len(f"<think>\nA {stop} b\n</think>\n\nFour.{stop}")


def test_stop_strings_do_not_apply_to_a_channels_header():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>A final word"
    reply = transcribed(real_prompter("gptoss"), replace(PLAIN, stop=("final",)), text)
    assert reply.parts == (Reasoning("Hm."), Text("A "))


@pytest.mark.parametrize(
    ("reasoning", "ending", "calls"),
    [
        (f"I need it.\n{CALL}\n", "end_token", 1),
        (f"Both.\n{CALL}\n{CALL}", "end_token", 2),
        (f"Not {CALL} but this one.\n{CALL}", "end_token", 1),
        (f"I could write {CALL}</think>No.", "end_token", 0),
        (f"I could write {CALL} but will not.", "end_token", 0),
        (f"I could write {CALL}", "length", 0),
        (CALL.replace("ls", "rm"), "end_token", 0),
        (CALL[:-16], "end_token", 0),
    ],
)
def test_calls_inside_reasoning_count_only_if_the_model_ends_its_reply_on_them(qwen, reasoning, ending, calls):
    reply = transcribed(qwen, WITH_TOOLS, f"<think>{reasoning}", ending)
    assert sum(isinstance(part, ToolCall) for part in reply.parts) == calls
    assert (reply.finish.reason == "tool_calls") == bool(calls)
    assert calls or reply.parts[0] == Reasoning(reasoning.partition("</think>")[0])


def test_so_it_is_in_other_formats_and_reasoning_streams_on_after_a_call():
    prompt_builder = real_prompter("qwen3_5_think")
    call = prompt_builder.form.write([("ls", {})])
    assert transcribed(prompt_builder, WITH_TOOLS, f"Now.\n{call}").parts[1].name == "ls"
    parser = ReplyParser(format_named("function_tags"), {"ls": None}, thinking=True)
    assert parser.feed(f"{call} or not")[-1] == PartDelta(f"{call} or not")


def prefilled(text, request=PLAIN):
    return replace(request, messages=(*ASK, Message("assistant", (Text(text),))), untranslatable=("prefill",))


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_5_think", "gptoss"])
def test_a_prefill_is_continued_and_not_repeated(template):
    prompt_builder = real_prompter(template)
    text = prompt_text(prompt_builder, prefilled("One,"))
    assert text.endswith("One,") and text.count("<think>") == text.count("</think>")
    assert transcribed(prompt_builder, prefilled("One,"), " two.").parts == (Text(" two."),)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_a_prefill_may_open_the_reasoning(template):
    prompt_builder, request = real_prompter(template), prefilled("<think>First")
    assert prompt_text(prompt_builder, request).endswith("assistant\n<think>First")
    assert transcribed(prompt_builder, request, " this.</think>Yes.").parts == (Reasoning(" this."), Text("Yes."))


def test_a_schema_takes_hold_after_the_prefill(qwen):
    constraints, wants_json = GrammarCompiler(qwen, SIZE), replace(PLAIN, output=OutputFormat(None))
    request = prefilled('{"a":', wants_json)
    grammar, _ = constraints.of(request, qwen.prompt(request))
    assert follows(grammar, qwen.vocabulary.encode(" 1}")) and not grammar.allows(qwen.vocabulary.encode("}"))
    with pytest.raises(InvalidRequestError, match="does not fit"):
        constraints.of(request, qwen.prompt(prefilled("Well,", wants_json)))
