"""Enters each finished turn in the ledger, the governor's estimates and the trace."""

from agentspec.config import Price
from agentspec.policies.drafter import REFUSED, TOO_LONG
from agentspec.policies.governor import DraftGovernor
from agentspec.policies.judges.judge import ACCEPTED, REJECTED, REPLACED, UNUSABLE
from agentspec.policies.payoff import baseline_of
from agentspec.policies.savings import Appraiser, Saving, wasted
from agentspec.policies.turn import Turn
from agentspec.policies.work import PricedBackend
from agentspec.telemetry.ledger import Counts, LedgerKey, SavingsLedger, saving_counts
from agentspec.telemetry.prices import cost_at

# Toward the daily budget, a model of unknown price counts as one of the dearest.
_DEAR = Price(input=15, output=75, cache_read=1.5)
_CHARGED = "budget_used"


class Books:
    def __init__(
        self, name: str, mode: str, strong: PricedBackend, governor: DraftGovernor, ledger: SavingsLedger
    ) -> None:
        self._name = name
        self._mode = mode
        self._strong = strong
        self._governor = governor
        self._ledger = ledger

    async def budget_used(self) -> float:
        return await self._ledger.total_today(self._name, _CHARGED)

    def enter(self, turn: Turn) -> None:
        # After a score the answer finds its prompt cached, so only the score shows how fast a prompt is read.
        for work in turn.works.values():
            if work.role != "draft" and work.measured and work.outcome != UNUSABLE:
                self._governor.note_strong(work.usage, work.seconds, full_turn=work.outcome in ("used", REPLACED))
        # In shadow mode, turns are spoken for by their sample.
        savings = {} if turn.reason == "shadow" else self._appraiser.live(turn, self._governor.read_agreement)
        agreed = None if turn.verdict is None else turn.verdict == ACCEPTED
        if turn.plan and "draft" in turn.works and turn.reason not in (TOO_LONG, REFUSED):
            observed = {name: saving.saved for name, saving in savings.items()}
            observed |= {baseline_of(name): saving.alone for name, saving in savings.items()}
            self._governor.note_turn(turn.plan.kind, observed | ({} if agreed is None else {"accepted": agreed}))
        self._close(turn, {"turns": 1}, savings if self._mode == "live" else {}, agreed)

    def enter_unanswered(self, turn: Turn) -> None:
        turn.route = None
        turn.reason = "failed or abandoned"
        self._close(turn, {"turns": 1}, wasted(turn) if "draft" in turn.works else {}, None)

    def enter_undraftable(self, turn: Turn) -> None:
        """A turn of the shadow sample that would have saved nothing. Left out, it would flatter the rest."""
        for name, saving in self._appraiser.live(turn, 0).items():
            self._ledger.add(self._row(turn), saving_counts(name, *saving))

    def enter_check(self, check: Turn, original: Turn, agreed: bool | None) -> None:
        """Work that was done off the critical path: a rehearsal in shadow mode, or else the audit of a draft."""
        costs = [work.cost for work in check.works.values()]
        charged = sum(cost_at(_DEAR, work.usage) if work.cost is None else work.cost for work in check.works.values())
        counts = {"audits": 1, "audit_cost": sum(filter(None, costs)), "audits_unpriced": int(None in costs)}
        savings = {}
        if self._mode == "shadow" and "draft" in check.works and (agreed is not None or check.route is None):
            savings = self._appraiser.projected(check, original.works["answer"], agreed=bool(agreed))
            # The turn moves from the row of those not sampled to that of its route.
            self._ledger.add(self._row(original), {"turns": -1})
            counts["turns"] = 1
        self._close(check, counts | {_CHARGED: charged}, savings, agreed)

    @property
    def _appraiser(self) -> Appraiser:
        return Appraiser(self._strong, self._governor.pace)

    def _close(self, turn: Turn, counts: Counts, savings: dict[str, Saving], agreed: bool | None) -> None:
        counts = {**counts}
        if agreed is not None:
            counts |= {"judged": 1, "agreed": int(agreed), "unusable": int(turn.verdict == UNUSABLE)}
            if turn.route and turn.route.reads and turn.verdict != UNUSABLE:
                self._governor.note_read(agreed=agreed)
        for name, saving in savings.items():
            counts |= saving_counts(name, *saving)
        self._ledger.add(self._row(turn), counts)
        if (draft := turn.works.get("draft")) and draft.outcome == "unused" and agreed is not None:
            draft.outcome = ACCEPTED if agreed else REJECTED
        for work in turn.works.values():
            work.end_span()
        saved = {f"saved_{name}": saving.saved for name, saving in savings.items()}
        # A check is set against its turn's saving, if that is known.
        if (
            self._mode == "live"
            and "audit_cost" in counts
            and turn.span.parent
            and "saved_cost" in turn.span.parent.facts
        ):
            saved["saved_cost"] = -counts["audit_cost"]
        if turn.route:
            turn.span.note(route=turn.route.name, tool=turn.route.tool[:64])
        turn.span.end(policy=self._name, mode=self._mode, path=turn.path, reason=turn.reason, agreed=agreed, **saved)

    def _row(self, turn: Turn) -> LedgerKey:
        if turn.route:
            return LedgerKey(self._name, self._mode, turn.route.name, turn.route.tool)
        return LedgerKey(
            self._name, self._mode, "strong", "not sampled" if turn.reason == "shadow" else turn.reason or ""
        )
