"""`agentspec doctor`: what a config would run on, and whether what it depends on answers. It costs nothing."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from agentspec.assembly import check_local_extra, check_mcp_extra, open_store, read_key, remote_backend
from agentspec.config import Config, LocalModelSettings, McpServerSettings, RemoteModelSettings
from agentspec.core.errors import ApiError, SetupError, suggestion
from agentspec.core.findings import DoctorFinding
from agentspec.policies.registry import check_policies
from agentspec.state.store import StoreUnavailableError

_UPSTREAM_SECONDS = 15


def examine(config: Config) -> None:
    """Raises SetupError if anything failed."""
    logging.getLogger("agentspec.engine.gpu.paths").setLevel(logging.ERROR)  # each path has a line of its own
    checks: dict[str, Callable[[], Iterable[DoctorFinding]]] = {
        "local models": partial(_local, config),
        "state_dir": partial(_state_folder, config),
        "store": partial(_store, config),
    }
    for name, entry in config.models.items():
        if isinstance(entry, RemoteModelSettings):
            checks[f"models.{name}"] = partial(_upstream, name, entry)
    checks |= {f"mcp.{name}": partial(_mcp_server, name, server) for name, server in config.mcp.items()}
    checks["policies"] = partial(_policies, config)

    failures = 0
    for subject, check in checks.items():
        for finding in _guarded(subject, check):
            failures += finding.state == "FAIL"
            # An upstream's words may be in it.
            text = "".join(letter if letter.isprintable() else " " for letter in finding.text)
            print(f"{finding.state:4}  {finding.subject}: {text}", flush=True)
    if not config.models:
        print("No models were checked. Give a MODEL or --config, or write agentspec.toml.")
    if failures:
        raise SetupError(f"{failures} check{'s' * (failures > 1)} failed.")


def _guarded(subject: str, check: Callable[[], Iterable[DoctorFinding]]) -> Iterator[DoctorFinding]:
    try:
        yield from check()
    except (SetupError, StoreUnavailableError, OSError) as error:
        yield DoctorFinding("FAIL", subject, str(error))


def _local(config: Config) -> Iterator[DoctorFinding]:
    entries = {name: entry for name, entry in config.models.items() if isinstance(entry, LocalModelSettings)}
    if config.models and not entries:
        return
    try:
        check_local_extra()
    except SetupError as error:
        yield DoctorFinding("FAIL" if entries else "note", "local models", str(error))
        return
    from agentspec.adapters.backends.local.diagnosis import examine_device, examine_models

    yield from examine_device()
    yield from examine_models(entries)


def _mcp_server(name: str, server: McpServerSettings) -> Iterator[DoctorFinding]:
    check_mcp_extra()
    from agentspec.adapters.frameworks.mcp.upstream import McpUpstream

    McpUpstream(name, server)  # for its checks
    yield DoctorFinding("ok", f"mcp.{name}", "its settings are usable. It was not started or asked.")


def _policies(config: Config) -> list[DoctorFinding]:
    check_policies(config)
    return []


def _state_folder(config: Config) -> Iterator[DoctorFinding]:
    folder = Path(config.state_dir).expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"{folder} cannot be written ({error.strerror}).") from None
    yield DoctorFinding("ok", "state_dir", f"{folder} can be written")


def _store(config: Config) -> Iterator[DoctorFinding]:
    async def round_trip() -> None:
        async with aclosing(open_store(config)) as store:
            await store.put("", "doctor", {"probe": {}})
            await store.get("", "doctor", ["probe"])

    asyncio.run(round_trip())
    address = urlsplit(config.redis_url or "")
    place = f"Redis at {address.netloc.rpartition('@')[2] or address.path}" if config.redis_url else "SQLite"
    yield DoctorFinding("ok", "store", f"{place} takes a write and a read")


def _upstream(name: str, entry: RemoteModelSettings) -> Iterator[DoctorFinding]:
    async def listed() -> list[str] | None:
        async with aclosing(remote_backend(name, entry)) as backend, asyncio.timeout(_UPSTREAM_SECONDS):
            return await backend.list_models()

    subject = f"models.{name}"
    host = urlsplit(entry.url).netloc.rpartition("@")[2]
    if entry.api_key_from_caller:
        yield DoctorFinding("note", subject, f"it uses each caller's key, so {host} was not asked.")
        return
    key = f"the key in {entry.api_key_env}" if read_key(name, entry) else "no key"
    try:
        models = asyncio.run(listed())
    except TimeoutError:
        raise SetupError(f"{host} did not answer within {_UPSTREAM_SECONDS} s.") from None
    except ApiError as error:
        refused = f"{host} refuses a request with {key}: " * (error.status in (401, 403))
        raise SetupError(refused + error.message[:300]) from None
    if models is None:
        yield DoctorFinding(
            "note", subject, f"{host} answers, but lists no models. So base_url and the key are unchecked."
        )
        return
    yield DoctorFinding("ok", subject, f"{host} answers a request with {key}")
    wanted = entry.model or name
    if wanted not in models and (entry.model or not set(name) & set("*?[")):
        yield DoctorFinding(
            "note", subject, f"{wanted!r} is not among the models that it lists. {suggestion(wanted, models)}"
        )
