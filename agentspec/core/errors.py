"""Errors whose message is meant for the user: each names its cause and, where there is one, the remedy."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from agentspec.core import limits
from agentspec.core.outcomes import RefreshObstacle
from agentspec.core.wire import OriginalJson

CONTEXT_OVERFLOW = "context_length_exceeded"
NO_SUCH_ROUTE = (404, 405, 501)
"""The statuses that mean a route is missing. Many compatible servers have only the main route."""
_ABOUT_CONTENT = (400, 413, 422)
_PLAIN_PROSE = re.compile(r"(?:[\w .,;!?()/%$-]|(?<=\w)['\u2019](?=\w))*")


class SetupError(Exception):
    """The proxy cannot start as configured."""


class DeviceLostError(SetupError):
    """A GPU can run nothing more in this process."""


class ApiError(Exception):
    """A request failed. Each protocol has its own way to write this down."""

    def __init__(
        self,
        message: str,
        status: int,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        native: OriginalJson | None = None,
        cause: str | None = None,
    ) -> None:
        """Give a `cause` if the message may quote a prompt or a reply."""
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers or {}
        self.native = native
        self._cause = cause

    @property
    def cause(self) -> str:
        """Say why the request failed, without what the message quotes, since this is stored."""
        if self._cause:
            return self._cause
        if self.status in _ABOUT_CONTENT:
            return before_quotation(self.message) or "The request was not accepted."
        return self.message


class InvalidRequestError(ApiError):
    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, 400, param=param)


class ContextOverflowError(ApiError):
    """The prompt is too long for the model. Agents recognise this error, and compact their history."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 400, code=CONTEXT_OVERFLOW, param="messages")


class UpstreamError(ApiError):
    """An upstream broke off, or answered with something that is not its protocol."""

    def __init__(self, message: str, status: int = 502, *, cause: str | None = None) -> None:
        super().__init__(message, status, code="upstream_error", cause=cause)


class OversizedReplyError(UpstreamError):
    def __init__(self) -> None:
        super().__init__(f"The upstream sent more than {limits.UPSTREAM_EVENT_BYTES >> 20} MB in one piece.")


class QueueFullError(ApiError):
    def __init__(self, name: str, waiting: int) -> None:
        message = f"{waiting} requests are already waiting for {name!r}. Try again, or raise its max_queue."
        super().__init__(message, 429, code="queue_full", headers={"retry-after": "1"})


def before_quotation(message: str) -> str:
    """Cut a message off at its first colon, quotation mark or the like, after which it may repeat a prompt."""
    start = message[:1000]
    prose = _PLAIN_PROSE.findall(start)[0].strip()
    return f"{prose}…" if prose and prose != start.strip() else prose


def suggestion(word: Any, choices: list[str]) -> str:
    """Return a sentence that offers the nearest spelling, or else all the choices."""
    nearest = get_close_matches(str(word), choices, n=1) or get_close_matches(str(word).lower(), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


class CannotRefreshError(Exception):
    """Raised for a request whose prompt cache cannot be renewed harmlessly."""

    def __init__(self, obstacle: RefreshObstacle) -> None:
        super().__init__(obstacle)
        self.obstacle = obstacle
