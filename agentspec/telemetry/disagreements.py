"""Keeps the latest drafts that the strong model disagreed with, beside what it did instead. This is users' content."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from agentspec.core.events import text_of
from agentspec.core.jsontext import Json
from agentspec.core.messages import ReplyPart, Text, ToolCall
from agentspec.state.shared import EVERYONE, SyncedStoreEntry
from agentspec.state.store import Store, StoreUnavailableError
from agentspec.telemetry.conventions import encodable

KEPT_DAYS = 7

_ENTRY = ("disagreements", "all")
_LONGEST_TEXT = 2000
_SWEEP_SECONDS = 3600


class DisagreementLog:
    def __init__(self, store: Store, policy: str, most: int) -> None:
        self._store = store
        self._record = SyncedStoreEntry(store, *_ENTRY)
        self._policy = policy
        self._most = most
        self._sweeper: asyncio.Task[None] | None = None

    @property
    def is_on(self) -> bool:
        return self._most > 0

    def start(self) -> None:
        """Begin to delete what has expired, whichever process kept it."""
        if self._sweeper is None:
            self._sweeper = asyncio.create_task(self._sweep())

    def add(self, request_id: str, draft: Sequence[ReplyPart], strong: Sequence[ReplyPart], caller: str = "") -> None:
        if not self.is_on:
            return
        added = {"at": time.time(), "id": request_id, "draft": _described(draft), "strong": _described(strong)}
        added["caller"] = caller

        def edit(by_policy: Json) -> None:
            by_policy[self._policy] = [*by_policy.get(self._policy, ()), added][-self._most :]

        self._record.edit(edit)

    async def aclose(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        if self.is_on:
            await self._record.aclose()

    async def _sweep(self) -> None:
        while True:
            with suppress(StoreUnavailableError):
                await read_disagreements(self._store)
            await asyncio.sleep(_SWEEP_SECONDS)


async def read_disagreements(store: Store, caller: str | None = None) -> list[Json]:
    """Return one caller's disagreements or else everyone's, the latest first.

    Expired ones are deleted here, since reading an entry renews it in the store.
    """
    (by_policy,) = await store.get(EVERYONE, _ENTRY[0], _ENTRY[1:])
    by_policy = by_policy or {}
    if any(_has_expired(one) for kept in by_policy.values() for one in kept):
        by_policy = await store.update(EVERYONE, *_ENTRY, _delete_expired)
    found = []
    for policy, kept in by_policy.items():
        for one in kept:
            owner = one.pop("caller", None)
            if caller is None or owner == caller:
                found.append({"policy": policy} | one)
    return sorted(found, key=lambda one: -one["at"])


def _delete_expired(by_policy: Json) -> None:
    for policy, kept in by_policy.items():
        by_policy[policy] = [one for one in kept if not _has_expired(one)]


def _has_expired(disagreement: Json) -> bool:
    return bool(time.time() - disagreement["at"] > KEPT_DAYS * 86_400)


def _described(parts: Sequence[ReplyPart]) -> str:
    """Write a reply's calls and then its text, without its reasoning."""
    lines = [f"{part.qualified_name}({part.arguments})" for part in parts if isinstance(part, ToolCall)]
    lines += [text_of(part) for part in parts if isinstance(part, Text)]
    text = "\n".join(lines)
    if len(text) > _LONGEST_TEXT:
        text = f"{text[:_LONGEST_TEXT]}… ({len(text) - _LONGEST_TEXT:,} more characters)"
    return encodable(text)
