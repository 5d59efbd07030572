"""While a model reasons, a fork of it is made to write its tool call at once. After SPORK.

The reply is the model's own, unchanged. A client that has asked for guesses gets the fork's calls beside it.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from agentspec.config import ForkSettings
from agentspec.core.backend import Backend, ReplyScore, count_tokens, embed, score
from agentspec.core.events import Event, Finish
from agentspec.core.messages import Message
from agentspec.core.request import EmbeddingRequest, Request
from agentspec.policies.draft import meaning_of
from agentspec.policies.drag import ProbeSlowdown
from agentspec.policies.payoff import Governor
from agentspec.policies.prober import Prober
from agentspec.state.shared import SharedRecord
from agentspec.state.store import Store
from agentspec.telemetry.ledger import PROBE, LedgerKey, SavingsLedger

_UNTIMED_TOOL_SECONDS = 1.0
"""Taken for a tool whose time is not known. Crediting all the reasoning that was left would hide many later losses."""


class Fork:
    def __init__(self, name: str, settings: ForkSettings, inner: Backend, store: Store, ledger: SavingsLedger) -> None:
        self._name = name
        self._settings = settings
        self._inner = inner
        self._ledger = ledger
        record = SharedRecord(store, "estimates", f"{name} fork {settings.model}")
        self._payoff = Governor(f"Forking in {name!r}", record, "seconds" if settings.governor else None)
        self._drag = ProbeSlowdown()

    async def stream(self, request: Request) -> AsyncGenerator[Event]:
        wanted = request.client_reads and request.tool_choice.mode == "auto" and request.output is None
        events = self._forked(request) if wanted and request.postscript is None else self._inner.stream(request)
        async with aclosing(events):
            async for event in events:
                yield event

    async def count_tokens(self, request: Request) -> int | None:
        return await count_tokens(self._inner, request)

    async def score(self, request: Request, reply: Message) -> ReplyScore | None:
        return await score(self._inner, request, reply)

    async def embed(self, request: EmbeddingRequest) -> bytes | None:
        return await embed(self._inner, replace(request, by_name=False))

    async def aclose(self) -> None:
        await self._payoff.aclose()
        await self._ledger.aclose()

    async def _forked(self, request: Request) -> AsyncGenerator[Event]:
        await self._payoff.refresh()
        request = replace(request, trunk=secrets.token_hex(8))
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        prober = Prober(self._settings, self._inner, request, self._payoff, self._drag, queue.put_nowait)

        async def pump() -> None:
            async with aclosing(self._inner.stream(request)) as events:
                async for event in events:
                    prober.see(event)
                    queue.put_nowait(event)

        pumping = asyncio.create_task(pump())
        pumping.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (event := await queue.get()) is not None:
                if isinstance(event, Finish):
                    self._enter(request, prober)
                yield event
            pumping.result()
        finally:
            pumping.cancel()
            prober.stop()
            await asyncio.gather(pumping, *prober.tasks, return_exceptions=True)
            for probe in prober.probes:
                probe.span.end(probe.ended, policy=self._name, outcome="cancelled")

    def _enter(self, request: Request, prober: Prober) -> None:
        """SPORK's break-even, with every term measured: the overlap that a hit bought, less what the probe cost."""
        made = [meaning_of(call) for call in prober.calls]
        for number, probe in enumerate(prober.probes, 1):
            named = any(call.name == probe.name for call in prober.calls)
            hit = probe.call is not None and meaning_of(probe.call) in made
            overlap = 0.0
            if hit and probe.call:
                tool_seconds = request.client_reads.get(probe.call.qualified_name)
                if tool_seconds is None:
                    tool_seconds = _UNTIMED_TOOL_SECONDS
                overlap = min(prober.last_event_at - probe.at, tool_seconds)
            self._payoff.note_turn(probe.kind, {"seconds": overlap - probe.delay})
            counts = {"turns": 1, "judged": int(probe.call is not None), "agreed": int(hit)}
            figures = {"named": int(probe.name is not None), "named_right": int(named), "delay": probe.delay}
            self._ledger.add(LedgerKey(self._name, "live", PROBE, str(number)), counts | figures | {"overlap": overlap})
            outcome = "hit" if hit else "missed" if probe.call else "withheld"
            # What it won is counted where the guess is used.
            probe.span.note(policy=self._name, mode="live", overlap_seconds=overlap, saved_seconds=-probe.delay)
            probe.span.end(probe.ended, outcome=outcome, tool=probe.name and probe.name[:64])
