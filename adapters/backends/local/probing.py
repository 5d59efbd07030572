"""Learns how a chat template behaves, by giving it small conversations and reading what comes out."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from agentspec.adapters.backends.local.format_inference import ARGUMENTS, TOOL, inferred_format
from agentspec.adapters.backends.local.formats import (
    FORMATS,
    REASONING_MARKERS,
    ReasoningMarkers,
    ToolCallFormat,
    format_named,
)
from agentspec.adapters.backends.local.notations import to_json
from agentspec.adapters.backends.local.parser import ReplyParser
from agentspec.adapters.backends.local.template import ChatTemplate, TemplateRenderError, shared_start
from agentspec.adapters.backends.local.turns import TemplateCapabilities, fitted_turns, plain_turns, template_tools
from agentspec.core.events import PartEnd
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import Message, Part, Reasoning, Role, Text, ToolCall, ToolResult
from agentspec.core.request import Tool

FALLBACK = format_named("smollm2")

_KEEPING_REASONING = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
}
"""The variables by which templates can be told not to take the reasoning out of earlier turns."""


def _message(role: Role, text: str) -> Message:
    return Message(role, (Text(text),))


def _result(call: ToolCall, text: str) -> Message:
    return Message("tool", (ToolResult(call.id, (Text(text),)),))


_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = template_tools([Tool("lookup", "ProbeTool", _SCHEMA)])
_CALL = ToolCall("callfirst", "lookup", '{"key": "ProbeCall"}')
_OTHER_CALL = ToolCall("callother", "lookup", '{"key": "ProbeOther"}')
_SYSTEM = _message("system", "ProbeSystem")
_QUESTION = _message("user", "ProbeAsk")
_ANSWER = _message("assistant", "ProbeAnswer")
_FOLLOW_UP = _message("user", "ProbeAgain")
_CALLING = Message("assistant", (_CALL,))
_RESULT = _result(_CALL, "ProbeResult")
_THOUGHT = Reasoning("ProbeThought")
_WRITTEN_THOUGHT = re.compile(r"(<[^<>]+>)(\n?)ProbeThought\s*(<[^<>]+>)(\s*)ProbeAnswer")


class TemplateInspector:
    def __init__(self, template: ChatTemplate) -> None:
        """Find how the template takes messages. Raise TemplateRenderError unless it shows a plain conversation."""
        self.template = template
        plain = [_QUESTION, _ANSWER, _FOLLOW_UP]
        for tools, as_parts in product([True, False], [False, True]):
            self._takes_tools = tools
            self._capabilities = TemplateCapabilities(content_as_parts=as_parts)
            if self._shows(plain, "ProbeAsk", "ProbeAnswer", "ProbeAgain"):
                break
        else:
            template.render(plain_turns(plain))  # for its own error, if it has one
            raise TemplateRenderError("it leaves messages out")
        if "ProbeCall" not in self._call_text() or "'key': " in self._call_text():
            as_text = replace(self._capabilities, arguments_as_text=True)
            if "ProbeCall" in self.render([_QUESTION, _CALLING, _RESULT], capabilities=as_text):
                self._capabilities = as_text

    def render(
        self,
        messages: list[Message] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        capabilities: TemplateCapabilities | None = None,
        for_reply: bool = True,
    ) -> str:
        """Return the text for a conversation that has a tool, or "" if the template refuses it."""
        turns = fitted_turns(plain_turns(messages or [_QUESTION]), _TOOLS, capabilities or self._capabilities, FALLBACK)
        with suppress(TemplateRenderError):
            return self.template.render(turns, _TOOLS if self._takes_tools else None, options, for_reply=for_reply)
        return ""

    @property
    def shows_tools(self) -> bool:
        return self._shows([_QUESTION], "ProbeTool") and self._shows([_SYSTEM, _QUESTION], "ProbeTool")

    def call_format(self, has_token: Callable[[str], bool]) -> ToolCallFormat | None:
        """Return the format of the template's calls. None if it has none, or one that is not known."""
        if "ProbeCall" in self._call_text():
            readers = [form for form in FORMATS if self._writes_calls_in(form)]
            exact = [form for form in readers if form.lead_in and form.lead_in in self._call_text()]
            if exact:
                return max(exact, key=lambda form: len(form.lead_in))
            form = readers[0] if readers else self._inferred_format()
            if form:
                return form
        source = self.template.source
        mentioned = [form for form in FORMATS if form.template_mark in source and form.opening in source]
        in_vocabulary = [form for form in FORMATS if self.shows_tools and has_token(form.template_mark)]
        return next(iter(mentioned or in_vocabulary), None)

    def with_reasoning_markers(self, form: ToolCallFormat) -> ToolCallFormat:
        """Return the format with the markers of reasoning that this template has."""
        if form.channels:
            return form
        text = self.render([_QUESTION, Message("assistant", (_THOUGHT, *_ANSWER.parts))], for_reply=False)
        written = _WRITTEN_THOUGHT.search(text)
        if written:
            opening, padding, closing, after = written.groups()
            return replace(form, thought=ReasoningMarkers(opening, closing, padding, after))
        for markers in REASONING_MARKERS:
            if markers.closing in self.template.source:
                return replace(form, thought=markers)
        return form

    def capabilities(self, form: ToolCallFormat, thinking_on: Mapping[str, Any]) -> TemplateCapabilities:
        """Find out which parts of a conversation the template shows."""
        calls = "ProbeCall" in self._call_text() and self._writes_calls_in(form)
        if form.name == FALLBACK.name:
            calls = calls and form.lead_in in self._call_text()
        knows_tools = calls or form.name != FALLBACK.name
        base = replace(self._capabilities, calls=calls, tools=knows_tools and self.shows_tools)
        # A template that prints any role shows results too, in a turn that its model has never seen.
        knows_results = knows_tools and "tool" in self.template.source
        results = knows_results and self._shows([_QUESTION, _CALLING, _RESULT], "ProbeResult", capabilities=base)
        base = replace(base, results=results)

        def shows(messages: list[Message], *words: str) -> bool:
            return self._shows(messages, *words, capabilities=base)

        late = [_SYSTEM, _QUESTION, _ANSWER, _message("system", "ProbeLate"), _FOLLOW_UP]
        parallel = [_QUESTION, Message("assistant", (_CALL, _OTHER_CALL)), _RESULT, _result(_OTHER_CALL, "ProbeSecond")]
        talking = Message("assistant", (_THOUGHT, Text("ProbeText"), _CALL))
        thinking = Message("assistant", (_THOUGHT, _CALL))
        reasoned = self.render([_QUESTION, thinking, _RESULT], thinking_on, capabilities=base)
        opening = [_SYSTEM, _QUESTION]
        system = shows(opening, "ProbeSystem") and shows([*opening, _CALLING, _RESULT], "ProbeSystem")
        return replace(
            base,
            system=system,
            late_system=shows(late, "ProbeSystem", "ProbeAnswer", "ProbeLate", "ProbeAgain"),
            parallel_calls=shows(parallel, "ProbeCall", "ProbeOther", "ProbeResult", "ProbeSecond"),
            text_with_calls=shows([_QUESTION, talking, _RESULT, _ANSWER, _FOLLOW_UP], "ProbeText", "ProbeCall"),
            reasoning="ProbeThought" in reasoned or form.thought.closing not in self.template.source,
        )

    def keeping_reasoning(self) -> dict[str, bool]:
        """Return the variables that stop this template from rewriting earlier turns, which would cost the cache."""
        return {name: value for name, value in _KEEPING_REASONING.items() if name in self.template.source}

    def after_replies(self) -> list[str]:
        """Return what the template writes between a reply and whatever comes next. A turn's end is in there."""
        cases = [
            (self.render([_QUESTION, _ANSWER], for_reply=False), "ProbeAnswer"),
            (self.render([_QUESTION, _ANSWER, _FOLLOW_UP]).partition("ProbeAgain")[0], "ProbeAnswer"),
            (self._call_text().partition("ProbeResult")[0], "ProbeCall"),
        ]
        return [text.partition(reply)[2] for text, reply in cases]

    def sample(self) -> str:
        """Return text that has all the template's markers, even those that it puts together from pieces."""
        conversations = (
            [_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP],
            [_QUESTION, _ANSWER, _FOLLOW_UP],
            [_QUESTION, _CALLING, _RESULT],
        )
        return "\n".join([self.template.source, *map(self.render, conversations)])

    def _reply_text(self, *parts: Part) -> str:
        """Return what the template writes for these parts, without what it puts around every reply."""
        before, _, after = self.render([_QUESTION, _ANSWER], for_reply=False).partition("ProbeAnswer")
        text = self.render([_QUESTION, Message("assistant", parts)], for_reply=False)
        if not (text.startswith(before) and text.endswith(after)):
            return ""
        return text.removeprefix(before).removesuffix(after).strip()

    def _inferred_format(self) -> ToolCallFormat | None:
        calls = [replace(call, name=TOOL, arguments=to_json(ARGUMENTS)) for call in (_CALL, _OTHER_CALL)]
        one_call = self._reply_text(calls[0])
        form = inferred_format(one_call, self._reply_text(*calls))
        if form and _CALL.id not in one_call and self._writes_calls_in(form):
            return form
        return None

    def _call_text(self) -> str:
        return self.render([_QUESTION, _CALLING, _RESULT]).partition("ProbeAsk")[2]

    def _shows(self, messages: list[Message], *words: str, capabilities: TemplateCapabilities | None = None) -> bool:
        """Return whether the words come out, and in this order."""
        text = self.render(messages, capabilities=capabilities)
        places = [text.find(word) for word in words]
        return min(places) >= 0 and places == sorted(places)

    def _writes_calls_in(self, form: ToolCallFormat) -> bool:
        """Return whether the parser reads back the call that the template writes."""
        text = self._call_text()
        if form.channels:
            start = text.find(form.channels.start)
            text = text[start + len(form.channels.start) :] if start >= 0 else ""
        elif form.unannounced:
            opened = len(shared_start(text, self.render().partition("ProbeAsk")[2]))
            start = text.find("{") if form.template_mark in self.template.source else opened
            text = text[start:]
        elif form.opening in text:
            text = text[text.find(form.opening) :]
        else:
            text = ""
        parser = ReplyParser(form, {"lookup": _SCHEMA})
        parts = [event.part for event in parser.feed(text) if isinstance(event, PartEnd)]
        calls = [(part.name, object_or_none(part.arguments)) for part in parts if isinstance(part, ToolCall)]
        wanted: tuple[str, Json] = ("lookup", {"key": "ProbeCall"})
        return calls[:1] == [wanted]
