"""Step review: the weak model's reads go out at once, and everything else waits for the strong one."""

from agentspec.config import ReviewSettings
from agentspec.core.effects.presets import ReadClassifier
from agentspec.core.request import Request
from agentspec.policies.draft import Draft
from agentspec.policies.rules import Plan, Route
from agentspec.policies.situation import situation_of
from agentspec.policies.window import ReviewWindow

_FULL = "full window"


class ReviewRules:
    rejected_path = "replaced"

    def __init__(self, settings: ReviewSettings) -> None:
        self._reads = ReadClassifier((one.rule for one in settings.read_only), settings.presets, settings.workspace)
        self._max_steps = settings.max_steps

    def plan(self, request: Request, window: ReviewWindow) -> Plan:
        if not request.tools:
            return Plan("without tools", may_go_unreviewed=False)
        if window.steps >= self._max_steps or (window.steps and not window.is_known):
            return Plan(_FULL, may_go_unreviewed=False)
        return Plan(situation_of(request.messages), may_go_unreviewed=True)

    def route(self, request: Request, plan: Plan, draft: Draft) -> Route:
        if not draft.calls:
            return Route("answer")
        undeclared = (call for call in draft.calls if call.qualified_name not in request.client_reads)
        if write := next((call for call in undeclared if not self._reads.cover([call], request.messages)), None):
            return Route("write", write.name)
        if plan.may_go_unreviewed:
            return Route("read", draft.calls[0].name, "read", reads=True)
        return Route(_FULL, draft.calls[0].name, reads=True)
