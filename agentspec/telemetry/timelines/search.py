"""Chooses the index that a question is put to, so that nobody waits while a long log is being indexed."""

import asyncio

from agentspec.state.store import Store
from agentspec.telemetry.timelines.index import TimelineIndex

_LATEST_PAGES = 20


class TimelineSearch:
    def __init__(self, store: Store) -> None:
        self._whole = TimelineIndex(store)
        self._latest = TimelineIndex(store, _LATEST_PAGES)
        self._catching_up: asyncio.Task[None] | None = None

    async def quick_index(self) -> TimelineIndex:
        """Return the whole index if it is up to date or nearly so, and otherwise one of the latest requests."""
        if await self._whole.pages_behind() <= _LATEST_PAGES:
            return await self.whole_index()
        self.catch_up_soon()
        await self._latest.catch_up()
        return self._latest

    async def whole_index(self) -> TimelineIndex:
        await asyncio.shield(self.catch_up_soon())
        return self._whole

    def catch_up_soon(self) -> asyncio.Task[None]:
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = asyncio.create_task(self._whole.catch_up())
            # If the store is down and nobody waits for this, the next question will meet the same error.
            self._catching_up.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._catching_up

    async def aclose(self) -> None:
        await self._whole.aclose()
        await self._latest.aclose()
