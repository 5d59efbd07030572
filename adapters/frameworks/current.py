"""Tells which run the calling code is in. It is light to import, since every declared tool uses it."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from agentspec.policies.prefetch.pending_call import is_inside_guess
from agentspec.policies.prefetch.writes import WriteTracker

if TYPE_CHECKING:
    from agentspec.adapters.frameworks.session import AgentPrefetchSession

PROCESS_WRITES = WriteTracker()
"""Runs in one process may share any state, so by default a write in one voids the guesses of all."""

active: ContextVar["AgentPrefetchSession | None"] = ContextVar("agentspec_session", default=None)


def current_session() -> "AgentPrefetchSession | None":
    """Return the open session, if any. Inside a guess return None: what a tool does there is not the agent's doing."""
    session = active.get()
    if session is None or session.run.closed or is_inside_guess():
        return None
    return session


def current_writes() -> WriteTracker:
    session = active.get()
    return session.run.writes if session else PROCESS_WRITES
