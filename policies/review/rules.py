"""Step review's rules: which turns may go unreviewed, and which drafts only read."""

from agentspec.config import ReviewSettings
from agentspec.core.effects.presets import ReadOnlyCallClassifier
from agentspec.core.messages import ToolCall
from agentspec.core.outcomes import ReplyPath
from agentspec.core.request import Request
from agentspec.policies.drafting.draft import Draft
from agentspec.policies.drafting.window import UnreviewedStepWindow
from agentspec.policies.record import DraftClassification, TurnPlan
from agentspec.policies.situation import situation_of

_FULL_WINDOW = "full window"


class ReviewTurnClassifier:
    rejected_path = ReplyPath.REPLACED

    def __init__(self, settings: ReviewSettings) -> None:
        self.max_unreviewed_steps = settings.max_steps
        rules = [one.rule for one in settings.read_only]
        self._reads = ReadOnlyCallClassifier(rules, settings.presets, settings.workspace)

    def classify(self, request: Request, window: UnreviewedStepWindow) -> TurnPlan:
        if not request.tools:
            return TurnPlan("without tools")
        if window.steps >= self.max_unreviewed_steps or (window.steps and not window.is_known):
            return TurnPlan(_FULL_WINDOW)
        return TurnPlan(situation_of(request.messages), may_go_unreviewed=True)

    def route(self, request: Request, plan: TurnPlan, draft: Draft) -> DraftClassification:
        if not draft.calls:
            return DraftClassification("answer")
        for call in draft.calls:
            if not self._is_read(call, request):
                return DraftClassification("write", call.name)
        if plan.may_go_unreviewed:
            return DraftClassification("read", draft.calls[0].name, ReplyPath.READ, only_reads=True)
        return DraftClassification(_FULL_WINDOW, draft.calls[0].name, only_reads=True)

    def _is_read(self, call: ToolCall, request: Request) -> bool:
        return call.qualified_name in request.client_reads or self._reads.cover([call], request.messages)
