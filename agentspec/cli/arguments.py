"""Flags, argument types and prompts that several commands share."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from agentspec.core.errors import SetupError

if TYPE_CHECKING:
    from agentspec.config.command_line import WeakStrongFlags

_LARGEST_MULTIPLE = 1000
_MODEL_HELP = (
    "as [KIND:]MODEL[@URL]: claude-…, gpt-…, cerebras:…, groq:…, llama@http://host:8080, a Hugging Face id or a path"
)


def add_command(commands: Any, name: str, run: object, purpose: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
    command.set_defaults(run=run)
    return command


def add_weak_strong_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--weak", metavar="MODEL", help=f"the model that drafts, {_MODEL_HELP}")
    command.add_argument(
        "--strong", metavar="MODEL", help="the model that reviews, likewise (default: the one that the client asks for)"
    )
    command.add_argument("--provider", choices=("anthropic", "openai"), help="for the models that are not named")
    command.add_argument("--read-only", metavar="TOOL", action="append", default=[], help="a name or glob; repeatable")
    command.add_argument("--shadow", action="store_true", help="only judge a sample of drafts, and use none")


def read_weak_strong_flags(arguments: argparse.Namespace) -> "WeakStrongFlags | None":
    from agentspec.config.command_line import WeakStrongFlags

    read_only = tuple(arguments.read_only)
    if arguments.weak:
        return WeakStrongFlags(arguments.weak, arguments.strong, read_only, arguments.shadow, arguments.provider)
    if arguments.strong or arguments.provider or read_only or arguments.shadow:
        raise SetupError("Name the model that drafts, with --weak.")
    return None


def confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def share(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return float(text)


def multiple(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= _LARGEST_MULTIPLE):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {_LARGEST_MULTIPLE}")
    return float(text)


def speed(text: str) -> float:
    if multiple(text) < 1 / _LARGEST_MULTIPLE:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number from {1 / _LARGEST_MULTIPLE} to {_LARGEST_MULTIPLE}"
        )
    return float(text)
