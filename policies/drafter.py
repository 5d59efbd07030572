"""Asks the weak model. Whatever goes wrong there, the strong one answers."""

import asyncio
import logging
import time
from dataclasses import replace

from agentspec.config import DraftingSettings, RemoteModelSettings
from agentspec.core.bare import as_if_translated
from agentspec.core.errors import CONTEXT_OVERFLOW, ApiError, InvalidRequestError
from agentspec.core.reply import collect
from agentspec.core.request import Request
from agentspec.policies.availability import WeakModelAvailability
from agentspec.policies.draft import Draft, flaw_in
from agentspec.policies.turn import Turn
from agentspec.policies.work import PricedBackend

log = logging.getLogger(__name__)

TOO_LONG = "too long for the weak model"
FAILED = "weak model failed"
REFUSED = "weak model refused this caller"

_ABOUT_THE_REQUEST = (400, 413, 422)
_ABOUT_THE_CALLER = (401, 402, 403, 404, 429)
_LOG_EVERY_SECONDS = 60


class Drafter:
    def __init__(self, weak: PricedBackend, settings: DraftingSettings) -> None:
        self._weak = weak
        self._settings = settings
        self._availability = WeakModelAvailability()
        self._quiet_until = 0.0

    def obstacle(self, request: Request) -> str | None:
        """Why it is no use asking."""
        if self._availability.is_resting(request):
            return FAILED
        return TOO_LONG if self._availability.is_too_long(request) else None

    async def draft(self, turn: Turn) -> Draft | str:
        """A draft, or why there is none."""
        work = turn.begin("draft", self._weak, self._for_weak(turn.request))
        try:
            async with asyncio.timeout(self._settings.draft_timeout), work.streamed() as events:
                reply = await collect(events)
        except TimeoutError:
            work.outcome = "timed out"
            self._log_failure(f"It took more than draft_timeout, {self._settings.draft_timeout:g} s.")
            self._availability.note_failure(turn.request, outage=True)
            return "weak model too slow"
        except ApiError as error:
            self._log_failure(error.message)
            return self._note_error(turn.request, error)
        except Exception:
            log.exception("Drafting failed, so the strong model answers")
            work.outcome = "failed"
            return FAILED
        self._availability.note_success(turn.request)
        flaw = flaw_in(reply, turn.request)
        work.outcome = flaw or "unused"
        return f"draft {flaw}" if flaw else Draft.of(reply)

    def _for_weak(self, request: Request) -> Request:
        limit = min(request.max_tokens or self._settings.draft_tokens, self._settings.draft_tokens)
        return replace(as_if_translated(request), max_tokens=limit, reasoning_effort=self._settings.draft_effort)

    def _note_error(self, request: Request, error: ApiError) -> str:
        """Note what an error says of later requests, and return the reason to give for this one."""
        if error.code == CONTEXT_OVERFLOW:
            self._availability.note_overflow(request)
            return TOO_LONG
        if error.status in _ABOUT_THE_REQUEST:
            return "weak model cannot take this request" if isinstance(error, InvalidRequestError) else FAILED
        entry = self._weak.entry
        own_key = isinstance(entry, RemoteModelSettings) and entry.api_key_from_caller
        is_callers = error.status in _ABOUT_THE_CALLER and (own_key or entry.model is None)
        self._availability.note_failure(request, outage=not is_callers)
        return REFUSED if is_callers else FAILED

    def _log_failure(self, message: str) -> None:
        now = time.monotonic()
        if now >= self._quiet_until:
            self._quiet_until = now + _LOG_EVERY_SECONDS
            log.warning("%r gave no draft, so %r answers: %r", self._settings.weak, self._settings.strong, message)
