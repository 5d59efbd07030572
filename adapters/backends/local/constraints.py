"""Compiles the grammar that a request's tools and `response_format` impose, and the text that they fix."""

import json
import logging
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from agentspec.adapters.backends.local.budget import ThinkingBudgetGrammar
from agentspec.adapters.backends.local.formats import ToolCallFormat
from agentspec.adapters.backends.local.notations import JsonArgumentSyntax, to_json
from agentspec.adapters.backends.local.prompt import PromptBuilder, TokenizedPrompt
from agentspec.adapters.backends.local.reply_grammar import ReplyConstraints, reply_grammar, reply_ways
from agentspec.adapters.backends.local.schemas import GrammarBuilder
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.core.errors import InvalidRequestError
from agentspec.core.request import Request, Tool
from agentspec.core.schemas import excess_in
from agentspec.engine.arrays import Ints
from agentspec.engine.drafting.lookup import GAP
from agentspec.engine.grammar import GrammarMatcher

log = logging.getLogger(__name__)

_GRAMMARS_KEPT = 32
_VALUE = "\ufdd1"
"""A noncharacter, which stands for what the model chooses."""


class GrammarCompiler:
    def __init__(self, prompt_builder: PromptBuilder, vocabulary_size: int) -> None:
        self._prompt_builder = prompt_builder
        end_tokens = prompt_builder.end_tokens
        spellings = _GrammarVocabulary(prompt_builder.vocabulary, vocabulary_size, end_tokens)
        self._tokenizer = LLTokenizer(TokenizerWrapper(spellings), eos_token=sorted(end_tokens))
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)

    def of(self, request: Request, prompt: TokenizedPrompt) -> tuple[GrammarMatcher, Ints] | None:
        """Return the request's grammar and its fixed text, or None if the reply is unconstrained."""
        choice = request.tool_choice
        output = request.output
        tools = {
            tool.name: tool.parameters
            for tool in request.tools
            if isinstance(tool, Tool) and choice.mode != "none" and choice.name in (None, tool.name)
        }
        prompt_builder = self._prompt_builder
        # With channels even a free reply has headers, which could address a tool that it was not given.
        if not tools and output is None and prompt.budget is None and not prompt_builder.form.channels:
            return None
        if output is None:
            answer = None
        elif output.schema is None:
            answer = {"type": "object"}
        else:
            answer = output.schema
        constraints = [tools, answer, prompt.must_call, prompt_builder.can_think, prompt.thinking]
        ways, fixed_text = self._compiled(request.caller, json.dumps(constraints), bool(output and output.strict))
        grammar = GrammarMatcher(*([matcher.deep_copy() for matcher in way] for way in ways))
        for token in self._tokenizer.greedy_tokenize(prompt.begun):
            if not grammar.allows([token]):
                raise InvalidRequestError("The last assistant message does not fit the request's schemas.", "messages")
            grammar.advance(token)
        if prompt.budget is not None:
            grammar = ThinkingBudgetGrammar(grammar, prompt, prompt_builder.form.thought, prompt_builder.vocabulary)
        return grammar, fixed_text

    def _compile(self, caller: str, constraints_json: str, strict: bool) -> tuple[list[list[LLMatcher]], Ints]:
        """Compile the matchers and the fixed text. `caller` only keeps callers apart in the cache."""
        constraints = ReplyConstraints(*json.loads(constraints_json))
        _check_limits(constraints)
        if strict and constraints.answer is not None:
            builder = GrammarBuilder()
            builder.in_order(constraints.answer)
            problem = "; ".join(builder.unenforced)
            if problem:
                raise InvalidRequestError(f"A local model cannot be held to this schema: {problem}", "response_format")
        ways = [list(map(self._matcher, way)) for way in reply_ways(constraints, self._prompt_builder.form)]
        pieces = _VALUE.join(_fixed_text(constraints, self._prompt_builder.form)).split(_VALUE)
        encode = self._prompt_builder.vocabulary.encode_within
        return ways, np.array([token for piece in pieces for token in (*encode(piece), GAP)], np.int32)

    def _matcher(self, constraints: ReplyConstraints) -> LLMatcher:
        builder = GrammarBuilder()
        matcher = LLMatcher(
            self._tokenizer, reply_grammar(constraints, self._prompt_builder.form, builder), log_level=0
        )
        if matcher.is_error():
            problem = matcher.get_error().splitlines()[0]
            raise InvalidRequestError(f"A local model cannot be held to these schemas: {problem}", "tools")
        if builder.unenforced:
            log.warning("Part of a schema is not enforced: %s", "; ".join(dict.fromkeys(builder.unenforced)))
        return matcher


class _GrammarVocabulary:
    """A vocabulary as llguidance takes it. Markers such as <tool_call> are plain bytes, as they are to the parser."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int]) -> None:
        self._vocabulary = vocabulary
        shown = [b"" if token in end_tokens else vocabulary.visible_spelling(token) for token in range(size)]
        self.tokens = [spelling or b"<|%d|>" % token for token, spelling in enumerate(shown)]
        self.special_token_ids = [token for token, spelling in enumerate(shown) if not spelling]
        self.eos_token_id = min(end_tokens)

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.encode_within(text)


def _check_limits(constraints: ReplyConstraints) -> None:
    for name, parameters in constraints.tools.items():
        excess = excess_in(parameters or {})
        if excess:
            raise InvalidRequestError(f"The schema of tool {name[:64]!r} {excess}.", "tools")
    excess = excess_in(constraints.answer or {})
    if excess:
        raise InvalidRequestError(f"The schema of the output {excess}.", "response_format")


def _fixed_text(constraints: ReplyConstraints, form: ToolCallFormat) -> Iterator[str]:
    for name, parameters in constraints.tools.items():
        arguments = _outline(parameters, 4)
        if not isinstance(form.notation, JsonArgumentSyntax):
            properties = (parameters or {}).get("properties")
            keys = properties if isinstance(properties, dict) else ()
            arguments = form.notation.write(dict.fromkeys(keys, _VALUE))
        yield form.lead_in + form.head(name) + arguments + form.tail + form.lead_out
    if constraints.answer is not None:
        yield _outline(constraints.answer, 4)


def _outline(schema: Any, depth: int) -> str:
    """Return the text of a value, with its keys in the schema's order and a gap for each choice."""
    if not (depth and isinstance(schema, dict)):
        return _VALUE
    properties = schema.get("properties")
    if isinstance(properties, dict):
        members = ", ".join(
            f"{to_json(key)}: {_outline(value_schema, depth - 1)}" for key, value_schema in properties.items()
        )
        return f"{{{members}}}"
    choices = schema.get("enum")
    if isinstance(choices, list):
        return f"{_VALUE} ".join(map(to_json, choices[:20]))
    if schema.get("type") == "array":
        return f"[{_outline(schema.get('items'), depth - 1)}]"
    return f'"{_VALUE}"' if schema.get("type") == "string" else _VALUE
