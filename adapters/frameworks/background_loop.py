"""The thread on which an agent's own process keeps the store, the prefetcher and a config's models."""

import asyncio
import atexit
import logging
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from starlette.types import ASGIApp

from agentspec import assembly
from agentspec.config import Config, load_config
from agentspec.core.errors import SetupError
from agentspec.policies.prefetch.prefetcher import Prefetcher
from agentspec.state.store import Store
from agentspec.telemetry.observer import TelemetryObserver

log = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | None

_FLUSH_SECONDS = 3
_homes: dict[tuple[int, str], "BackgroundLoop"] = {}
_opening = threading.Lock()


class BackgroundLoop:
    def __init__(self, config: Config) -> None:
        self.loop = asyncio.new_event_loop()
        try:
            store = _store_for(config)
            self.catalog = assembly.build_catalog(config, store)
        except BaseException:
            self.loop.close()
            raise
        self.prefetcher: Prefetcher = assembly.build_prefetcher(config, store, self.catalog, self.loop)
        self.observer = TelemetryObserver(store)
        self.app: ASGIApp = assembly.build_embedded_app(store, self.catalog, self.observer)
        self._process = os.getpid()
        threading.Thread(target=self.loop.run_forever, name="agentspec", daemon=True).start()
        atexit.register(self.flush)

    def flush(self) -> None:
        if self._process == os.getpid():
            with suppress(TimeoutError, RuntimeError):  # at exit, no more threads are to be had
                asyncio.run_coroutine_threadsafe(self._flush(), self.loop).result(_FLUSH_SECONDS)

    async def _flush(self) -> None:
        await self.prefetcher.flush()
        await self.catalog.aclose()
        await self.observer.aclose()


class BackgroundLoopHandle:
    """A config, read at once so that a mistake shows early. Its home opens on first use, and again after a fork."""

    def __init__(self, source: ConfigSource) -> None:
        self.config = Config() if source is None else load_config(Path(source).expanduser().absolute())
        self._key = self.config.model_dump_json() + os.fspath(Path(self.config.state_dir).expanduser())

    @property
    def home(self) -> BackgroundLoop:
        if (key := (os.getpid(), self._key)) not in _homes:
            with _opening:
                _homes[key] = _homes.get(key) or BackgroundLoop(self.config)
        return _homes[key]


def _store_for(config: Config) -> Store:
    try:
        return assembly.open_store(config)
    except SetupError as error:
        if config != Config():
            raise
        log.warning("%s What is learned now will be lost at exit.", error)
        return assembly.open_store(Config(state_dir=tempfile.mkdtemp(prefix="agentspec-")))
