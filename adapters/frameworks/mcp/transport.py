"""Opens the streams to one server, by starting its process or connecting to its address."""

import logging
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from agentspec.config import McpServerSettings
from agentspec.core.errors import SetupError

_MAX_EVENT_BYTES = 64 * 2**20

# It logs a traceback for each stray line, and does not say which server wrote it.
logging.getLogger("mcp.client.stdio").addFilter(lambda record: "Failed to parse" not in str(record.msg))


class McpTransport:
    def __init__(self, name: str, settings: McpServerSettings) -> None:
        """Check the settings, and raise SetupError if they cannot work."""
        self._settings = settings
        variables = filter(None, (*settings.pass_env, settings.api_key_env))
        self._secrets = {variable: os.environ.get(variable, "").strip() for variable in variables}
        unset = [variable for variable, value in self._secrets.items() if not value]
        if unset:
            raise SetupError(f"[mcp.{name}] needs {unset[0]}, which is not set. Export it first.")
        if settings.command and not Path(settings.cwd or ".").is_dir():
            raise SetupError(f"[mcp.{name}] is to run in {settings.cwd}, which is not a folder.")
        self._command = settings.command and _find_program(name, settings.command, settings)
        self._last_status = 200

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        settings = self._settings
        if self._command:
            env = settings.env | self._secrets
            process = StdioServerParameters(command=self._command, args=settings.args, env=env, cwd=settings.cwd)
            async with stdio_client(process) as streams:
                yield streams
            return
        self._last_status = 200
        http = httpx2.AsyncClient(timeout=httpx2.Timeout(30, read=None), limits=httpx2.Limits(max_connections=None))
        http.event_hooks["response"].append(self._note_status)
        if settings.api_key_env:
            http.headers["authorization"] = f"Bearer {self._secrets[settings.api_key_env]}"
        transport = streamable_http_client(settings.url or "", http_client=http, max_sse_event_size=_MAX_EVENT_BYTES)
        async with http, transport as streams:
            yield streams

    def explain(self, error: BaseException) -> str:
        """Return why a connection failed, in one line that holds no secret."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._command and isinstance(error, ConnectionClosedError):
            return "its process ended"
        text = str(error) or type(error).__name__
        if self._last_status >= 400:
            text = f"it answered HTTP {self._last_status}: {text}"
        for secret in self._secrets.values():
            text = text.replace(repr(secret)[1:-1], "[key]")
        return " ".join(text.split())[:300]

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._last_status = response.status_code


def _find_program(name: str, command: str, settings: McpServerSettings) -> str:
    wanted: str | Path = command
    if "/" in command:
        wanted = Path(settings.cwd or ".") / Path(command).expanduser()
    found = shutil.which(wanted, path=settings.env.get("PATH"))
    if found is None:
        hint = " Put its arguments under args." if " " in command else ""
        raise SetupError(f"[mcp.{name}] runs {command!r}, and there is no such program.{hint}")
    return os.fspath(found)
