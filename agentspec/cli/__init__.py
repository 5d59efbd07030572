"""The `agentspec` command. Each command imports what it needs, so that --help is quick and an early Ctrl-C is quiet."""

import argparse
import logging
import sys
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from agentspec.cli.arguments import add_command, count, port
from agentspec.cli.benchmarks import add_benchmarks
from agentspec.core.errors import SetupError

if TYPE_CHECKING:
    from agentspec.config.command_line import Pair

_CLIENTS = ("claude-code", "codex", "langchain", "agents-sdk", "pydantic-ai", "other")
_MODEL_HELP = "as [KIND:]MODEL[@URL]: claude-…, gpt-…, llama@http://host:8080, a Hugging Face id or a folder"


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    _set_up_logging()
    try:
        arguments.run(arguments)
    except SetupError as error:
        print(f"agentspec: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _set_up_logging() -> None:
    """A line for each request goes to standard output, and the rest to standard error."""
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("agentspec").setLevel(logging.INFO)
    requests = logging.getLogger("agentspec.requests")
    requests.addHandler(logging.StreamHandler(sys.stdout))
    requests.propagate = False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agentspec", description="Makes LLM agents faster without changing them.")
    parser.add_argument("--version", action="version", version=version("agentspec-proxy"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = add_command(commands, "serve", _serve, "start the proxy")
    serve.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face id or a folder, to run locally")
    serve.add_argument("--config", type=Path, help="a config file (without MODEL or --weak: agentspec.toml)")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=port, default=8000, help="default: %(default)s; 0 takes any free port")
    _add_pair(serve)

    init = add_command(commands, "init", _init, "write a config in which a weak model drafts for a strong one")
    init.add_argument("--client", choices=_CLIENTS, required=True)
    init.add_argument("--provider", choices=("anthropic", "openai"), help="for the models that are not named")
    _add_pair(init)
    init.add_argument("--output", type=Path, default=Path("agentspec.toml"), help="default: %(default)s")
    init.add_argument("--force", action="store_true", help="replace the file if it exists")

    report = add_command(commands, "report", _report, "show how often drafts were accepted, and what they saved")
    report.add_argument("--config", type=Path, help="the proxy's config (default: agentspec.toml, if there is one)")
    report.add_argument("--days", type=count, default=30, help="how far back, counting today (default: %(default)s)")
    report.add_argument("--json", action="store_true", help="print JSON")

    doctor = add_command(commands, "doctor", _doctor, "check the device, the store, the keys and the upstreams")
    doctor.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face id or a folder, as for serve")
    doctor.add_argument("--config", type=Path, help="the proxy's config (default: agentspec.toml, if there is one)")

    add_benchmarks(
        commands.add_parser("bench", help="measure the proxy").add_subparsers(required=True, metavar="BENCHMARK")
    )
    return parser


def _add_pair(command: argparse.ArgumentParser) -> None:
    command.add_argument("--weak", metavar="MODEL", help=f"the model that drafts, {_MODEL_HELP}")
    command.add_argument("--strong", metavar="MODEL", help="the model that reviews, likewise")
    command.add_argument("--read-only", metavar="TOOL", action="append", default=[], help="a name or glob; repeatable")
    command.add_argument("--shadow", action="store_true", help="only judge a sample of drafts, and use none")


def _pair(arguments: argparse.Namespace, defaults: tuple[str | None, str | None] = (None, None)) -> "Pair | None":
    from agentspec.config.command_line import Pair

    weak, strong = arguments.weak or defaults[0], arguments.strong or defaults[1]
    if weak and strong:
        return Pair(weak, strong, tuple(arguments.read_only), arguments.shadow)
    if weak or strong or arguments.read_only or arguments.shadow:
        raise SetupError("Name both models, with --weak and --strong.")
    return None


def _serve(arguments: argparse.Namespace) -> None:
    from agentspec.assembly import build_app, build_catalog, open_store
    from agentspec.config.command_line import config_for
    from agentspec.server.listener import Listener
    from agentspec.telemetry.export import export_spans

    config = config_for(arguments.model, arguments.config, _pair(arguments))
    listener = Listener(arguments.host, arguments.port)
    store = open_store(config)
    export_spans()
    app = build_app(config, store, build_catalog(config, store))
    print(f"Serving {', '.join(config.models)}\nbase_url = {listener.listen()}/v1", flush=True)
    listener.serve(app)


def _init(arguments: argparse.Namespace) -> None:
    from agentspec.starter import PROVIDERS, write_starter

    if (pair := _pair(arguments, PROVIDERS.get(arguments.provider, (None, None)))) is None:
        raise SetupError("Name a --provider, or two models with --weak and --strong.")
    write_starter(arguments.client, pair, arguments.output, replace=arguments.force)


def _doctor(arguments: argparse.Namespace) -> None:
    from agentspec.config import Config
    from agentspec.config.command_line import DEFAULT_FILE, config_for
    from agentspec.doctor import examine

    configured = arguments.model is not None or arguments.config or DEFAULT_FILE.exists()
    examine(config_for(arguments.model, arguments.config, None) if configured else Config())


def _report(arguments: argparse.Namespace) -> None:
    from agentspec.assembly import open_store
    from agentspec.config import Config, load_config
    from agentspec.config.command_line import DEFAULT_FILE
    from agentspec.telemetry.report import report

    path = arguments.config or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)
    report(open_store(load_config(path) if path else Config()), arguments.days, as_json=arguments.json)
