"""Repairs call ids and the order of turns in a history.

Each fix depends only on what comes before it, so prefixes stay the same.
"""

import hashlib
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from agentspec.core.jsontext import dumps
from agentspec.core.messages import Message, Part, Text, ToolCall, ToolResult

_NO_RESULT = (Text("No result was returned."),)


def with_legal_ids(messages: Sequence[Message], pattern: str) -> Iterator[Message]:
    """Give every call a unique id that fits the pattern, and give its result the same id."""
    legal = re.compile(pattern)
    if _ids_are_legal(messages, legal):
        yield from messages
        return

    taken: set[str] = set()
    awaiting: dict[str, deque[str]] = {}
    repeats: dict[str, Iterator[int]] = {}
    this_turn: set[str] = set()

    def new_id(given: str) -> str:
        chosen = given
        while chosen in taken or not legal.fullmatch(chosen):
            digest = hashlib.sha256(dumps([given, next(repeats.setdefault(given, count()))])).hexdigest()
            chosen = f"call_{digest[:24]}"
            if not legal.fullmatch(chosen):
                chosen = digest[:9]
        taken.add(chosen)
        return chosen

    def fixed(part: Part) -> Part:
        if isinstance(part, ToolCall):
            if part.id not in this_turn:
                this_turn.add(part.id)
                awaiting[part.id] = deque()
            chosen = new_id(part.id)
            awaiting[part.id].append(chosen)
            return part if chosen == part.id else replace(part, id=chosen)
        if isinstance(part, ToolResult) and awaiting.get(part.call_id):
            chosen = awaiting[part.call_id].popleft()
            return part if chosen == part.call_id else replace(part, call_id=chosen)
        return part

    for message in messages:
        if message.role != "assistant":
            this_turn.clear()
        yield message.with_parts(tuple(map(fixed, message.parts)))


def _ids_are_legal(messages: Sequence[Message], legal: re.Pattern[str]) -> bool:
    ids = [part.id for message in messages for part in message.parts if type(part) is ToolCall]
    return len(set(ids)) == len(ids) and all(map(legal.fullmatch, ids))


def with_paired_results(messages: tuple[Message, ...]) -> Iterator[Message]:
    """Yield each assistant turn as one message, followed at once by one result for each of its calls.

    The ids must be unique already.
    """
    results: dict[str, ToolResult | None] = {}
    for message in messages:
        for part in message.parts:
            if type(part) is ToolCall:
                results[part.id] = None
            elif type(part) is ToolResult and results.get(part.call_id, part) is None:
                results[part.call_id] = part

    turn: list[Part] = []
    for message in messages:
        if message.role == "assistant":
            turn += message.parts
        elif message.parts:
            if turn:
                yield from _turn_with_results(turn, results)
                turn = []
            parts = _without_paired_results(message.parts, results)
            if parts:
                role = "user" if message.role == "tool" else message.role
                yield Message(role, parts)
    if turn:
        yield from _turn_with_results(turn, results)


def _turn_with_results(turn: list[Part], results: dict[str, ToolResult | None]) -> Iterator[Message]:
    yield Message("assistant", tuple(turn))
    for call in turn:
        if type(call) is ToolCall:
            yield Message("tool", (results[call.id] or ToolResult(call.id, _NO_RESULT, is_error=True),))


def _without_paired_results(parts: tuple[Part, ...], results: dict[str, ToolResult | None]) -> tuple[Part, ...]:
    rest: list[Part] = []
    for part in parts:
        if not isinstance(part, ToolResult):
            rest.append(part)
        elif results.get(part.call_id) is not part:
            # A client that trims its history may keep a result and lose its call.
            rest += (Text("The result of an earlier tool call:"), *part.content)
    return tuple(rest)
