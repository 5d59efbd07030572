"""Tracks which client wants which change notifications, and holds the subscriptions at the servers that feed them."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import anyio
from mcp import MCPError, types

from agentspec.adapters.frameworks.mcp.connection import McpConnection, OnNotification
from agentspec.adapters.frameworks.mcp.exchange import McpNotification
from agentspec.adapters.frameworks.mcp.meta import stable_meta
from agentspec.adapters.frameworks.mcp.resources import McpResourceLocation
from agentspec.adapters.frameworks.mcp.upstream import McpUpstream
from agentspec.core.jsontext import Json, dumps

LIST_CHANGES = {
    "toolsListChanged": "notifications/tools/list_changed",
    "promptsListChanged": "notifications/prompts/list_changed",
    "resourcesListChanged": "notifications/resources/list_changed",
}
"""Maps the flags of `subscriptions/listen` to the notifications that they ask for."""
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"

_UPDATED = "notifications/resources/updated"
_MAX_BACKLOG = 1000
_RETRY_SECONDS = 1
_UNSUBSCRIBE_SECONDS = 2


class McpSubscriber:
    """One client's stream of notifications. Those that it has not read yet are not repeated."""

    def __init__(self, list_changes: Collection[str]) -> None:
        self.list_changes = list_changes
        self.subscriptions: dict[str, list[_McpResourceSubscription]] = {}
        self._backlog: dict[bytes, McpNotification] = {}
        self._wakeup = asyncio.Event()
        self._is_ended = False

    def put(self, notification: McpNotification) -> None:
        if len(self._backlog) < _MAX_BACKLOG:
            self._backlog[dumps([notification.method, notification.params])] = notification
            self._wakeup.set()

    def end(self) -> None:
        self._is_ended = True
        self._wakeup.set()

    def __aiter__(self) -> "McpSubscriber":
        return self

    async def __anext__(self) -> McpNotification:
        while not self._backlog:
            if self._is_ended:
                raise StopAsyncIteration
            self._wakeup.clear()
            await self._wakeup.wait()
        return self._backlog.pop(next(iter(self._backlog)))


@dataclass(eq=False)
class _McpResourceSubscription:
    """One client's subscription to one resource at one server."""

    server: McpUpstream
    location: McpResourceLocation
    subscriber: McpSubscriber
    task: asyncio.Task[None] | None = None

    def see(self, change: McpNotification) -> None:
        uri = change.params.get("uri")
        # A server may report on a part of the resource.
        parts = tuple(self.location.uri.rstrip("/") + mark for mark in "/#?")
        if change.method == _UPDATED and isinstance(uri, str) and (uri == self.location.uri or uri.startswith(parts)):
            self.subscriber.put(McpNotification(_UPDATED, change.params | {"uri": self.location.prefix + uri}))


class McpSubscriptionManager:
    def __init__(self, servers: Sequence[McpUpstream]) -> None:
        self._subscribers: set[McpSubscriber] = set()
        self._subscriptions: set[_McpResourceSubscription] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        for server in servers:
            server.on_change.append(self._on_change)
            server.while_connected.append(_listen_for_list_changes)

    def add(self, subscriber: McpSubscriber) -> None:
        self._subscribers.add(subscriber)

    def remove(self, subscriber: McpSubscriber) -> None:
        self._subscribers.discard(subscriber)
        for uri in list(subscriber.subscriptions):
            self.unsubscribe(subscriber, uri)

    def publish(self, list_change: McpNotification) -> None:
        for subscriber in self._subscribers:
            if list_change.method in subscriber.list_changes:
                subscriber.put(list_change)

    def end_all(self) -> None:
        for subscriber in self._subscribers:
            subscriber.end()

    async def subscribe(self, subscriber: McpSubscriber, location: McpResourceLocation, meta: Json) -> Json:
        """Return a server's result once it has accepted. Raises MCPError if none does."""
        uri = location.prefix + location.uri
        outdated = subscriber.subscriptions.get(uri, [])
        subscriptions = [_McpResourceSubscription(server, location, subscriber) for server in location.servers]
        subscriber.subscriptions[uri] = subscriptions
        self._subscriptions.update(subscriptions)
        self._stop(outdated)
        outcomes = await asyncio.gather(
            *(self._start(subscription, meta) for subscription in subscriptions), return_exceptions=True
        )
        refused = [
            subscription
            for subscription, outcome in zip(subscriptions, outcomes, strict=True)
            if not isinstance(outcome, dict)
        ]
        self._stop(refused)
        for outcome in outcomes:
            if isinstance(outcome, dict):
                return outcome
        subscriber.subscriptions.pop(uri, None)
        if outcomes and isinstance(outcomes[0], MCPError):
            raise outcomes[0]
        raise MCPError(types.INVALID_PARAMS, f"No server answered a subscription to {uri!r}.")

    def unsubscribe(self, subscriber: McpSubscriber, uri: str) -> None:
        self._stop(subscriber.subscriptions.pop(uri, []))

    def _stop(self, subscriptions: list[_McpResourceSubscription]) -> None:
        for subscription in subscriptions:
            if subscription in self._subscriptions and subscription.task:
                subscription.task.cancel()
            self._subscriptions.discard(subscription)

    async def _start(self, subscription: _McpResourceSubscription, meta: Json) -> Json:
        accepted: asyncio.Future[Json] = asyncio.Future()
        subscription.task = asyncio.create_task(self._hold(subscription, stable_meta(meta), accepted))
        self._tasks.add(subscription.task)
        subscription.task.add_done_callback(self._tasks.discard)
        return await asyncio.wait_for(accepted, subscription.server.settings.wait_seconds)

    async def _hold(self, subscription: _McpResourceSubscription, meta: Json, accepted: asyncio.Future[Json]) -> None:
        """Hold the subscription until cancelled, and make it again on each new connection."""

        def on_accepted(result: Json) -> None:
            if accepted.done():  # it may have changed while there was no subscription
                subscription.see(McpNotification(_UPDATED, {"uri": subscription.location.uri}))
            else:
                accepted.set_result(result)

        while True:
            try:
                connection = subscription.server.connection
                if connection is None and not accepted.done():
                    connection = await subscription.server.connected()
                if connection and connection.is_modern:
                    await _hold_by_listening(subscription, connection, meta, on_accepted)
                elif connection:
                    await self._hold_by_subscribing(subscription, connection, meta, on_accepted)
            except MCPError as error:
                if not accepted.done():
                    accepted.set_exception(error)
                    return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _hold_by_subscribing(
        self,
        subscription: _McpResourceSubscription,
        connection: McpConnection,
        meta: Json,
        on_accepted: Callable[[Json], None],
    ) -> None:
        params = {"uri": subscription.location.uri, "_meta": meta}
        on_accepted(await connection.request("resources/subscribe", params))
        try:
            await connection.closed.wait()
        finally:
            # The server knows of one subscription, however many clients share it.
            others = (
                other
                for other in self._subscriptions
                if other is not subscription and other.server is subscription.server
            )
            if not any(other.location.uri == subscription.location.uri for other in others):
                with suppress(MCPError), anyio.move_on_after(_UNSUBSCRIBE_SECONDS):
                    await connection.request("resources/unsubscribe", params)

    def _on_change(self, server: McpUpstream, change: McpNotification) -> None:
        for subscription in self._subscriptions:
            if subscription.server is server:
                subscription.see(change)


async def _hold_by_listening(
    subscription: _McpResourceSubscription, connection: McpConnection, meta: Json, on_accepted: Callable[[Json], None]
) -> None:
    def on_stream(notification: McpNotification) -> None:
        match notification:
            case McpNotification(method, {"notifications": {"resourceSubscriptions": [_, *_]}}) if (
                method == ACKNOWLEDGED
            ):
                on_accepted({})
            case _:
                subscription.see(notification)

    await _listen(connection, {"resourceSubscriptions": [subscription.location.uri]}, meta, on_stream)


async def _listen_for_list_changes(server: McpUpstream, connection: McpConnection) -> None:
    """Keep a stream open for a server's list changes.

    Since 2026-07-28 a server tells of changes only on a stream that was opened for them.
    """
    capabilities = connection.profile.capabilities.values()
    if not connection.is_modern or not any(capability.get("listChanged") for capability in capabilities):
        return
    backoff = _RETRY_SECONDS
    while True:
        with suppress(MCPError):
            await _listen(connection, dict.fromkeys(LIST_CHANGES, True), {}, server.announce)
        await asyncio.sleep(backoff)
        backoff = min(2 * backoff, 60)


async def _listen(connection: McpConnection, wanted: Json, meta: Json, on_stream: OnNotification) -> None:
    await connection.request("subscriptions/listen", {"notifications": wanted, "_meta": meta}, on_stream=on_stream)
