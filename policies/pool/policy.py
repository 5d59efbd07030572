"""The pool: sends a conversation to its own member, and to the next one if that fails before its reply begins."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import quote

from agentspec.config import PoolSettings, RemoteModelSettings
from agentspec.core.backend import (
    Backend,
    CompactedHistory,
    ReplyScore,
    compact,
    context_window,
    count_tokens,
    embed,
    score,
)
from agentspec.core.errors import ApiError
from agentspec.core.events import Event, GuessedCall, ReplyMetadata
from agentspec.core.messages import Message
from agentspec.core.request import Credential, EmbeddingRequest, Request
from agentspec.core.retry_after import retry_after
from agentspec.core.spans import Span
from agentspec.policies.base import Policy
from agentspec.policies.call import BackendWithPrice
from agentspec.policies.pool.affinity import conversation_key, digest, ranked
from agentspec.policies.pool.cooldown import Cooldowns
from agentspec.policies.pool.failures import Fault, error_for_client, fault_of
from agentspec.telemetry.traffic import PoolMember

log = logging.getLogger(__name__)

MEMBER_HEADER = "x-agentspec-member"

Answer = TypeVar("Answer")


@dataclass(frozen=True, slots=True)
class _Candidate:
    name: str
    backend: Backend
    scope: Hashable
    """What rests after a failure: the member, together with the key and the model if the client chooses those."""


@dataclass(frozen=True, slots=True)
class _Failure:
    candidate: _Candidate
    began: float
    error: ApiError


class PoolPolicy(Policy):
    def __init__(self, name: str, settings: PoolSettings, entries: Mapping[str, BackendWithPrice]) -> None:
        """`entries` has the members and the fallbacks, by name."""
        super().__init__(entries[settings.principal].backend)
        self._name = name
        self._settings = settings
        self._entries = entries
        self._cooldowns = Cooldowns(settings.cooldown)
        self._roles = dict.fromkeys(settings.members, "member") | dict.fromkeys(settings.fallbacks, "fallback")

    async def stream(self, request: Request) -> AsyncGenerator[Event]:
        untried = self._candidates_for(request)
        failures: list[_Failure] = []
        while untried:
            candidate = self._take_next(untried)
            if request.probe:
                untried.clear()  # A fork's probe is cheap only where its reply is being written.
            self._note_choice(request.span, candidate)
            request.span.note(failovers=len(failures))
            # A member's own retries would delay the failover, so only the last one in service makes them.
            may_retry = request.retry and self._is_last_in_service(candidate, untried)
            has_begun = False
            with self._cooldowns.attempt(candidate.scope) as began:
                try:
                    async with aclosing(_reply_of(candidate, replace(request, retry=may_retry))) as events:
                        async for event in events:
                            if not has_begun and not isinstance(event, GuessedCall):
                                has_begun = True
                                if not request.probe:
                                    self._note_answer(candidate, began, failures)
                            yield event
                    return
                except ApiError as error:
                    fault = fault_of(error)
                    failures.append(_Failure(candidate, began, error))
                    if fault == Fault.MEMBER and not request.probe:
                        self._rest(failures[-1])
                    if has_begun or fault == Fault.REQUEST:
                        raise
        raise error_for_client([failure.error for failure in failures])

    async def count_tokens(self, request: Request) -> int | None:
        once = replace(request, retry=False)
        return await self._ask(self._candidates_for(request), lambda member: count_tokens(member.backend, once))

    async def compact(self, request: Request) -> CompactedHistory | None:
        once = replace(request, retry=False)
        candidates = self._candidates_for(request)
        return await self._ask(candidates, lambda member: compact(member.backend, once), until_one_can=True)

    async def score(self, request: Request, reply: Message) -> ReplyScore | None:
        def score_on(member: _Candidate) -> Awaitable[ReplyScore | None]:
            self._note_choice(request.span, member)
            return score(member.backend, request, reply)

        return await self._ask(self._candidates_for(request), score_on)

    async def embed(self, request: EmbeddingRequest) -> bytes | None:
        key = digest([str(request.body.get("input"))])
        candidates = self._candidates(key, str(request.body["model"]), request.credential)
        if request.by_name:
            # Vectors from different models cannot be compared.
            model = self._entries[self._settings.principal].entry.model
            candidates = [one for one in candidates if self._entries[one.name].entry.model == model]
        return await self._ask(candidates, lambda member: embed(member.backend, request))

    async def context_window(self, model: str) -> int | None:
        """Return the smallest window among the members and fallbacks that state one. One that is down states none."""
        windows = await asyncio.gather(*(context_window(one.backend, model) for one in self._entries.values()))
        return min(filter(None, windows), default=None)

    async def _ask(
        self,
        untried: list[_Candidate],
        call: Callable[[_Candidate], Awaitable[Answer | None]],
        *,
        until_one_can: bool = False,
    ) -> Answer | None:
        """Make a call that is not a reply, with failover. It rests no member, since it has rate limits of its own.

        A member that lacks the call answers None. With `until_one_can`, the next one is then asked.
        """
        errors = []
        while untried:
            try:
                answer = await call(self._take_next(untried))
                if answer is not None or not until_one_can:
                    return answer
            except ApiError as error:
                if fault_of(error) == Fault.REQUEST:
                    raise
                errors.append(error)
        if errors:
            raise error_for_client(errors)
        return None

    def _candidates_for(self, request: Request) -> list[_Candidate]:
        key = conversation_key(request, self._settings.examples)
        return self._candidates(key, request.model, request.credential)

    def _candidates(self, key: bytes, model: str, credential: Credential | None) -> list[_Candidate]:
        """List the members in this key's order, and then the fallbacks."""
        candidates = []
        for name in [*ranked(self._settings.members, key), *self._settings.fallbacks]:
            entry = self._entries[name].entry
            callers_key = None
            if credential and isinstance(entry, RemoteModelSettings) and entry.api_key_from_caller:
                callers_key = credential.key
            # A hash keeps neither a client's key nor its text in memory.
            scope = (name, hash((entry.model or model, callers_key)))
            candidates.append(_Candidate(name, self._entries[name].backend, scope))
        return candidates

    def _take_next(self, untried: list[_Candidate]) -> _Candidate:
        """Remove and return the first candidate that is in service, or the very first if all are resting."""
        candidate = next(filter(self._is_in_service, untried), untried[0])
        untried.remove(candidate)
        return candidate

    def _is_in_service(self, candidate: _Candidate) -> bool:
        return not self._cooldowns.is_resting(candidate.scope)

    def _is_last_in_service(self, candidate: _Candidate, untried: list[_Candidate]) -> bool:
        return self._is_in_service(candidate) and not any(map(self._is_in_service, untried))

    def _note_choice(self, span: Span, candidate: _Candidate) -> None:
        span.note(pool=self._name, member=candidate.name)
        span.details["pool_choice"] = PoolMember(self._name, candidate.name, self._roles)

    def _note_answer(self, candidate: _Candidate, began: float, failures: list[_Failure]) -> None:
        if self._cooldowns.note_success(candidate.scope, began):
            log.info("%r of the pool %r answers again.", candidate.name, self._name)
        for failure in failures:
            if fault_of(failure.error) == Fault.UNCLEAR:
                self._rest(failure)

    def _rest(self, failure: _Failure) -> None:
        error = failure.error
        seconds = self._cooldowns.note_failure(failure.candidate.scope, failure.began, retry_after(error))
        if seconds is not None:
            message = "%r of the pool %r failed with %d, and rests for %.3g s: %r"
            log.warning(message, failure.candidate.name, self._name, error.status, seconds, error.message[:300])


async def _reply_of(member: _Candidate, request: Request) -> AsyncGenerator[Event]:
    """Stream a member's reply. Its metadata is held until the reply begins, so that a failed member leaves no trace."""
    held = [ReplyMetadata({MEMBER_HEADER: quote(member.name)})]
    async with aclosing(member.backend.stream(request)) as events:
        async for event in events:
            if held and isinstance(event, ReplyMetadata):
                held.append(event)
                continue
            if not isinstance(event, GuessedCall):
                while held:
                    yield held.pop(0)
            yield event
