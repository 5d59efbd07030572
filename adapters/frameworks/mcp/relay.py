"""Carries progress, logs and requests for input to a client while its request runs.

Up to 2025-11-25 a server asks for input with a request of its own. Since 2026-07-28 it returns `input_required`, and
the client calls again with the answers. Each form is turned into the other where client and server differ.
"""

import asyncio
import secrets
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, cast

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.shared.message import ServerMessageMetadata
from pydantic import RootModel, ValidationError
from starlette.requests import Request

from agentspec.adapters.frameworks.mcp.exchange import McpInputRequest, McpNotification, McpRequestChannel
from agentspec.adapters.frameworks.mcp.meta import scope_of
from agentspec.adapters.frameworks.mcp.sessions import session_in
from agentspec.adapters.frameworks.mcp.versions import is_modern
from agentspec.adapters.wire.callers import caller_in
from agentspec.core.jsontext import Json

Context = ServerRequestContext[Any, Request]
Work = Callable[[Json, McpRequestChannel], Coroutine[Any, Any, Json]]
"""Takes a request's params and its exchange, and returns its result."""

_STATE_PREFIX = "agentspec:"
_PAUSE_SECONDS = 600
_MAX_ROUNDS = 100
_POLL_SECONDS = 0.25


@dataclass(eq=False)
class _RelayedMcpRequest:
    owner: tuple[str, str]
    """The caller and the method."""
    exchange: McpRequestChannel
    task: asyncio.Task[Json]
    asked: dict[str, McpInputRequest] = field(default_factory=dict)
    expiry: asyncio.TimerHandle | None = None


class McpNotificationRelay:
    def __init__(self) -> None:
        self._paused: dict[str, _RelayedMcpRequest] = {}

    async def run(self, context: Context, work: Work) -> Json:
        """Return the result of the work, or `input_required` if it has to wait for a client without a session."""
        params = params_of(context)
        if str(params.get("requestState")).startswith(_STATE_PREFIX):
            running = self._resume(context, params)
        else:
            exchange = _exchange_for(context, params["_meta"])
            if is_modern(context.protocol_version):
                started = work(params, exchange)
            else:
                started = _in_rounds(work, params, exchange)
            running = _RelayedMcpRequest((caller_of(context), context.method), exchange, asyncio.create_task(started))
            running.task.add_done_callback(lambda _: exchange.events.put_nowait(None))
        try:
            return await self._follow(context, running)
        except BaseException:
            running.task.cancel()
            raise

    async def _follow(self, context: Context, running: _RelayedMcpRequest) -> Json:
        events = running.exchange.events
        input_tasks: list[asyncio.Task[None]] = []
        try:
            while not (running.task.done() and events.empty() and all(task.done() for task in input_tasks)):
                event = await events.get()
                if isinstance(event, McpNotification):
                    await notify(context, event)
                elif event is None or event.answer.done():
                    continue
                elif is_modern(context.protocol_version):
                    return self._pause(running, event)
                else:
                    input_tasks.append(_start_asking(context, event, events))
            return running.task.result()
        finally:
            for task in input_tasks:
                task.cancel()

    def _pause(self, running: _RelayedMcpRequest, request: McpInputRequest) -> Json:
        state = _STATE_PREFIX + secrets.token_urlsafe()
        running.asked = {"input": request}
        running.expiry = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._give_up, state)
        self._paused[state] = running
        asked = {"method": request.method, "params": request.params}
        return {"resultType": "input_required", "inputRequests": {"input": asked}, "requestState": state}

    def _give_up(self, state: str) -> None:
        self._paused.pop(state).task.cancel()

    def _resume(self, context: Context, params: Json) -> _RelayedMcpRequest:
        running = self._paused.get(params["requestState"])
        if running is None or running.owner != (caller_of(context), context.method):
            raise MCPError(types.INVALID_PARAMS, "This requestState is unknown or has expired. Make the call again.")
        del self._paused[params["requestState"]]
        if running.expiry:
            running.expiry.cancel()
        running.exchange.meta = params["_meta"]  # for its progress token
        responses = params.get("inputResponses") or {}
        for key, request in running.asked.items():
            if key not in responses:
                running.exchange.events.put_nowait(request)
            elif not request.answer.done():
                request.answer.set_result(responses[key])
        return running


def caller_of(context: Context) -> str:
    return caller_in(request_of(context).scope).name


def request_of(context: Context) -> Request:
    assert context.request is not None, "/mcp is served over HTTP only"
    return context.request


def params_of(context: Context) -> Json:
    """Return the params as they came, with what the client said in its handshake added to `_meta`."""
    params = dict(context.params or {})
    meta = dict(params.get("_meta") or {})
    session = session_in(request_of(context).scope)
    if not is_modern(context.protocol_version):
        meta.pop(types.CLIENT_CAPABILITIES_META_KEY, None)
    if session and session.connection.client_params:
        handshake = session.connection.client_params.model_dump(mode="json", by_alias=True, exclude_none=True)
        meta[types.CLIENT_CAPABILITIES_META_KEY] = handshake["capabilities"]
        meta[types.CLIENT_INFO_META_KEY] = handshake["clientInfo"]
    if session and session.log_level:
        meta[types.LOG_LEVEL_META_KEY] = session.log_level
    return params | {"_meta": meta}


async def notify(context: Context, notification: McpNotification) -> None:
    """Send a notification on the request's own stream."""
    message = types.Notification[Any, str](method=notification.method, params=notification.params)
    await context.session.send_notification(cast(types.ServerNotification, message), context.request_id)


def _exchange_for(context: Context, meta: Json) -> McpRequestChannel:
    session = session_in(request_of(context).scope)
    exchange = McpRequestChannel(meta, client=(caller_of(context), session, scope_of(meta)))
    exchange.log_threshold = meta.get(types.LOG_LEVEL_META_KEY)
    if not is_modern(context.protocol_version) and exchange.log_threshold is None:
        exchange.log_threshold = "debug"  # these clients get every message until they set a level
    if session:
        exchange.notify_later = session.subscriber.put
    return exchange


def _start_asking(context: Context, request: McpInputRequest, events: asyncio.Queue[Any]) -> asyncio.Task[None]:
    async def ask() -> None:
        message = cast(types.ServerRequest, types.Request[Any, str](method=request.method, params=request.params))
        on_its_stream = ServerMessageMetadata(related_request_id=context.request_id)
        try:
            answer = await context.session.send_request(message, RootModel[Json], metadata=on_its_stream)
        except (MCPError, ValidationError) as error:
            if not request.answer.done():
                request.answer.set_exception(error)
        else:
            if not request.answer.done():
                request.answer.set_result(answer.root)

    task = asyncio.create_task(ask())
    task.add_done_callback(lambda _: events.put_nowait(None))
    request.answer.add_done_callback(lambda _: task.cancel())
    return task


async def _in_rounds(work: Work, params: Json, exchange: McpRequestChannel) -> Json:
    """Repeat a request with the answers that its server wants, for a client that does not know `input_required`."""
    answers: Json = {}
    for _ in range(_MAX_ROUNDS):
        result = await work(params | answers, exchange)
        if result.get("resultType") != "input_required":
            return result
        requests = result.get("inputRequests") or {}
        answers = {}
        if requests:
            answers["inputResponses"] = {key: await _ask_client(exchange, request) for key, request in requests.items()}
        else:
            await asyncio.sleep(_POLL_SECONDS)
        if result.get("requestState") is not None:
            answers["requestState"] = result["requestState"]
    raise MCPError(types.INTERNAL_ERROR, f"The server still wanted input after {_MAX_ROUNDS} rounds.")


def _ask_client(exchange: McpRequestChannel, request: Json) -> Awaitable[Json]:
    params = dict(request.get("params") or {})
    if params.get("mode") == "url":
        params.setdefault("elicitationId", uuid.uuid4().hex)  # older versions require one
    return exchange.ask(request["method"], params)
