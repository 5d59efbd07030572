"""Finds the values in a conversation that could be a tool's arguments, and groups them by source.

A source names a place, such as a field of some tool's results, and never holds what was said there.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from agentspec.core.jsontext import loads, object_or_none
from agentspec.core.messages import Message, ToolCall, ToolResult, joined_text
from agentspec.policies.user_prompt import UserPromptReader

_LOOK_BACK = 16
"""How many of the latest results, calls and user prompts are searched, each counted apart."""
_LONGEST_TEXT = 50_000
_LONGEST_VALUE = 500
_MAX_VALUES = 64

_TOKEN = re.compile(r"[\w#/~.][\w@./:+#~%?=&-]*", re.ASCII)
_NOT_AT_A_TOKENS_END = "@.:+#~%?=&-"
_QUOTED = re.compile(r'"([^"\n]+)"|`([^`\n]+)`|“([^“”\n]+)”|(?<!\w)\'([^\'\n]+)\'(?!\w)')
_NAME = re.compile(r"(?<=[\w,] )[A-ZÀ-Þ][a-zß-ÿ]+(?: [A-ZÀ-Þ][a-zß-ÿ]+)*\b")
_PLAIN_KEY = re.compile(r"[^\W\d]{1,40}\d?")
_prompt_reader = UserPromptReader()

Sighting = tuple[str, Any]  # where in a text a value was found, and the value


class CandidateArgumentValue(NamedTuple):
    value: Any
    is_new: bool
    """Whether it has arrived since the model last spoke."""


class ArgumentCandidates:
    """The candidate values in a conversation's recent results, calls and prompts."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.by_source: dict[str, list[CandidateArgumentValue]] = defaultdict(list)
        """Each source's values, from the latest message first, and within a message in its own order."""
        parts = [(index, part) for index, message in enumerate(messages) for part in message.parts]
        self.calls = [part for _, part in parts if isinstance(part, ToolCall)]
        names = {call.id: call.name for call in self.calls}
        last_reply = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=-1)

        results = [(index, part) for index, part in parts if isinstance(part, ToolResult)]
        for index, result in reversed(results[-_LOOK_BACK:]):
            sightings = _in_result(joined_text(result.content)[:_LONGEST_TEXT])
            self._add(f"result of {names.get(result.call_id)}", sightings, is_new=index > last_reply)
        answered = {result.call_id for index, result in results if index > last_reply}
        for call in reversed(self.calls[-_LOOK_BACK:]):
            arguments = object_or_none(call.arguments) or {}
            self._add(f"call of {call.name}", arguments.items(), is_new=call.id in answered)
        prompts = (numbered for numbered in enumerate(_prompt_reader.latest_first(messages)) if numbered[1].text)
        for age, prompt in islice(prompts, _LOOK_BACK):
            self._add("user", _in_prompt(prompt.text[:_LONGEST_TEXT]), is_new=age == 0)
        for message in messages:
            if message.role == "system":
                self._add("system", _in_text(joined_text(message.parts)[:_LONGEST_TEXT]), is_new=False)

    def _add(self, origin: str, sightings: Iterable[Sighting], *, is_new: bool) -> None:
        for where, value in sightings:
            found = self.by_source[f"{origin}: {where}"]
            if len(found) < _MAX_VALUES:
                found.append(CandidateArgumentValue(value, is_new))


@lru_cache(maxsize=256)
def _in_result(text: str) -> tuple[Sighting, ...]:
    if text.lstrip().startswith(("{", "[")):
        for parse in (loads, ast.literal_eval):  # many loops send str(result)
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return tuple(_in_data(parse(text), "items"))
    return (*_whole_text(text), *_in_text(text))


def _in_data(data: Any, key: str) -> Iterator[Sighting]:
    if isinstance(data, dict):
        for name, value in data.items():
            if isinstance(name, str) and _PLAIN_KEY.fullmatch(name):
                yield from _in_data(value, name)
            else:
                # A key that is not a plain word is itself data, such as an id.
                yield from _in_data(name, f"keys of {key}")
                yield from _in_data(value, key)
    elif isinstance(data, list | tuple):
        for value in data:
            yield from _in_data(value, key)
    elif isinstance(data, str) and " " in data:
        if len(data) <= _LONGEST_VALUE:
            yield f"field {key}", data
        yield from ((f"{where} in field {key}", value) for where, value in _in_text.__wrapped__(data))
    elif isinstance(data, str | int | float):
        yield f"field {key}", data


def _in_prompt(text: str) -> Iterator[Sighting]:
    yield from _whole_text(text)
    yield from _in_text(text)
    words = re.findall(r"\w+", text[-_LONGEST_VALUE:])
    if words:
        yield "last word", words[-1]


def _whole_text(text: str) -> list[Sighting]:
    return [("all of it", text)] if len(text) <= _LONGEST_VALUE else []


@lru_cache(maxsize=256)
def _in_text(text: str) -> tuple[Sighting, ...]:
    sightings: list[Sighting] = [("quoted", "".join(groups)) for groups in _QUOTED.findall(text)]
    sightings += [("name", name) for name in _NAME.findall(text)]
    for raw_token in _TOKEN.findall(text):
        token = raw_token.rstrip(_NOT_AT_A_TOKENS_END)
        long_enough = len(token) > 1 or token.isdecimal()
        if not long_enough or len(token) > _LONGEST_VALUE:
            continue
        shape = _shape(token)
        if shape in ("a", "Aa"):  # an ordinary word
            continue
        sightings.append((shape, token))
        if shape == "path" and ":" in token:  # as in the output of grep or a compiler
            sightings.append(("path before a colon", token.partition(":")[0]))
        if shape in ("9", "#9"):
            sightings.append(("number", int(token.lstrip("#"))))
    return tuple(dict.fromkeys(sightings))


def _shape(token: str) -> str:
    """Return the token's shape: `mia_li_3668` is a_a_9, and `ZFA04Y` is X6."""
    if "://" in token:
        return "url"
    if "@" in token:
        return "address"
    if "/" in token or re.search(r"\w\.[a-z]\w{0,4}($|:)", token):
        return "path"
    return re.sub(r"[A-Za-z\d]+", lambda piece: _piece_shape(piece[0]), token)[:24]


def _piece_shape(piece: str) -> str:
    if piece.isdecimal():
        return "9"
    if piece.isupper():
        return f"X{len(piece)}"
    if not piece.isalpha():
        return "x"
    if piece.islower():
        return "a"
    return "Aa" if piece.istitle() else "x"
