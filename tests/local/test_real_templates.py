"""Every chat template that the installed `trl` package carries, on a tokenizer of bytes and that template's markers."""

import json
import re
from dataclasses import replace

import pytest

from agentspec.adapters.backends.local.constraints import GrammarCompiler
from agentspec.adapters.backends.local.template import shared_start
from agentspec.core.messages import Message, Reasoning, Text, ToolCall, ToolResult
from agentspec.core.request import Request, Tool, ToolChoice
from tests.support.templates import REAL_TEMPLATES, follows, real_prompter, transcribed

NAMES = sorted(path.stem for path in REAL_TEMPLATES.glob("*.jinja"))
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where."},
        "code": {"type": "string"},
        "lines": {"type": ["integer", "null"]},
        "exact": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "range": {"anyOf": [{"type": "object", "properties": {"end": {"type": "number"}}}, {"type": "null"}]},
    },
    "required": ["path"],
}
ARGUMENTS = {"path": "a b/é.txt", "code": "007", "lines": 20, "exact": True, "tags": ["x", "y"], "range": {"end": 1.5}}
TOOLS = (Tool("read_file", "DescribedRead", SCHEMA), Tool("read", "DescribedOther", None))


def said(role, text):
    return Message(role, (Text(text),))


def call(number, arguments):
    return ToolCall(f"call_{number:024}", "read_file", arguments)


def result(number, text):
    return ToolResult(call(number, "").id, (Text(text),))


# Legal in a protocol, and wrong for many templates.
AWKWARD = (
    said("system", "Word01"),
    said("system", "Word02"),
    said("assistant", "Word03"),
    said("user", "Word04"),
    said("user", "Word05"),
    Message("assistant", (Reasoning("Hm."), Text("Word06"), call(1, '{"path": "Word07"}'), call(2, '{"Word08'))),
    Message("user", (result(1, "Word09"), result(2, "Word10"), Text("Word11"))),
    said("assistant", "Word12"),
    said("assistant", "Word13"),
    said("system", "Word14"),
    said("user", "Word15"),
    Message("assistant", (call(3, '{"path": "Word16"}'),)),
    Message("tool", (result(3, "Word17"),)),
)


def written_by_template(prompt_builder, request, reply):
    """The tokens by which the template says that a model gives this reply."""
    prompt = prompt_builder.render(request)
    whole = prompt_builder.render(request, reply)
    form = prompt_builder.form
    start = len(shared_start(prompt, whole))
    if not form.channels:
        start = whole.rindex(form.opening if form.lead_in else '{"name"')
    tokens = prompt_builder.vocabulary.encode(whole[start:])
    return tokens[: next((at for at, token in enumerate(tokens) if token in prompt_builder.end_tokens), None)]


def test_the_package_has_its_templates():
    assert len(NAMES) >= 100


@pytest.mark.parametrize("name", NAMES)
def test_a_template_loses_nothing_and_its_calls_are_read_back(name, caplog):
    prompt_builder = real_prompter.__wrapped__(name)
    assert "not known" not in caplog.text

    for tools in (TOOLS, ()):
        text = prompt_builder.render(Request("m", AWKWARD, tools=tools))
        assert sorted(set(re.findall(r"Word\d\d", text))) == [f"Word{number:02}" for number in range(1, 18)]
        assert ("DescribedRead" in text and "DescribedOther" in text) == bool(tools)

    request = Request("m", (said("user", "Read it."),), tools=TOOLS, reasoning_effort="none")
    tokens = written_by_template(prompt_builder, request, Message("assistant", (call(1, json.dumps(ARGUMENTS)),)))
    reply = transcribed(prompt_builder, request, tokens)
    assert [(part.name, json.loads(part.arguments)) for part in reply.parts] == [("read_file", ARGUMENTS)]
    assert reply.finish.reason == "tool_calls"

    constraints = GrammarCompiler(prompt_builder, 512)
    required = replace(request, tool_choice=ToolChoice("required", "read_file"))
    prompt = prompt_builder.prompt(required)
    rest = prompt_builder.form.write([("read_file", ARGUMENTS)]).removeprefix(prompt.begun)
    grammar, _ = constraints.of(required, prompt)
    assert follows(grammar, prompt_builder.vocabulary.encode(rest)) and grammar.allows([min(prompt_builder.end_tokens)])
