"""What the prefetcher needs to know of an agent's tools, whoever runs them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentspec.core.jsontext import Json
from agentspec.core.messages import ToolCall


@dataclass(frozen=True, slots=True, eq=False)
class ToolInvocation:
    tool: object
    """The very tool, since two agents may each have one of a name."""
    arguments: Mapping[str, Any]

    def is_same_as(self, other: "ToolInvocation") -> bool:
        try:
            return self.tool is other.tool and same(self.arguments, other.arguments)
        except Exception:  # arguments that cannot be compared, such as arrays
            return False


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """A call whose arguments have been checked."""

    invocation: ToolInvocation
    invoke: Callable[[], Any]
    is_async: bool


Starter = Callable[[Json, bool], PreparedCall | None]
"""From arguments, and whether the agent is on an event loop. Gives None for arguments that the tool does not take."""


@dataclass(frozen=True, slots=True)
class AgentTools:
    is_read: Callable[[ToolCall], bool]
    starters: Mapping[str, Starter] = field(default_factory=dict)
    """The reads that may start early, by the names under which the model is offered them."""


def same(one: Any, other: Any) -> bool:
    """Stricter than ==, for which 1, 1.0 and True are one value."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(value, other[key]) for key, value in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return one is other or bool(one == other)
