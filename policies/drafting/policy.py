"""The policy behind both step review and the cascade. `stream` shows a whole turn: decide, run, record."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from agentspec.config import DraftingSettings
from agentspec.core.events import Event
from agentspec.core.outcomes import CallOutcome, ReplyPath, StepKind
from agentspec.core.request import Request
from agentspec.policies.base import Policy
from agentspec.policies.caching.lifetime import cache_lifetime
from agentspec.policies.call import BackendWithPrice, ModelCalls
from agentspec.policies.drafting.accounts import TurnSavingsRecorder
from agentspec.policies.drafting.auditor import DraftAuditor
from agentspec.policies.drafting.drafter import Drafter
from agentspec.policies.drafting.governor import TurnDraftingGovernor
from agentspec.policies.drafting.history import measure_prompt
from agentspec.policies.drafting.judge import Judge
from agentspec.policies.drafting.plan import TurnClassifier, TurnPlanner
from agentspec.policies.drafting.progress import CacheLifetimes, progress_after
from agentspec.policies.drafting.score_judge import ScoreJudge
from agentspec.policies.drafting.turn import DraftedTurn, DraftingComponents
from agentspec.policies.drafting.verdict_judge import VerdictJudge
from agentspec.policies.drafting.window import ReplyAuthorLog, UnreviewedStepWindow
from agentspec.state.shared import SyncedStoreEntry
from agentspec.state.store import Store
from agentspec.telemetry.disagreements import DisagreementLog
from agentspec.telemetry.ledger import SavingsLedger

_EXTRA_LOOK_BACK = 16
"""Replies to search beyond `max_steps`, for the last one that the strong model saw."""


class DraftingPolicy(Policy):
    def __init__(
        self,
        name: str,
        settings: DraftingSettings,
        rules: TurnClassifier,
        weak: BackendWithPrice,
        strong: BackendWithPrice,
        store: Store,
        ledger: SavingsLedger,
        asked_model: str | None = None,
    ) -> None:
        """`asked_model` is the strong model of all its requests, if the strong entry names none."""
        super().__init__(strong.backend)
        self._name = name
        self._is_live = settings.mode == "live"
        self._history_limit = settings.draft_history
        self._weak = weak
        self._strong = strong
        self._ledger = ledger
        judge = _judge_for(settings, strong)
        self._drafter = Drafter(weak, settings)
        self._planner = TurnPlanner(rules, judge, weak, strong, is_shadow=not self._is_live)
        self._authors = ReplyAuthorLog(store, rules.max_unreviewed_steps + _EXTRA_LOOK_BACK, rules.action_format)
        self._governor = _governor_for(name, settings, weak.entry.model, strong.entry.model, asked_model, store)
        self._components = DraftingComponents(rules, self._drafter, judge, weak, strong, self._governor)
        self._accounts = TurnSavingsRecorder(name, settings, self._components, ledger)
        self._disagreements = DisagreementLog(store, name, settings.keep_disagreements)
        self._auditor = DraftAuditor(name, settings, self._components, self._accounts, self._disagreements)

    async def stream(self, request: Request) -> AsyncGenerator[Event]:
        # Decide whether to draft.
        await self._governor.refresh()
        self._disagreements.start()
        size = measure_prompt(request, self._history_limit)
        window = await self._authors.window(request, size, self._lifetimes(request))
        plan = self._planner.plan(request, size, window, self._drafter.obstacle(request, size))
        governed = self._governor.govern(plan, self._governor.forecast(request, plan, self._weak, self._strong))
        if self._is_live:
            request = replace(request, unseen_turns=window.steps + 1)

        # Run the draft, its review and the strong model's answer, as far as each is needed.
        calls = ModelCalls(request.span.child("turn", self._name))
        turn = DraftedTurn(self._components, request, governed, calls)
        try:
            async with calls, aclosing(turn.run()) as events:
                async for event in events:
                    yield event
            await self._note_author(turn, window)
        except BaseException:
            self._accounts.add(turn.unanswered_record(), request, calls)
            raise

        # Record what happened.
        record = turn.answered_record()
        self._accounts.add(record, request, calls)
        if turn.draft and record.outcome.agreed is False:
            self._disagreements.add(calls.span.timeline, turn.draft.parts, turn.reply, request.caller)
        self._auditor.consider(turn, record, calls.span)
        yield turn.finish(record)

    async def aclose(self) -> None:
        await self._auditor.aclose()
        await self._disagreements.aclose()
        await self._governor.aclose()
        await self._ledger.aclose()

    def _lifetimes(self, request: Request) -> CacheLifetimes:
        return CacheLifetimes(cache_lifetime(self._weak.entry, request), cache_lifetime(self._strong.entry, request))

    async def _note_author(self, turn: DraftedTurn, window: UnreviewedStepWindow) -> None:
        """Record who wrote the reply. This must finish before the client can send its next turn."""
        record = turn.record() if self._is_live else turn.answered_record()
        answer = record.call("answer")
        if answer and answer.inner_path:
            return  # The strong side is a policy too. It has noted who wrote the reply, and that may be its weak model.
        strong = record.last_strong_call
        author = record.call("draft")
        if strong and record.verdict != CallOutcome.ACCEPTED:
            author = strong
        assert author is not None
        strong_saw = strong.prompt.input_tokens if strong else None
        read_doubt = None
        if record.outcome.path == ReplyPath.READ:
            read_doubt = 1 - self._governor.experience.agreement(StepKind.READ, record.plan.kind)
        elif record.outcome.step == StepKind.READ:
            read_doubt = 0  # so that shadow mode learns how long a read takes
        progress = progress_after(record, window.progress, read_doubt)
        await self._authors.note(turn.request.caller, window, turn.reply, author.model, strong_saw, progress)


def _judge_for(settings: DraftingSettings, strong: BackendWithPrice) -> Judge:
    if settings.judge == "score":
        return ScoreJudge(strong, settings.min_odds)
    return VerdictJudge(strong)


def _governor_for(
    name: str, settings: DraftingSettings, weak: str | None, strong: str | None, asked_model: str | None, store: Store
) -> TurnDraftingGovernor:
    # The key names the models, because estimates for other models would mislead.
    key = f"{name} {weak} {strong or asked_model} {settings.judge}"
    if settings.draft_history:
        key += f" {settings.draft_history}"
    estimates = SyncedStoreEntry(store, "estimates", key)
    measure = settings.measure
    # A model that scores is local. It checks a read for the price of that read's tokens, and a check after
    # the reply would use the same processors. But a wasted draft costs it about a whole turn.
    cautious = settings.judge == "score"
    bound = None
    if measure == "seconds" and math.isfinite(settings.max_extra_cost):
        bound = settings.max_extra_cost
    if asked_model:
        name = f"{name} for {asked_model[:80]}"
    return TurnDraftingGovernor(
        name, estimates, measure if settings.governor else None, max_extra_cost=bound, cautious=cautious
    )
