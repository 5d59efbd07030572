"""The `agentspec` command. Each command imports what it needs, so that --help is quick and an early Ctrl-C is quiet."""

import argparse
import gc
import logging
import sys
from importlib.metadata import version
from pathlib import Path

from agentspec.cli.arguments import add_command, add_weak_strong_flags, confirm, count, port
from agentspec.cli.benchmarks import add_benchmarks, with_benchmark_named
from agentspec.cli.estimating import add_estimate
from agentspec.core.errors import SetupError

_CLIENTS = ("claude-code", "codex", "mini-swe-agent", "langchain", "langgraph", "agents-sdk", "pydantic-ai", "other")


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(with_benchmark_named(sys.argv[1:] if argv is None else argv))
    _set_up_logging()
    gc.set_threshold(200_000)  # collections would take a quarter of the time to import torch
    try:
        arguments.run(arguments)
    except SetupError as error:
        print(f"agentspec: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _set_up_logging() -> None:
    """Send the line for each request to standard output, and all other logs to standard error."""
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("agentspec").setLevel(logging.INFO)
    requests = logging.getLogger("agentspec.requests")
    requests.addHandler(logging.StreamHandler(sys.stdout))
    requests.propagate = False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agentspec", description="Makes LLM agents faster without changing them.")
    parser.add_argument("--version", action="version", version=version("agentspec-proxy"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    add_estimate(commands)

    serve = add_command(commands, "serve", _serve, "start the proxy")
    serve.add_argument(
        "model", nargs="?", metavar="MODEL", help="a Hugging Face id, a folder or a GGUF, to run locally"
    )
    serve.add_argument("--config", type=Path, help="a config file (without MODEL or --weak: agentspec.toml)")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=port, default=8000, help="default: %(default)s; 0 takes any free port")
    serve.add_argument("--record", type=Path, metavar="FILE", help="append every turn, in full, for `agentspec bench`")
    serve.add_argument("--log-format", choices=("text", "json"), default="text", help="default: %(default)s")
    serve.add_argument("--workers", type=count, default=1, help="processes, for remote models (default: %(default)s)")
    serve.add_argument("--allow-no-keys", action="store_true", help="serve other hosts without AGENTSPEC_API_KEYS")
    add_weak_strong_flags(serve)

    init = add_command(commands, "init", _init, "write a config in which a weak model drafts for a strong one")
    init.add_argument("--client", choices=_CLIENTS, required=True)
    add_weak_strong_flags(init)
    init.add_argument("--output", type=Path, default=Path("agentspec.toml"), help="default: %(default)s")
    init.add_argument("--force", action="store_true", help="replace the file if it exists")

    report = add_command(
        commands, "report", _report, "show how often drafts were accepted, what they saved, and why caches missed"
    )
    report.add_argument("--config", type=Path, help="the proxy's config (default: agentspec.toml, if there is one)")
    report.add_argument("--days", type=count, default=30, help="how far back, counting today (default: %(default)s)")
    report.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument(
        "--disagreements", action="store_true", help="show rejected drafts beside what the strong model did"
    )

    statusline = add_command(commands, "statusline", _statusline, "print a conversation's saving, for a status line")
    statusline.add_argument("--config", type=Path, help="the proxy's config (default: agentspec.toml, if there is one)")

    doctor = add_command(commands, "doctor", _doctor, "check the device, the store, the keys and the upstreams")
    doctor.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face id, a folder or a GGUF, as for serve")
    doctor.add_argument("--config", type=Path, help="the proxy's config (default: agentspec.toml, if there is one)")
    doctor.add_argument("--measure", action="store_true", help="time both models, and say what the pair can give")
    doctor.add_argument(
        "--prompt-tokens",
        type=count,
        metavar="N",
        help="the size of the timed request (default: 90000 for Claude Code and Codex, else 8000)",
    )
    doctor.add_argument("--strong-model", metavar="NAME", help="the model to time, if the strong entry names none")
    doctor.add_argument("--yes", action="store_true", help="do not ask before --measure spends money")

    clear = add_command(commands, "clear", _clear, "remove everything that the proxy has stored")
    clear.add_argument("--config", type=Path, help="the proxy's config (default: agentspec.toml, if there is one)")
    clear.add_argument("--yes", action="store_true", help="do not ask")

    add_benchmarks(
        commands.add_parser("bench", help="measure the proxy").add_subparsers(required=True, metavar="BENCHMARK")
    )
    return parser


def _serve(arguments: argparse.Namespace) -> None:
    from agentspec.cli.serving import serve

    serve(arguments)


def _init(arguments: argparse.Namespace) -> None:
    from agentspec.starter.config_file import write_starter
    from agentspec.starter.models import StarterFlags

    read_only = tuple(arguments.read_only)
    flags = StarterFlags(
        arguments.client, arguments.provider, arguments.weak, arguments.strong, read_only, arguments.shadow
    )
    ask = confirm if sys.stdin and sys.stdin.isatty() else None
    write_starter(flags, arguments.output, ask, replace=arguments.force)


def _doctor(arguments: argparse.Namespace) -> None:
    from agentspec.config import Config
    from agentspec.config.command_line import DEFAULT_FILE, config_for
    from agentspec.doctor import examine

    configured = arguments.model is not None or arguments.config or DEFAULT_FILE.exists()
    config = config_for(arguments.model, arguments.config, None) if configured else Config()
    if not arguments.measure and (arguments.prompt_tokens or arguments.strong_model):
        raise SetupError("--prompt-tokens and --strong-model go with --measure.")
    examine(config)
    if arguments.measure:
        from agentspec.bench.pair.run import measure_pair

        measure_pair(
            config, arguments.prompt_tokens, arguments.strong_model, lambda question: arguments.yes or confirm(question)
        )


def _report(arguments: argparse.Namespace) -> None:
    from agentspec.config.command_line import config_if_any
    from agentspec.config.store import open_store
    from agentspec.telemetry.disagreement_report import report_disagreements
    from agentspec.telemetry.report import report

    show = report_disagreements if arguments.disagreements else report
    show(open_store(config_if_any(arguments.config)), arguments.days, as_json=arguments.json)


def _statusline(arguments: argparse.Namespace) -> None:
    from agentspec.config.command_line import config_if_any
    from agentspec.config.store import open_store
    from agentspec.telemetry.statusline import conversation_in, status_line

    conversation = conversation_in(b"" if sys.stdin.isatty() else sys.stdin.buffer.read())
    print(status_line(open_store(config_if_any(arguments.config)), conversation))


def _clear(arguments: argparse.Namespace) -> None:
    from agentspec.config.command_line import config_if_any
    from agentspec.state.clearing import clear_folder, clear_redis

    config = config_if_any(arguments.config)
    folder = Path(config.state_dir).expanduser().absolute()
    places = f"{folder} and in Redis" if config.redis_url else str(folder)
    if not (arguments.yes or confirm(f"Remove all stored conversations, KV, packed weights and figures in {places}?")):
        raise SetupError("Nothing was removed. Answer y, or pass --yes.")
    clear_folder(folder)
    if config.redis_url:
        clear_redis(config.redis_url)
    print(f"Cleared the state in {places}. A running proxy keeps what it has in memory until it stops.")
