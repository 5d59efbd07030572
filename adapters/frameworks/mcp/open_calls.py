"""Works out whose call a server's log message or request belongs to.

All clients share one connection. Over HTTP a message comes on its call's own stream, but on standard streams nothing
names the call. One client must never see what was meant for another, so a doubtful message goes to nobody.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from mcp import MCPError, types

from agentspec.adapters.frameworks.mcp.exchange import McpRequestChannel
from agentspec.core.jsontext import Json

_AMBIGUITY_SECONDS = 10


@dataclass(eq=False)
class _OpenMcpCall:
    exchange: McpRequestChannel
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    was_abandoned: bool = False


_sender: ContextVar[_OpenMcpCall | None] = ContextVar("agentspec_mcp_call", default=None)
"""The SDK's HTTP transport handles a stream's messages in the context that sent its request."""


class OpenMcpCallTracker:
    def __init__(self) -> None:
        self._calls: list[_OpenMcpCall] = []

    def __bool__(self) -> bool:
        return bool(self._calls)

    @contextmanager
    def opened(self, exchange: McpRequestChannel) -> Iterator[None]:
        call = _OpenMcpCall(exchange)
        self._calls.append(call)
        token = _sender.set(call)
        try:
            yield
        except asyncio.CancelledError:
            call.was_abandoned = True
            raise
        finally:
            _sender.reset(token)
            self._calls.remove(call)
            call.ended.set_result(None)

    def addressee(self) -> McpRequestChannel | None:
        """Return the exchange that the message being handled is for, if that is certain."""
        calls = self._candidates()
        return calls[-1].exchange if _are_of_one_client(calls) else None

    async def ask(self, method: str, params: Json) -> Json:
        """Put a server's request to the client whose call caused it."""
        calls = await _narrow_to_one_client(self._candidates())
        answer = asyncio.ensure_future(calls[-1].exchange.ask(method, params))
        all_ended = asyncio.ensure_future(asyncio.wait([call.ended for call in calls]))
        try:
            await asyncio.wait([answer, all_ended], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise MCPError(types.INVALID_REQUEST, "The call ended before the client answered.")
            return answer.result()
        finally:
            answer.cancel()
            all_ended.cancel()
            _mark_guesses_unusable(calls)

    def _candidates(self) -> list[_OpenMcpCall]:
        sender = _sender.get()
        return [sender] if sender else list(self._calls)


async def _narrow_to_one_client(candidates: list[_OpenMcpCall]) -> list[_OpenMcpCall]:
    """Wait until the calls that are left are one client's, and return them.

    The call that asked cannot end without its answer, so it is among them.
    """
    deadline = asyncio.get_running_loop().time() + _AMBIGUITY_SECONDS
    while True:
        calls = [call for call in candidates if not call.ended.done()]
        seconds = deadline - asyncio.get_running_loop().time()
        if not calls or any(call.was_abandoned for call in candidates):
            problem = "No client's call is waiting for this request."
            break
        if _are_of_one_client(calls):
            return calls
        if seconds <= 0:
            problem = "Several clients have calls open on this connection, so it is not known which one to ask."
            break
        await asyncio.wait([call.ended for call in calls], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    _mark_guesses_unusable(calls)
    raise MCPError(types.INVALID_REQUEST, problem)


def _are_of_one_client(calls: list[_OpenMcpCall]) -> bool:
    return len({call.exchange.client for call in calls}) == 1


def _mark_guesses_unusable(calls: list[_OpenMcpCall]) -> None:
    """Mark the guesses whose result may rest on a refusal that the real call would not get."""
    for call in calls:
        if call.exchange.client is None:
            call.exchange.was_refused_input = True
