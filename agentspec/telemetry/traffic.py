"""Counts each day's traffic: requests by path and latency, and calls by model and by pool member."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agentspec.core.spans import Span
from agentspec.state.store import Store
from agentspec.telemetry.conventions import encodable
from agentspec.telemetry.ledger import LedgerKey, SavingsLedger

TRAFFIC = "traffic"
REQUESTS = "requests"
MODELS = "models"
POOLS = "pools"
BUCKETS_PER_DOUBLING = 8

_BATCH_SECONDS = 1
_TOKENS = ("input_tokens", "cached_tokens", "output_tokens")
_PURPOSES = ("draft", "review", "answer", "probe", "refresh")


class PoolMember(NamedTuple):
    pool: str
    name: str
    roles: Mapping[str, str]
    """For each entry of the pool, whether it is a member or a fallback."""


class TrafficCounter:
    def __init__(self, store: Store) -> None:
        self._ledger = SavingsLedger(store, TRAFFIC, _BATCH_SECONDS)

    def record(self, spans: Sequence[Span]) -> None:
        for span in spans:
            if is_turn_or_failure(span):
                bucket = round(BUCKETS_PER_DOUBLING * math.log2(max(span.seconds, 1e-3)))
                self._ledger.add(LedgerKey(REQUESTS, "", path_of(span)), {str(bucket): 1})
            counts = _model_counts(span)
            if counts or span.paid:
                self._ledger.add(LedgerKey(MODELS, "", "", encodable(span.label)), counts | {"cost": span.paid})
            if span.details.get("pool_member"):
                self._count_pooled_call(span, span.details["pool_member"])

    async def aclose(self) -> None:
        await self._ledger.aclose()

    def _count_pooled_call(self, span: Span, member: PoolMember) -> None:
        counts = {name: float(span.facts.get(name, 0)) for name in _TOKENS}
        counts["calls"] = 1
        if "error" in span.facts:
            counts["failed"] = 1
        elif "finish" in span.facts:
            counts |= {"finished": 1, "seconds": span.seconds}
        # The others get a row too, so that an idle member is listed.
        for name, role in member.roles.items():
            self._ledger.add(LedgerKey(POOLS, member.pool, role, name), counts if name == member.name else {})


def is_turn_or_failure(span: Span) -> bool:
    """Return whether a span is a request that the dashboard counts. One that only counted tokens or embedded is not."""
    return span.kind == "request" and ("entry" in span.facts or span.facts.get("status", 200) != 200)


def path_of(request: Span) -> str:
    if request.facts["status"] == 200:
        return str(request.facts["path"])
    return "abandoned" if request.facts["status"] == 499 else "failed"


def is_direct_call(span: Span) -> bool:
    """Return whether a span is a call to a model that no span above it stands for, as a draft's or a review's does."""
    return span.kind == "chat" and span.parent is not None and span.parent.kind not in _PURPOSES


def _model_counts(span: Span) -> dict[str, float]:
    facts = span.facts
    counts: dict[str, float] = {}
    if span.kind == "chat" and ("finish" in facts or "input_tokens" in facts):
        counts = {name: float(facts.get(name, 0)) for name in _TOKENS}
        counts["calls"] = 1
        counts["unpriced"] = "cost" not in facts and ("input_tokens" in facts or is_direct_call(span))
    elif span.kind == "decode":
        counts = {"steps": float(facts["steps"]), "decoded": float(facts["output_tokens"])}
    if span.kind in ("prefill", "decode"):
        counts[f"{span.kind}_saved"] = float(facts.get("saved_seconds", 0))
    return counts
