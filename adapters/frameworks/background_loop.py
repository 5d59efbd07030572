"""Runs the store, the prefetcher and a config's models on a background thread of the agent's own process."""

import asyncio
import atexit
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from starlette.types import ASGIApp

from agentspec import assembly
from agentspec.adapters.frameworks.summary import summary_of
from agentspec.adapters.wire.next_request import NextRequestPredictor
from agentspec.config import Config, load_config
from agentspec.config.store import open_store
from agentspec.core.errors import SetupError
from agentspec.policies.lookahead.planner import AheadPlanner
from agentspec.policies.prefetch.prefetcher import Prefetcher
from agentspec.state.store import Store
from agentspec.telemetry.observer import TelemetryObserver

log = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | None

_FLUSH_SECONDS = 3
_loops: dict[tuple[int, str], "BackgroundLoop"] = {}
_loops_lock = threading.Lock()


class BackgroundLoop:
    """An event loop on a daemon thread, with the prefetcher and the embedded proxy app that live on it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.loop = asyncio.new_event_loop()
        try:
            store = _store_for(config)
            self.catalog = assembly.build_catalog(config, store)
        except BaseException:
            self.loop.close()
            raise
        self.prefetcher: Prefetcher = assembly.build_prefetcher(config, store, self.catalog, self.loop)
        self.ahead_planner = AheadPlanner(config.prefetch, store)
        self.predictors: dict[Hashable, NextRequestPredictor] = {}
        self.observed_agents: set[str] = set()
        """The names of the agents of which a model request has been seen."""
        self.observer = TelemetryObserver(store, loop=self.loop)
        self.app: ASGIApp = assembly.build_embedded_app(store, self.catalog, self.observer)
        self._process = os.getpid()
        threading.Thread(target=self.loop.run_forever, name="agentspec", daemon=True).start()
        atexit.register(self.flush)

    def flush(self) -> None:
        if self._process == os.getpid():
            with suppress(TimeoutError, RuntimeError):  # at exit, no more threads can be started
                asyncio.run_coroutine_threadsafe(self._flush(), self.loop).result(_FLUSH_SECONDS)

    async def _flush(self) -> None:
        await self.prefetcher.flush()
        await self.ahead_planner.aclose()
        await self.catalog.aclose()
        await self.observer.aclose()


class BackgroundLoopHandle:
    """Gives access to a config's background loop. The config is read at once, so that a mistake shows early."""

    def __init__(self, source: ConfigSource) -> None:
        self.config = Config() if source is None else load_config(Path(source).expanduser().absolute())
        self._key = self.config.model_dump_json() + os.fspath(Path(self.config.state_dir).expanduser())

    @property
    def background(self) -> BackgroundLoop:
        """The background loop. It starts on first use, and again after a fork."""
        key = (os.getpid(), self._key)
        if key not in _loops:
            with _loops_lock:
                if key not in _loops:
                    _loops[key] = BackgroundLoop(self.config)
        return _loops[key]


@atexit.register  # before any loop's flush is registered, so that it runs after all of them
def _print_summary() -> None:
    own = [background for (process, _), background in _loops.items() if process == os.getpid()]
    summary = summary_of([background.prefetcher.gains for background in own if background.config.prefetch.summary])
    if summary and sys.stderr:
        with suppress(OSError, ValueError):  # standard error has been closed
            print(summary, file=sys.stderr)


def _store_for(config: Config) -> Store:
    try:
        return open_store(config)
    except SetupError as error:
        if config != Config():
            raise
        log.warning("%s What is learned now will be lost at exit.", error)
        return open_store(Config(state_dir=tempfile.mkdtemp(prefix="agentspec-")))
