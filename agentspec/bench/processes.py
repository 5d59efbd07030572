"""Servers that a benchmark starts on loopback."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from agentspec.core.errors import SetupError

_START_SECONDS = 120


@dataclass(frozen=True, slots=True)
class ServerProcess:
    name: str
    port: int
    process: subprocess.Popen[bytes]
    ready_seconds: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    def stop(self) -> None:
        """Stop the server, and let it finish its work first."""
        self.process.terminate()
        self.process.wait(_START_SECONDS)

    def resident_bytes(self) -> int:
        listing = subprocess.run(["ps", "-o", "rss=", "-p", str(self.process.pid)], capture_output=True, check=True)
        return int(listing.stdout) * 1024


@contextmanager
def started(
    name: str,
    command: list[str],
    folder: Path,
    env: Mapping[str, str] | None = None,
    start_seconds: float = _START_SECONDS,
) -> Iterator[ServerProcess]:
    """Start a server, wait until it accepts connections, and kill it on exit.

    `{port}` in the command stands for a free port.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = folder / f"{name}.log"
    began = time.perf_counter()
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                [word.replace("{port}", str(port)) for word in command],
                cwd=folder,
                stdout=output,
                stderr=output,
                env={**os.environ, "AGENTSPEC_API_KEYS": "", **(env or {})},
            )
        except OSError as error:
            raise SetupError(f"Cannot run {command[0]}: {error.strerror}.") from None
    try:
        while not _accepts(port):
            if process.poll() is not None or time.perf_counter() - began > start_seconds:
                raise SetupError(f"{name} did not start:\n{log.read_text(errors='replace')[-1000:]}")
            time.sleep(0.01)
        yield ServerProcess(name, port, process, time.perf_counter() - began)
    finally:
        process.kill()
        process.wait()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
