"""Reasoning goes back to the model that wrote it, and to no other.

The store says who wrote each piece. For a client of another protocol, which cannot hold the upstream's
signed original, the store holds that too: under a seal of ours, and under the tool call that followed it,
for clients that send no reasoning back at all.
"""

import hashlib
import logging
import re
from collections import Counter
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from agentspec.adapters.fitting.destination import DestinationProfile
from agentspec.core.jsontext import Json, dumps, object_or_none
from agentspec.core.messages import Message, Part, Reasoning, ReplyPart, ToolCall, has_unique_id, joined_text
from agentspec.core.request import Request
from agentspec.core.wire import WireJson
from agentspec.state.store import Store, StoreUnavailableError

log = logging.getLogger(__name__)

_KIND = "reasoning"
_OUR_SEAL = "_agentspec"
_WORD = re.compile(r"(\w+)(?:\.0+\b)?")


class ReasoningTracker:
    """For one request and its reply."""

    def __init__(self, store: Store, request: Request, to: DestinationProfile) -> None:
        self._store = store
        self._caller = request.caller
        self._protocol = to.protocol
        self._issuer = to.issuer(request)
        self._translated = to.translates(request)
        # A local model's prompt must depend on the request alone.
        self._restores = self._translated and to.protocol != "local"
        self._messages = request.messages
        self._seals = request.raw("chat") is None
        self._records: dict[int, Json | None] = {}
        """By the id() of each part in the history."""
        self._repeats: Counter[str] = Counter()
        self._new_records: dict[str, Json] = {}
        self._before_call: list[Json] = []

    async def sorted_out(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        kinds = (Reasoning, ToolCall) if self._restores else (Reasoning,)
        parts = [part for message in messages for part in message.parts if type(part) in kinds]
        try:
            found = await self._store.get(self._caller, _KIND, list(map(self._key, parts)))
            self._records = dict(zip(map(id, parts), found, strict=True))
        except StoreUnavailableError as error:
            log.warning("Going on without stored reasoning. %s", error)
        if not any(self._records.values()) and Reasoning not in map(type, parts):
            return messages
        turns = groupby(messages, lambda message: message.role == "assistant")
        return tuple(one for by_assistant, turn in turns for one in (self._turn(list(turn)) if by_assistant else turn))

    def noted(self, part: ReplyPart) -> ReplyPart:
        """Takes each finished part of the reply, and gives it as the client should see it."""
        if isinstance(part, Reasoning):
            record: Json = {"issuer": self._issuer}
            if self._restores:
                original = {"text": part.text, "seal": part.seal, "raw": part.raw(self._protocol)}
                record["reasoning"] = [original]
                self._before_call.append(original)
            if self._translated:
                digest = hashlib.sha256(dumps([self._issuer, part.text, part.seal])).hexdigest()[:40]
                part = Reasoning(part.text, _OUR_SEAL + digest if self._seals else None)
            self._new_records[self._key(part)] = record
        elif isinstance(part, ToolCall) and self._restores:
            # Gemini signs its reasoning in a field of the call itself.
            key = self._key(part)
            extras = part.raw("chat")
            if self._before_call or extras:
                self._new_records[key] = {"issuer": self._issuer, "reasoning": self._before_call, "call": extras}
                self._before_call = []
        return part

    async def save(self) -> None:
        try:
            await self._store.put(self._caller, _KIND, self._new_records)
        except StoreUnavailableError as error:
            log.warning("This reply's reasoning was not stored. %s", error)

    def _turn(self, turn: list[Message]) -> list[Message]:
        before = [[self._own(part) if isinstance(part, Reasoning) else [part] for part in one.parts] for one in turn]
        has_reasoning = any(isinstance(part, Reasoning) for parts in before for own in parts for part in own)
        lost_some = any(not own for parts in before for own in parts)
        fixed = []
        for message, parts in zip(turn, before, strict=True):
            kept = [part for own in parts for part in own]
            if self._restores:
                kept = self._with_what_calls_imply(kept, with_reasoning=not has_reasoning)
            if kept or not message.parts:
                # The rest of a turn must not refer to reasoning that is gone.
                fixed.append(
                    replace(message, parts=tuple(kept), edited=True) if lost_some else message.with_parts(tuple(kept))
                )
        return fixed

    def _own(self, part: Reasoning) -> list[Part]:
        record = self._records.get(id(part))
        if record is None:
            # From before the proxy, or forgotten. If it has this upstream's form, the upstream can judge it.
            spoken = "chat" if self._protocol == "local" else self._protocol
            sealed_by_us = _OUR_SEAL in (part.seal or "")[:20]
            return [part] if (part.native is None or part.raw(spoken) is not None) and not sealed_by_us else []
        if record["issuer"] != self._issuer:
            return []
        return self._originals(record) if "reasoning" in record else [part]

    def _with_what_calls_imply(self, parts: list[Part], with_reasoning: bool) -> list[Part]:
        restored: list[Part] = []
        after_last_call = 0
        for part in parts:
            record = self._records.get(id(part)) if isinstance(part, ToolCall) else None
            if record and record["issuer"] == self._issuer:
                if with_reasoning:
                    restored[after_last_call:after_last_call] = self._originals(record)
                if record["call"]:
                    part = replace(part, native=WireJson(self._protocol, record["call"]))
            restored.append(part)
            if isinstance(part, ToolCall):
                after_last_call = len(restored)
        return restored

    def _originals(self, record: Json) -> list[Part]:
        return [
            Reasoning(one["text"], one["seal"], native=WireJson(self._protocol, one["raw"]) if one["raw"] else None)
            for one in record["reasoning"]
        ]

    @cached_property
    def _conversation(self) -> str:
        task = next((message.parts for message in self._messages if message.role == "user"), ())
        return hashlib.sha256(dumps(joined_text(task))).hexdigest()[:16]

    def _key(self, part: Part) -> str:
        """Call this once for each part, in the conversation's order."""
        if isinstance(part, Reasoning):
            return f"seal {part.seal}" if part.seal else f"text {part.text}"
        assert isinstance(part, ToolCall)
        if has_unique_id(part):
            return f"call {part.id}"
        # Clients re-encode arguments, so only words count.
        text = dumps(object_or_none(part.arguments)).decode() if "\\" in part.arguments else part.arguments
        key = f"call {self._conversation} {part.id} {part.name} {sorted(_WORD.findall(text))}"
        self._repeats[key] += 1
        return f"{key} {self._repeats[key]}"
