"""Renders a request with a chat template, so that nothing is left out."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from agentspec.adapters.backends.local.formats import ToolCallFormat
from agentspec.adapters.backends.local.notations import to_json
from agentspec.adapters.backends.local.probing import TemplateInspector
from agentspec.adapters.backends.local.template import RESERVED, TemplateRenderError
from agentspec.adapters.backends.local.thinking import TemplateThinkingOptions
from agentspec.adapters.backends.local.turns import (
    TemplateCapabilities,
    fitted_turns,
    plain_turns,
    template_tools,
    with_simple_types,
    without_reasoning,
)
from agentspec.adapters.backends.local.vocabulary import Vocabulary, as_text
from agentspec.adapters.wire.thinking import wants_thinking
from agentspec.core.errors import InvalidRequestError
from agentspec.core.jsontext import Json
from agentspec.core.messages import Message, Text
from agentspec.core.request import Request

_SEAM = "\ufdd1"
"""A noncharacter, which marks a place in the template's text."""


class TemplateRenderer:
    def __init__(self, inspector: TemplateInspector, form: ToolCallFormat, vocabulary: Vocabulary) -> None:
        self._template = inspector.template
        self._form = form
        self._vocabulary = vocabulary
        self._thinking = TemplateThinkingOptions(inspector)
        self._defaults = inspector.keeping_reasoning()
        self.capabilities = inspector.capabilities(form, self._thinking.options(True))

    def render(self, request: Request, day: datetime, reply: Message | None = None) -> str:
        """Return the prompt for the request's reply, or the text up to the end of a `reply` that is given."""
        options = self._options(request)
        # Also under tool_choice "none": the prefix stays cached, and the sampler keeps calls out.
        tools = self._vocabulary.as_plain_text(template_tools(request.tools), keep_markup=True)
        history = self._turns(request, request.messages)
        # Last, so that a change of format leaves the conversation cached.
        notes = [Message("user", (Text(note),)) for note in (request.postscript, _format_note(request)) if note]
        ending = self._turns(request, (*notes, *filter(None, [reply])))

        def text_of(turns: list[Json]) -> str:
            return self._text(turns, tools, options, day, for_reply=reply is None)

        if not (notes and any("reasoning_content" in turn for turn in history) and history[-1]["role"] == "tool"):
            return text_of(history + ending)
        # Many templates take earlier reasoning out when a user speaks again. A note of ours must not cost that cache.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"].replace(_SEAM, "") + _SEAM}]
        before = text_of(marked).split(_SEAM)
        after = text_of(marked + ending).split(_SEAM)
        if len(before) == len(after) == 2:
            return before[0] + after[1]
        return text_of(history + ending)

    def _options(self, request: Request) -> dict[str, Any]:
        reserved = sorted(RESERVED & request.template_options.keys())
        if reserved:
            problem = f"chat_template_kwargs cannot set {reserved[0]}, which the server gives the template."
            raise InvalidRequestError(problem, "chat_template_kwargs")
        thinking = self._thinking.options(wants_thinking(request), request.reasoning_effort)
        return self._defaults | thinking | dict(self._vocabulary.as_plain_text(dict(request.template_options)))

    def _turns(self, request: Request, messages: tuple[Message, ...]) -> list[Json]:
        turns = plain_turns(messages)
        if not self.capabilities.reasoning and wants_thinking(request) is False:
            turns = [without_reasoning(turn) for turn in turns]
        thought = self._form.thought
        for turn in turns:
            if turn["role"] != "assistant":
                continue
            # Templates take all that comes before the last of these markers for old reasoning, and drop it.
            answer = turn["content"]
            if answer.lstrip().startswith(thought.opening):
                answer = answer.partition(thought.closing)[2]
            reasoning = turn["content"].removesuffix(answer)
            turn["content"] = reasoning + answer.replace(thought.closing, as_text(thought.closing))
        # A system message may show how to write a call, and the model's own turns must keep the tokens that it wrote.
        return [self._vocabulary.as_plain_text(turn, turn["role"] in ("system", "assistant")) for turn in turns]

    def _text(self, turns: list[Json], tools: list[Json], options: Json, day: datetime, for_reply: bool) -> str:
        refusals = []
        for capabilities, described in self._attempts(tools):
            fitted = fitted_turns(turns, tools, capabilities, self._form)
            shown = described if capabilities.tools else None
            try:
                text = self._template.render(fitted, shown, options, for_reply=for_reply, day=day)
            except TemplateRenderError as error:
                refusals.append(str(error))
                continue
            if not shown or _shows_tools(text, shown):
                return text
            refusals.append("it leaves the tools out")
        raise InvalidRequestError(f"The model's chat template refuses these messages: {refusals[0]}", "messages")

    def _attempts(self, tools: list[Json]) -> Iterator[tuple[TemplateCapabilities, list[Json]]]:
        """Yield ways to put a request to the template, from the most faithful to the plainest."""
        strict = replace(self.capabilities, strict=True)
        yield self.capabilities, tools
        yield strict, tools
        if tools and self.capabilities.tools:
            yield self.capabilities, with_simple_types(tools)
            yield strict, with_simple_types(tools)
            yield replace(strict, tools=False), tools
        yield replace(strict, tools=False, calls=False, results=False, late_system=False), tools


def _shows_tools(text: str, tools: list[Json]) -> bool:
    """Return whether the tools appear in the text.

    SmolLM3's template drops them if the system message has /system_override.
    """
    function = tools[0]["function"]
    return all(word in text for word in re.findall("[A-Za-z]+", f"{function['name']} {function['description']}")[:20])


def _format_note(request: Request) -> str | None:
    """Return a note that tells the model the output format, if there is one.

    A model that is held to a schema without seeing it has to guess what the keys are for.
    """
    if request.output is None or request.tool_choice.mode == "required":
        return None
    lead = "When you give your answer, write it" if request.tools else "Write your answer"
    if request.output.schema is None:
        return f"{lead} as a JSON object."
    return f"{lead} as JSON that fits this schema:\n{to_json(request.output.schema)}"
