"""Sends reasoning back to the model that wrote it, and to no other.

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

from agentspec.adapters.fitting.destination import UpstreamModelProfile
from agentspec.core.jsontext import Json, dumps, object_or_none
from agentspec.core.messages import Message, Part, Reasoning, ReplyPart, ToolCall, has_unique_id, joined_text
from agentspec.core.request import Request
from agentspec.core.wire import OriginalJson
from agentspec.state.store import Store, StoreUnavailableError

log = logging.getLogger(__name__)

_KIND = "reasoning"
_OUR_SEAL = "_agentspec"
_WORD = re.compile(r"(\w+)(?:\.0+\b)?")


class ReasoningOriginTracker:
    """Filters the reasoning in one request's history, and records who wrote the reasoning in its reply."""

    def __init__(self, store: Store, request: Request, destination: UpstreamModelProfile) -> None:
        self._store = store
        self._caller = request.caller
        self._protocol = destination.protocol
        self._issuer = destination.issuer(request)
        self._translated = destination.translates(request)
        # A local model's prompt must depend on the request alone.
        self._restores = self._translated and destination.protocol != "local"
        self._messages = request.messages
        self._adds_seals = request.raw("chat") is None
        self._records: dict[int, Json | None] = {}
        """The stored record of each part in the history, by the part's id()."""
        self._repeats: Counter[str] = Counter()
        self._new_records: dict[str, Json] = {}
        self._before_call: list[Json] = []

    async def filter_history(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Return the history without other models' reasoning, and with this model's originals restored."""
        kinds = (Reasoning, ToolCall) if self._restores else (Reasoning,)
        parts = [part for message in messages for part in message.parts if type(part) in kinds]
        try:
            found = await self._store.get(self._caller, _KIND, list(map(self._key, parts)))
            self._records = dict(zip(map(id, parts), found, strict=True))
        except StoreUnavailableError as error:
            log.warning("Going on without stored reasoning. %s", error)
        if not any(self._records.values()) and Reasoning not in map(type, parts):
            return messages
        filtered: list[Message] = []
        for by_assistant, turn in groupby(messages, lambda message: message.role == "assistant"):
            if by_assistant:
                filtered += self._filter_turn(list(turn))
            else:
                filtered += turn
        return tuple(filtered)

    def record_part(self, part: ReplyPart) -> ReplyPart:
        """Record a finished part of the reply, and return it as the client should see it."""
        if isinstance(part, Reasoning):
            record: Json = {"issuer": self._issuer}
            if self._restores:
                original = {"text": part.text, "seal": part.seal, "raw": part.raw(self._protocol)}
                record["reasoning"] = [original]
                self._before_call.append(original)
            if self._translated:
                digest = hashlib.sha256(dumps([self._issuer, part.text, part.seal])).hexdigest()[:40]
                seal = _OUR_SEAL + digest if self._adds_seals else None
                part = Reasoning(part.text, seal)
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

    def _filter_turn(self, turn: list[Message]) -> list[Message]:
        # For each message, and each of its parts, the parts that take its place.
        replacements = [
            [self._parts_to_send(part) if isinstance(part, Reasoning) else [part] for part in message.parts]
            for message in turn
        ]
        has_reasoning = any(
            isinstance(part, Reasoning) for groups in replacements for group in groups for part in group
        )
        lost_some = any(not group for groups in replacements for group in groups)
        fixed = []
        for message, groups in zip(turn, replacements, strict=True):
            kept = [part for group in groups for part in group]
            if self._restores:
                kept = self._restore_from_calls(kept, with_reasoning=not has_reasoning)
            if message.parts and not kept:
                continue
            if lost_some:
                # The rest of a turn must not refer to reasoning that is gone.
                fixed.append(replace(message, parts=tuple(kept), edited=True))
            else:
                fixed.append(message.with_parts(tuple(kept)))
        return fixed

    def _parts_to_send(self, part: Reasoning) -> list[Part]:
        """Return what the destination gets in place of this reasoning: the part itself, its originals, or nothing."""
        record = self._records.get(id(part))
        if record is None:
            # From before the proxy, or forgotten. If it has this upstream's form, the upstream can judge it.
            protocol = "chat" if self._protocol == "local" else self._protocol
            sealed_by_us = _OUR_SEAL in (part.seal or "")[:20]
            has_upstream_form = part.native is None or part.raw(protocol) is not None
            if has_upstream_form and not sealed_by_us:
                return [part]
            return []
        if record["issuer"] != self._issuer:
            return []
        if "reasoning" in record:
            return self._originals(record)
        return [part]

    def _restore_from_calls(self, parts: list[Part], with_reasoning: bool) -> list[Part]:
        """Put back the reasoning and the extra fields that were stored under each tool call."""
        restored: list[Part] = []
        after_last_call = 0
        for part in parts:
            record = self._records.get(id(part)) if isinstance(part, ToolCall) else None
            if record and record["issuer"] == self._issuer:
                if with_reasoning:
                    restored[after_last_call:after_last_call] = self._originals(record)
                if record["call"]:
                    part = replace(part, native=OriginalJson(self._protocol, record["call"]))
            restored.append(part)
            if isinstance(part, ToolCall):
                after_last_call = len(restored)
        return restored

    def _originals(self, record: Json) -> list[Part]:
        originals: list[Part] = []
        for stored in record["reasoning"]:
            native = OriginalJson(self._protocol, stored["raw"]) if stored["raw"] else None
            originals.append(Reasoning(stored["text"], stored["seal"], native=native))
        return originals

    @cached_property
    def _conversation(self) -> str:
        task = next((message.parts for message in self._messages if message.role == "user"), ())
        return hashlib.sha256(dumps(joined_text(task))).hexdigest()[:16]

    def _key(self, part: Part) -> str:
        """Return a part's key in the store. Call this once for each part, in the conversation's order."""
        if isinstance(part, Reasoning):
            return f"seal {part.seal}" if part.seal else f"text {part.text}"
        assert isinstance(part, ToolCall)
        if has_unique_id(part):
            return f"call {part.id}"
        # Clients re-encode arguments, so only words count.
        text = part.arguments
        if "\\" in text:
            text = dumps(object_or_none(text)).decode()
        key = f"call {self._conversation} {part.id} {part.name} {sorted(_WORD.findall(text))}"
        self._repeats[key] += 1
        return f"{key} {self._repeats[key]}"
