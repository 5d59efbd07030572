"""Asks the weak model for a draft. Whatever goes wrong there, the strong model answers."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace

from agentspec.config import DraftingSettings, RemoteModelSettings
from agentspec.core.bare import as_if_translated
from agentspec.core.errors import CONTEXT_OVERFLOW, ApiError, InvalidRequestError
from agentspec.core.outcomes import CallOutcome, StrongTurnReason
from agentspec.core.reply import collect
from agentspec.core.request import Request
from agentspec.policies.call import BackendWithPrice, ModelCalls
from agentspec.policies.drafting.availability import WeakModelAvailability
from agentspec.policies.drafting.draft import Draft, flaw_in

log = logging.getLogger(__name__)

_ABOUT_THE_REQUEST = (400, 413, 422)
_ABOUT_THE_CALLER = (401, 402, 403, 404, 429)
_LOG_EVERY_SECONDS = 60
_REASON_FOR_FLAW = {
    CallOutcome.CUT_OFF: StrongTurnReason.DRAFT_CUT_OFF,
    CallOutcome.REFUSED: StrongTurnReason.DRAFT_REFUSED,
    CallOutcome.EMPTY: StrongTurnReason.DRAFT_EMPTY,
    CallOutcome.INVALID: StrongTurnReason.DRAFT_INVALID,
}


@dataclass(frozen=True, slots=True)
class DraftResult:
    """A usable draft, or the reason why there is none."""

    draft: Draft | None = None
    reason: StrongTurnReason | None = None


class Drafter:
    def __init__(self, weak: BackendWithPrice, settings: DraftingSettings) -> None:
        self._weak = weak
        self._settings = settings
        self._availability = WeakModelAvailability()
        self._quiet_until = 0.0

    def obstacle(self, request: Request) -> StrongTurnReason | None:
        """Say why it is no use asking the weak model just now, if it is not."""
        if self._availability.is_resting(request):
            return StrongTurnReason.WEAK_FAILED
        if self._availability.is_too_long(request):
            return StrongTurnReason.TOO_LONG
        return None

    async def draft(self, request: Request, calls: ModelCalls) -> DraftResult:
        call = calls.add("draft", self._weak, self._for_weak_model(request))
        try:
            async with asyncio.timeout(self._settings.draft_timeout), call.streamed() as events:
                reply = await collect(events)
        except TimeoutError:
            call.outcome = CallOutcome.TIMED_OUT
            self._log_failure(f"It took more than draft_timeout, {self._settings.draft_timeout:g} s.")
            self._availability.note_failure(request, outage=True)
            return DraftResult(reason=StrongTurnReason.WEAK_TOO_SLOW)
        except ApiError as error:
            self._log_failure(error.message)
            return DraftResult(reason=self._note_error(request, error))
        except Exception:
            log.exception("Drafting failed, so the strong model answers")
            call.outcome = CallOutcome.FAILED
            return DraftResult(reason=StrongTurnReason.WEAK_FAILED)

        self._availability.note_success(request)
        flaw = flaw_in(reply, request)
        if flaw:
            call.outcome = flaw
            return DraftResult(reason=_REASON_FOR_FLAW[flaw])
        call.outcome = CallOutcome.UNUSED
        return DraftResult(Draft.of(reply))

    def _for_weak_model(self, request: Request) -> Request:
        limit = min(request.max_tokens or self._settings.draft_tokens, self._settings.draft_tokens)
        return replace(as_if_translated(request), max_tokens=limit, reasoning_effort=self._settings.draft_effort)

    def _note_error(self, request: Request, error: ApiError) -> StrongTurnReason:
        """Note what an error says of later requests, and return the reason to give for this one."""
        if error.code == CONTEXT_OVERFLOW:
            self._availability.note_overflow(request)
            return StrongTurnReason.TOO_LONG
        if isinstance(error, InvalidRequestError):
            return StrongTurnReason.WEAK_REFUSED_REQUEST
        if error.status in _ABOUT_THE_REQUEST:
            return StrongTurnReason.WEAK_FAILED
        entry = self._weak.entry
        has_callers_key = isinstance(entry, RemoteModelSettings) and entry.api_key_from_caller
        if error.status in _ABOUT_THE_CALLER and (has_callers_key or entry.model is None):
            self._availability.note_failure(request, outage=False)
            return StrongTurnReason.WEAK_REFUSED_CALLER
        self._availability.note_failure(request, outage=True)
        return StrongTurnReason.WEAK_FAILED

    def _log_failure(self, message: str) -> None:
        now = time.monotonic()
        if now >= self._quiet_until:
            self._quiet_until = now + _LOG_EVERY_SECONDS
            log.warning("%r gave no draft, so %r answers: %r", self._settings.weak, self._settings.strong, message)
