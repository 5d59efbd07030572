"""The fork policy. The reply is the model's own, and a client that asked for guesses gets the probes' calls too."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from agentspec.config import ForkSettings
from agentspec.core.backend import Backend, ReplyScore, score
from agentspec.core.events import Event, Finish
from agentspec.core.messages import Message
from agentspec.core.outcomes import ProbeOutcome
from agentspec.core.request import Request
from agentspec.policies import accounting
from agentspec.policies.base import Policy
from agentspec.policies.call import ModelCalls
from agentspec.policies.fork.prober import ForkProber
from agentspec.policies.fork.slowdown import ProbeSlowdownEstimator
from agentspec.policies.governor import Governor
from agentspec.state.shared import SyncedStoreEntry
from agentspec.state.store import Store
from agentspec.telemetry.ledger import PROBE, LedgerKey, SavingsLedger


class ForkPolicy(Policy):
    def __init__(self, name: str, settings: ForkSettings, model: Backend, store: Store, ledger: SavingsLedger) -> None:
        super().__init__(model)
        self._name = name
        self._settings = settings
        self._model = model
        self._ledger = ledger
        estimates = SyncedStoreEntry(store, "estimates", f"{name} fork {settings.model}")
        self._governor = Governor(f"Forking in {name!r}", estimates, "seconds" if settings.governor else None)
        self._slowdown = ProbeSlowdownEstimator()

    def stream(self, request: Request) -> AsyncGenerator[Event]:
        if _has_use_for_guesses(request):
            return self._forked(request)
        return self._model.stream(request)

    async def score(self, request: Request, reply: Message) -> ReplyScore | None:
        return await score(self._model, request, reply)

    async def aclose(self) -> None:
        await self._governor.aclose()
        await self._ledger.aclose()

    async def _forked(self, request: Request) -> AsyncGenerator[Event]:
        await self._governor.refresh()
        request = replace(request, fork_id=secrets.token_hex(8))
        # The reply and its probes' guesses meet in this queue. None marks the end of the reply.
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        calls = ModelCalls(request.span)
        prober = ForkProber(
            self._settings, self._model, request, calls, self._governor, self._slowdown, queue.put_nowait
        )

        async def read_reply() -> None:
            async with aclosing(self._model.stream(request)) as events:
                async for event in events:
                    prober.see(event)
                    queue.put_nowait(event)

        try:
            async with calls:
                reading = calls.in_background(read_reply())
                reading.add_done_callback(lambda _: queue.put_nowait(None))
                while (event := await queue.get()) is not None:
                    if isinstance(event, Finish):
                        self._account_for(prober)
                    yield event
                reading.result()
        finally:
            for probe in prober.probes:
                probe.span.end(probe.ended, policy=self._name, outcome=ProbeOutcome.CANCELLED)

    def _account_for(self, prober: ForkProber) -> None:
        for number, probe in enumerate(prober.probes, 1):
            record = prober.record_of(probe)
            overlap = accounting.probe_overlap(record)
            self._governor.observe(probe.kind, {"seconds": accounting.probe_worth(record)})
            counts = {
                "turns": 1,
                "judged": int(record.outcome != ProbeOutcome.WITHHELD),
                "agreed": int(record.outcome == ProbeOutcome.HIT),
                "named": int(probe.name is not None),
                "named_right": int(any(call.name == probe.name for call in prober.real_calls)),
                "delay": record.delay,
                "overlap": overlap,
            }
            self._ledger.add(LedgerKey(self._name, "live", PROBE, str(number)), counts)
            # Only the delay counts as this span's saving. What a hit won is counted where the guess is used.
            probe.span.note(policy=self._name, mode="live", overlap_seconds=overlap, saved_seconds=-record.delay)
            probe.span.end(probe.ended, outcome=record.outcome, tool=probe.name and probe.name[:64])


def _has_use_for_guesses(request: Request) -> bool:
    may_choose_a_call = request.tool_choice.mode == "auto" and request.output is None
    return bool(request.client_reads) and may_choose_a_call and request.postscript is None
