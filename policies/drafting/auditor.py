"""Checks a sample of turns after their replies have gone out, within a daily budget."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace

from agentspec.config import DraftingSettings
from agentspec.core.errors import ApiError
from agentspec.core.events import PartEnd
from agentspec.core.messages import ReplyPart, ToolCall
from agentspec.core.outcomes import CallOutcome, StrongTurnReason
from agentspec.core.request import Request
from agentspec.core.spans import Span
from agentspec.policies.call import ModelCalls
from agentspec.policies.drafting.accounts import TurnSavingsRecorder
from agentspec.policies.drafting.draft import Draft
from agentspec.policies.drafting.forecast import TurnForecast
from agentspec.policies.drafting.judge import mark_draft
from agentspec.policies.drafting.plan import why_not_reviewed
from agentspec.policies.drafting.projection import plan_if_live
from agentspec.policies.drafting.stopping import DraftStopRule
from agentspec.policies.drafting.turn import DraftedTurn, DraftingComponents
from agentspec.policies.record import TurnOutcome, TurnPlan, TurnRecord
from agentspec.policies.sampling import TurnSampler
from agentspec.telemetry.disagreements import DisagreementLog

log = logging.getLogger(__name__)

_MAX_OPEN_CHECKS = 2


class DraftAuditor:
    """When live, it has unreviewed drafts judged. In shadow mode, it rehearses the turns that were not drafted."""

    def __init__(
        self,
        name: str,
        settings: DraftingSettings,
        components: DraftingComponents,
        accounts: TurnSavingsRecorder,
        disagreements: DisagreementLog,
    ) -> None:
        self._name = name
        self._settings = settings
        self._components = components
        self._accounts = accounts
        self._disagreements = disagreements
        self._sampler = TurnSampler(settings.sampled_share)
        self._open_checks: set[asyncio.Task[None]] = set()

    def consider(self, turn: DraftedTurn, record: TurnRecord, turn_span: Span) -> None:
        """Start a check of a finished turn in the background, if the turn is in the sample."""
        if turn.unreviewed_draft:
            if not self._components.judge.can_judge(turn.request):
                return
        elif self._settings.mode != "shadow":
            return
        is_picked = self._sampler.picks() or (record.plan.is_retry and self._settings.sampled_share > 0)
        if is_picked and len(self._open_checks) < _MAX_OPEN_CHECKS:
            task = asyncio.create_task(self._check(turn, record, turn_span))
            self._open_checks.add(task)
            task.add_done_callback(self._open_checks.discard)

    async def aclose(self) -> None:
        for task in self._open_checks:
            task.cancel()
        await asyncio.gather(*self._open_checks, return_exceptions=True)

    async def _check(self, turn: DraftedTurn, original: TurnRecord, turn_span: Span) -> None:
        if await self._accounts.budget_used() >= self._settings.daily_budget:
            return
        if turn.unreviewed_draft:
            await self._audit(turn, turn.unreviewed_draft, original, turn_span)
        elif original.outcome.reason == StrongTurnReason.SHADOW:
            await self._rehearse(turn, original, turn_span)
        else:
            self._accounts.add_undraftable(original, turn.request)

    async def _audit(self, turn: DraftedTurn, draft: Draft, original: TurnRecord, turn_span: Span) -> None:
        span = turn_span.child("audit", self._name)
        outcome = TurnOutcome(route=original.outcome.route)
        check = _SampledDraftCheck(self._components, turn.request, original.plan, ModelCalls(span), outcome)
        try:
            with self._logging_failure():
                replacement = await check.judge(draft, reads_replacement=self._disagreements.is_on)
                if check.outcome.agreed is False:
                    self._disagreements.add(span.timeline, draft.parts, replacement, turn.request.caller)
        finally:
            self._accounts.add_audit(check.finish(), turn.request, span)

    async def _rehearse(self, turn: DraftedTurn, original: TurnRecord, turn_span: Span) -> None:
        components = self._components
        governor = components.governor
        plan = plan_if_live(original.plan, components.rules.max_unreviewed_steps)
        if not (plan.may_go_unreviewed or plan.can_be_reviewed):
            outcome = replace(original.outcome, reason=why_not_reviewed(turn.request))
            self._accounts.add_undraftable(replace(original, outcome=outcome), turn.request)
            return
        answer = original.call("answer")
        if answer:  # the strong model has just been sent this very prompt
            plan = replace(plan, cached_tokens=answer.usage.input_tokens)
            # Live, the limit would grow at the cost of a turn or two. In a sample, those would weigh far too much.
            components.drafter.length_limit.make_room_for(original.outcome.reply_tokens)
        # A turn that the governor would decline is rehearsed all the same, since that is how it learns.
        governed = governor.govern(plan, governor.forecast(turn.request, plan, components.weak, components.strong))

        span = turn_span.child("audit", self._name)
        check = _SampledDraftCheck(components, turn.request, plan, ModelCalls(span), TurnOutcome())
        try:
            with self._logging_failure():
                draft = await check.rehearse(turn.actions(), governed.forecast)
                if draft and check.outcome.agreed is False:
                    self._disagreements.add(span.timeline, draft.parts, turn.reply, turn.request.caller)
        finally:
            declined = governed.plan.reason_not_to_draft
            self._accounts.add_rehearsal(check.finish(), original, declined, turn.request, span)

    @contextmanager
    def _logging_failure(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            log.warning("A sampled check of %r failed: %r", self._name, error.message)


class _SampledDraftCheck:
    def __init__(
        self,
        components: DraftingComponents,
        request: Request,
        plan: TurnPlan,
        calls: ModelCalls,
        outcome: TurnOutcome,
    ) -> None:
        self.outcome = outcome
        self._components = components
        self._request = request
        self._plan = plan
        self._calls = calls

    async def rehearse(self, strong_calls: list[ToolCall], forecast: TurnForecast | None) -> Draft | None:
        """Draft the turn, and find out whether the strong model, which made these calls, agrees."""
        rule = DraftStopRule(self._components.rules, self._request, self._plan, forecast)
        result = await self._components.drafter.draft(self._request, self._plan, rule, self._calls)
        if result.draft is None:
            self.outcome = TurnOutcome(reason=result.reason, refused_field=result.refused_field)
            return None
        route = self._components.rules.route(self._request, self._plan, result.draft)
        self.outcome = TurnOutcome(route=route)
        if route.unreviewed_path and result.draft.makes(strong_calls, rule.action_format):
            self._conclude(agreed=True)
        elif self._plan.can_be_reviewed or (route.unreviewed_path and self._components.judge.can_judge(self._request)):
            await self.judge(result.draft, reads_replacement=False)
        elif route.unreviewed_path and route.only_reads:
            self._conclude(agreed=False)
        else:
            self.outcome = TurnOutcome(reason=why_not_reviewed(self._request))
        return result.draft

    async def judge(self, draft: Draft, *, reads_replacement: bool) -> list[ReplyPart]:
        """Have the draft judged. Return what the strong model wrote in its place, if that is wanted."""
        replacement = []
        async with aclosing(self._components.judge.judge(self._request, self._plan, draft, self._calls)) as events:
            async for event in events:
                if not reads_replacement:
                    break
                if isinstance(event, PartEnd):
                    replacement.append(event.part)
        review = self._calls.find("review")
        self._conclude(agreed=review is not None and review.outcome == CallOutcome.ACCEPTED)
        return replacement

    def finish(self) -> TurnRecord:
        """End the spans of its calls, and return its record."""
        self._calls.end_spans()
        return TurnRecord(self._plan, self._calls.finished(), self.outcome)

    def _conclude(self, *, agreed: bool) -> None:
        self.outcome = replace(self.outcome, agreed=agreed)
        mark_draft(self._calls, agreed=agreed)
