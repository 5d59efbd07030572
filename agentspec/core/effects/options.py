"""Sorts a command's arguments into options and operands, as the program itself would."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from agentspec.core.effects.programs import ReadOnlyProgram


@dataclass(slots=True)
class CommandArguments:
    options: dict[str, list[str]] = field(default_factory=dict)
    """The values of each option that was given."""
    operands: list[str] = field(default_factory=list)

    @property
    def values(self) -> list[str]:
        return [value for given in self.options.values() for value in given]


class _UnknownShellOptionError(Exception):
    pass


def parse_arguments(words: list[str], program: ReadOnlyProgram) -> CommandArguments | None:
    """Return None if there is an option, or a value of one, that is not known to be harmless."""
    arguments = CommandArguments()
    rest = iter(words)
    try:
        for word in rest:
            if word == "--":
                arguments.operands += rest
            elif word.startswith("--"):
                _read_long_option(word, rest, program, arguments)
            elif word.startswith("-") and word != "-":
                _read_letters(word, rest, program, arguments)
            else:
                arguments.operands.append(word)
    except _UnknownShellOptionError:
        return None
    if program.numeric_values and not all(re.fullmatch(r"[-+]?\d+[kKM]?", value) for value in arguments.values):
        return None
    return arguments


def _read_long_option(word: str, rest: Iterator[str], program: ReadOnlyProgram, arguments: CommandArguments) -> None:
    name, equals, value = word[2:].partition("=")
    known = program.long.split()
    if name not in known and f"{name}=" not in known:
        raise _UnknownShellOptionError
    if not equals and name not in known:
        value = _next_value(rest)
    arguments.options.setdefault(name, []).append(value)


def _read_letters(word: str, rest: Iterator[str], program: ReadOnlyProgram, arguments: CommandArguments) -> None:
    if program.counts and word[1:].isdecimal():
        return
    letters = word[1:].lstrip(program.switches)
    for switch in word[1 : len(word) - len(letters)]:
        arguments.options.setdefault(switch, [])
    if not letters:
        return
    if letters[0] not in program.valued:
        raise _UnknownShellOptionError
    arguments.options.setdefault(letters[0], []).append(letters[1:] or _next_value(rest))


def _next_value(rest: Iterator[str]) -> str:
    """Take a value that does not look like an option: where a value may be left out, it would be one."""
    value = next(rest, "-")
    if value.startswith("-"):
        raise _UnknownShellOptionError
    return value
