"""Keeps each caller's latest replies in the store, for the drafter to look things up in."""

import asyncio
import base64
from collections import OrderedDict

import numpy as np

from agentspec.core.jsontext import Json
from agentspec.engine.arrays import Ints, no_ints
from agentspec.engine.drafting.lookup import GAP
from agentspec.engine.sequence import Sequence
from agentspec.state.shared import SyncedStoreEntry
from agentspec.state.store import Store

KEPT_TOKENS = 32_768
_LONGEST_REPLY = 2048
_LEAD_IN = 4
"""Tokens of the prompt that are kept too, so that a reply's first tokens can be guessed."""
_CALLERS_IN_MEMORY = 64


class DraftingReplyCache:
    def __init__(self, store: Store, vocabulary_digest: str, vocabulary_size: int) -> None:
        self._store = store
        self._key = vocabulary_digest
        self._size = vocabulary_size
        self._records: OrderedDict[str, SyncedStoreEntry] = OrderedDict()

    async def of(self, caller: str) -> Ints:
        """Return the tokens of a caller's latest replies, with a gap after each."""
        record = self._record(caller)
        await record.refresh()
        return self._tokens(record.value)

    def add(self, sequence: Sequence, written: int) -> None:
        start = sequence.prompt_length
        reply = sequence.tokens[max(0, start - _LEAD_IN) : start + min(written, _LONGEST_REPLY)].copy()

        def append(value: Json) -> None:
            tokens = np.concatenate([self._tokens(value), reply, [GAP]])[-KEPT_TOKENS:]
            value["tokens"] = base64.b64encode(tokens.astype("<i4").tobytes()).decode()

        self._record(sequence.scope).edit(append)

    async def aclose(self) -> None:
        await asyncio.gather(*(record.aclose() for record in self._records.values()))

    def _record(self, caller: str) -> SyncedStoreEntry:
        if caller not in self._records:
            self._records[caller] = SyncedStoreEntry(self._store, "drafts", self._key, caller)
        self._records.move_to_end(caller)
        if len(self._records) > _CALLERS_IN_MEMORY:
            self._records.popitem(last=False)
        return self._records[caller]

    def _tokens(self, value: Json) -> Ints:
        """Decode the tokens of a stored entry. A damaged entry counts as empty."""
        try:
            tokens = np.frombuffer(base64.b64decode(value["tokens"]), "<i4")
            if tokens.min() >= GAP and tokens.max() < self._size:
                return tokens
            return no_ints()
        except (KeyError, TypeError, ValueError):
            return no_ints()
