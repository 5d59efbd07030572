"""Tells a chat template whether, and how hard, its model should think."""

from typing import Any

from agentspec.adapters.backends.local.probing import TemplateInspector
from agentspec.adapters.wire.thinking import OFF_EFFORTS, TEMPLATE_EFFORTS, TEMPLATE_SWITCHES

_EFFORTS = (*OFF_EFFORTS, "low", "medium", "high", "xhigh", "max")


class TemplateThinkingOptions:
    """Finds and sets the variables by which one template controls thinking."""

    def __init__(self, inspector: TemplateInspector) -> None:
        self._switches = [
            name
            for name in TEMPLATE_SWITCHES
            if inspector.render(options={name: True}) != inspector.render(options={name: False})
        ]
        source = inspector.template.source
        self._variable = next((name for name in TEMPLATE_EFFORTS if name in source), "")
        self._efforts = _accepted_efforts(inspector, self._variable) if self._variable else []

    def options(self, wanted: bool | None, effort: str | None = None) -> dict[str, Any]:
        if wanted is None:
            return {}
        options: dict[str, Any] = dict.fromkeys(self._switches[:1], wanted)
        if not wanted:
            if self._efforts and not self._switches:
                options[self._variable] = self._efforts[0]
            return options
        levels = [level for level in self._efforts if level not in OFF_EFFORTS]
        if effort not in _EFFORTS[2:] and "none" in self._efforts:
            effort = "high"  # such a template may not think unless it is told to
        if levels and effort in _EFFORTS[2:]:
            rank = _EFFORTS.index(effort)
            options[self._variable] = min(reversed(levels), key=lambda level: abs(_EFFORTS.index(level) - rank))
        return options


def _accepted_efforts(inspector: TemplateInspector, variable: str) -> list[str]:
    source = inspector.template.source
    named = {effort for effort in _EFFORTS if f'"{effort}"' in source or f"'{effort}'" in source}
    if "ProbeEffort" in inspector.render(options={variable: "ProbeEffort"}):
        named |= {"low", "medium", "high"}  # it prints whatever it is given
    return [effort for effort in _EFFORTS if effort in named and inspector.render(options={variable: effort})]
