"""Asks the weak model. Whatever goes wrong there, the strong one answers."""

import asyncio
import logging
import time
from dataclasses import replace

from agentspec.config import Policy
from agentspec.core.bare import as_if_translated
from agentspec.core.errors import CONTEXT_OVERFLOW, ApiError, InvalidRequestError
from agentspec.core.estimate import estimate_tokens
from agentspec.core.reply import collect
from agentspec.core.request import Request
from agentspec.policies.draft import Draft, flaw_in
from agentspec.policies.turn import Turn
from agentspec.policies.work import Member

log = logging.getLogger(__name__)

TOO_LONG = "too long for the weak model"
FAILED = "weak model failed"

_FAILURES_BEFORE_REST = 3
_REST_SECONDS = 30
_OVERFLOW_MEMORY_SECONDS = 600
_LOG_EVERY_SECONDS = 60


class Drafter:
    def __init__(self, weak: Member, settings: Policy) -> None:
        self._weak, self._settings = weak, settings
        self._failures, self._resting_until = 0, 0.0
        self._overflow_tokens, self._overflow_until = 0, 0.0
        self._quiet_until = 0.0

    def obstacle(self, request: Request) -> str | None:
        """Why it is no use asking."""
        now = time.monotonic()
        if now < self._resting_until:
            return FAILED
        return TOO_LONG if now < self._overflow_until and estimate_tokens(request) >= self._overflow_tokens else None

    async def draft(self, turn: Turn) -> Draft | str:
        """A draft, or why there is none."""
        work = turn.begin("draft", self._weak, self._for_weak(turn.request))
        try:
            async with asyncio.timeout(self._settings.draft_timeout), work.streamed() as events:
                reply = await collect(events)
        except TimeoutError:
            work.outcome = "timed out"
            self._note_failure(f"It took more than draft_timeout, {self._settings.draft_timeout:g} s.", down=True)
            return "weak model too slow"
        except ApiError as error:
            self._note_failure(error.message, down=error.status not in (400, 413, 422))
            if error.code != CONTEXT_OVERFLOW:
                return "weak model cannot take this request" if isinstance(error, InvalidRequestError) else FAILED
            self._overflow_tokens = estimate_tokens(turn.request)
            self._overflow_until = time.monotonic() + _OVERFLOW_MEMORY_SECONDS
            return TOO_LONG
        except Exception:
            log.exception("Drafting failed, so the strong model answers")
            work.outcome = "failed"
            return FAILED
        self._failures = 0
        flaw = flaw_in(reply, turn.request)
        work.outcome = flaw or "unused"
        return f"draft {flaw}" if flaw else Draft.of(reply)

    def _for_weak(self, request: Request) -> Request:
        limit = min(request.max_tokens or self._settings.draft_tokens, self._settings.draft_tokens)
        return replace(as_if_translated(request), max_tokens=limit, reasoning_effort=self._settings.draft_effort)

    def _note_failure(self, message: str, *, down: bool) -> None:
        now = time.monotonic()
        self._failures += down
        if down and self._failures >= _FAILURES_BEFORE_REST:
            self._resting_until = now + _REST_SECONDS
        if now >= self._quiet_until:
            self._quiet_until = now + _LOG_EVERY_SECONDS
            log.warning("%r gave no draft, so %r answers: %r", self._settings.weak, self._settings.strong, message)
