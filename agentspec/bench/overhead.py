"""`agentspec bench overhead`: measures what the proxy adds to a request, beside LiteLLM's proxy in the same run."""

import json
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from agentspec.adapters.wire import chat, messages, responses
from agentspec.adapters.wire.protocol import Codec, TargetModel
from agentspec.bench.processes import ServerProcess, started
from agentspec.bench.upstream import CHUNKS, LAST_WORD
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import dumps
from agentspec.core.messages import Message, Text, ToolCall, ToolResult
from agentspec.core.request import Request, Tool

_WARM_UP = 5
# LiteLLM does not start without a key.
_KEY = f"sk-{secrets.token_hex(32)}"
_SOURCE_LINE = '    total = sum(order.price for order in orders if order.state == "paid")\n'


@dataclass(frozen=True, slots=True)
class OverheadBenchCase:
    name: str
    request: Request

    def body(self, codec: Codec) -> bytes:
        written = codec.write_request(self.request, TargetModel("scripted"))
        written.pop("stream_options", None)
        written.pop("include", None)
        return dumps(written | {"stream": self.request.stream})


def measure_overhead(litellm: str | None, rounds: int) -> None:
    console = Console()
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        folder = Path(name)
        upstream = running.enter_context(
            started("upstream", [sys.executable, "-m", "agentspec.bench.upstream", "{port}"], folder)
        )
        proxies = [running.enter_context(started(*launch)) for launch in _proxy_commands(upstream, litellm, folder)]
        ratio_columns = ["ratio"] * (len(proxies) - 1)
        table = Table(
            "request",
            "client",
            "direct",
            *(proxy.name for proxy in proxies),
            *ratio_columns,
            title="Added median latency, ms",
        )
        for case in _cases():
            for codec in (chat.CODEC, messages.CODEC, responses.CODEC):
                print(f"Measuring {case.name}, from {codec.name}", file=sys.stderr)
                case_rounds = max(1, rounds // 4) if case.request.stream else rounds
                direct, added = _added_latency(case, codec, upstream, proxies, case_rounds)
                ratios = [f"{added[0] / peer:.3f}" for peer in added[1:]]
                table.add_row(
                    case.name, codec.name, *(f"{seconds * 1000:.2f}" for seconds in (direct, *added)), *ratios
                )
        console.print(table)
        console.print("The upstream is scripted and speaks Chat Completions, so the other clients are translated.")
        for proxy in proxies:
            memory = proxy.resident_bytes() / 1e6
            console.print(f"{proxy.name}: ready in {proxy.ready_seconds:.2f} s, {memory:.0f} MB resident after the run")


def _proxy_commands(
    upstream: ServerProcess, litellm: str | None, folder: Path
) -> Iterator[tuple[str, list[str], Path, dict[str, str]]]:
    url = f"http://127.0.0.1:{upstream.port}/v1"
    (folder / "agentspec.toml").write_text(f'state_dir = "."\n[models.scripted]\nkind = "openai"\nbase_url = "{url}"\n')
    yield "agentspec", [sys.executable, "-m", "agentspec", "serve", "--port", "{port}"], folder, {}
    if litellm is not None:
        program = shutil.which(litellm)
        if program is None:
            raise SetupError(
                f"{litellm} is not a program. Install 'litellm[proxy]' in a virtual environment of its own."
            )
        # Under "openai/", LiteLLM would take the upstream to speak Responses too.
        model = {
            "model_name": "scripted",
            "litellm_params": {"model": "custom_openai/scripted", "api_base": url, "api_key": "none"},
        }
        (folder / "litellm.yaml").write_text(json.dumps({"model_list": [model]}))
        command = [str(Path(program).absolute()), "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", "{port}"]
        yield "LiteLLM", command, folder, {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": _KEY}


def _cases() -> list[OverheadBenchCase]:
    small = _conversation(1)
    stream = OverheadBenchCase(f"{CHUNKS}-chunk stream", replace(small, stream=True))
    return [OverheadBenchCase("2 KB", small), OverheadBenchCase("200 KB", _conversation(100)), stream]


def _conversation(turns: int) -> Request:
    """Build the request of an agent that has read a file of about 2 KB in each turn."""
    history = [Message("system", (Text("You are a coding agent."),)), Message("user", (Text("Find the bug."),))]
    for turn in range(turns):
        call = ToolCall(f"call_{turn}", "read", f'{{"path":"src/module_{turn}.py"}}')
        history += [Message("assistant", (call,)), Message("tool", (ToolResult(call.id, (Text(_SOURCE_LINE * 23),)),))]
    tool = Tool("read", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}})
    return Request("scripted", tuple(history), tools=(tool,), max_tokens=1000)


def _added_latency(
    case: OverheadBenchCase, codec: Codec, upstream: ServerProcess, proxies: list[ServerProcess], rounds: int
) -> tuple[float, list[float]]:
    """Return the upstream's median latency, and the seconds that each proxy adds to it.

    The servers take turns in every round, so that a slow spell of the machine affects all alike.
    """
    routes = [(upstream, chat.CODEC), *((proxy, codec) for proxy in proxies)]
    with ExitStack() as connections:
        clients = []
        for server, server_codec in routes:
            connection = connections.enter_context(closing(HTTPConnection("127.0.0.1", server.port, timeout=60)))
            clients.append((server, connection, server_codec, case.body(server_codec)))
        samples = [[_time_request(*client) for client in clients] for _ in range(_WARM_UP + rounds)][_WARM_UP:]
    direct, *through = (median(column) for column in zip(*samples, strict=True))
    return direct, [seconds - direct for seconds in through]


def _time_request(server: ServerProcess, connection: HTTPConnection, codec: Codec, body: bytes) -> float:
    began = time.perf_counter()
    connection.request(
        "POST", f"/v1{codec.path}", body, {"content-type": "application/json", "authorization": f"Bearer {_KEY}"}
    )
    response = connection.getresponse()
    reply = response.read()
    seconds = time.perf_counter() - began
    if response.status != 200 or LAST_WORD.encode() not in reply:
        raise SetupError(
            f"{server.name} answered {codec.path} with {response.status}: {reply[-500:].decode(errors='replace')}"
        )
    return seconds
