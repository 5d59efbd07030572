"""Whether a shell command only reads files in the workspace, and then ends."""

import re

from agentspec.core import limits
from agentspec.core.effects.options import CommandArguments, parse_arguments
from agentspec.core.effects.paths import stays_inside
from agentspec.core.effects.programs import FIND_SWITCHES, FIND_VALUED, PROGRAMS, ReadOnlyProgram
from agentspec.core.effects.scripts import is_jq_selection, is_line_range
from agentspec.core.effects.words import ShellCommand, ShellWord, commands_in

# Pathspec magic can start at the repository's root, and %G runs gpg.
_BEYOND_THE_FOLDER = re.compile(r"^:|%[-+ ]?G")
# Agents take words such as COMPLETE_TASK in the output for a signal, so `echo` may print only what cannot be one.
_SEPARATOR = re.compile(r"[-=*# ]*|(---|===)(?!.*[A-Z]{2})[-=./ A-Za-z\d]*|[-=]{3,} [\w./-]+\.[a-z]+ [-=]*")
_SIGNAL = re.compile(r"[A-Z]{2}_[A-Z]{2}")
_FAILURE_NOTE = re.compile(r"[A-Za-z][a-z\d./]*( [a-z\d./]+)+")


def only_reads(line: str, workspace: str | None) -> bool:
    commands = commands_in(line) if len(line) <= limits.SHELL_CHARACTERS else None
    if commands is None:
        return False
    later_operators = [command.operator for command in commands[1:]]
    reading = [
        command
        for command, next_operator in zip(commands, [*later_operators, ";"], strict=True)
        if next_operator == "|" or not _is_glue(command, workspace)
    ]
    return bool(reading) and all(_reads(command, workspace) for command in reading)


def _is_glue(command: ShellCommand, workspace: str | None) -> bool:
    """Whether it is one of the harmless commands that agents put between their reads."""
    if any(word.globbed for word in command.words):
        return False
    match [word.text for word in command.words]:
        case ["true"]:
            return True
        case ["cd", folder]:
            return _is_folder_inside(folder, workspace)
        case ["echo", *words]:
            text = " ".join(words)
            return bool(_SEPARATOR.fullmatch(text) or (command.operator == "||" and _FAILURE_NOTE.fullmatch(text)))
    return False


def _is_folder_inside(folder: str, workspace: str | None) -> bool:
    # `cd -` and zsh's `cd +1` go back to some earlier folder.
    return bool(folder) and not folder.startswith(("-", "+")) and stays_inside(folder, workspace)


def _reads(command: ShellCommand, workspace: str | None) -> bool:
    name, words = _split_program(command.words, workspace)
    if name == "find":
        return not any(word.globbed for word in words) and _find_reads([word.text for word in words], workspace)
    program = PROGRAMS.get(name)
    if program is None:
        return False
    arguments = parse_arguments([word.text for word in words], program)
    if arguments is None:
        return False
    for glob in (word.text for word in words if word.globbed):
        # A value that turns into several words moves the pattern along, to where a file stands.
        if glob in arguments.values or not _glob_is_safe(glob, program, workspace):
            return False
    files = _files_in(arguments, program)
    if files is None:
        return False
    # jq's filter and git's format can print text of their own, as `echo` does.
    printed = [*arguments.options.get("format", []), *arguments.options.get("pretty", [])]
    if program.operands == "filter and files":
        printed.append(arguments.operands[0])
    if any(_SIGNAL.search(text) for text in printed):
        return False
    searches_folder = name.endswith("grep") and bool(arguments.options.keys() & {"r", "recursive"})
    waits_for_input = "-" in files or (program.reads_input and not files and not searches_folder)
    if waits_for_input and command.operator != "|":
        return False
    # `git blame` takes options after `--` too, and `tail +1f` is an old way to say --follow.
    if any(re.match(r"\+|-.", file) for file in files):
        return False
    # Values count too, since BSD's programs take whatever follows a file for another file. git has REVISION:PATH.
    paths = [*files, *arguments.values]
    if name.startswith("git ") and any(_BEYOND_THE_FOLDER.search(path) for path in paths):
        return False
    return all(stays_inside(piece, workspace) for path in paths for piece in (path, *path.split(":")))


def _split_program(words: list[ShellWord], workspace: str | None) -> tuple[str, list[ShellWord]]:
    """Return the program's name as `PROGRAMS` has it, which for git has the subcommand, and the words after that."""
    first, *rest = words
    if first.text != "git":
        return ("" if " " in first.text else first.text), rest
    while rest:
        match rest:
            case [ShellWord("--no-pager"), *later]:
                rest = later
            case [ShellWord("-C"), ShellWord(folder, globbed=False), *later] if _is_folder_inside(folder, workspace):
                rest = later
            case _:
                return f"git {rest[0].text}", rest[1:]
    return "git", []


def _files_in(arguments: CommandArguments, program: ReadOnlyProgram) -> list[str] | None:
    """Return the operands that name files, or None if the others are not harmless."""
    operands = arguments.operands
    match program.operands:
        case "none":
            return None if operands else []
        case "text":
            return []
        case "line range and files":
            return operands[1:] if operands and is_line_range(operands[0]) else None
        case "filter and files":
            return operands[1:] if operands and is_jq_selection(operands[0]) else None
        case "pattern and files" if not arguments.options.keys() & {"e", "regexp", "files"}:
            return operands[1:]
    return operands


def _glob_is_safe(glob: str, program: ReadOnlyProgram, workspace: str | None) -> bool:
    """Wherever it stands, it may turn into several words, and the later ones are files."""
    if program.harmless and re.match(r"--(in|ex)clude(-dir)?=", glob):
        return True
    # With an ending such as .log, a file's name is no valid option of a program whose values are all numbers.
    is_harmless = program.harmless or (program.numeric_values and bool(re.search(r"\.[a-z]+$", glob)))
    may_be_an_option = glob.startswith("-") if is_harmless else not re.match(r"[\w./]", glob)
    may_go_up = any(re.match(r"\.\.?[*?]", step) for step in glob.split("/"))
    fixed_operands = program.operands in ("line range and files", "none")
    may_be_a_filter = program.operands == "filter and files" and is_jq_selection(glob)
    return not (may_be_an_option or may_go_up or fixed_operands or may_be_a_filter) and stays_inside(glob, workspace)


def _find_reads(arguments: list[str], workspace: str | None) -> bool:
    first = next(
        (at for at, one in enumerate(arguments) if one.startswith("-") or one in FIND_SWITCHES), len(arguments)
    )
    tests = iter(arguments[first:])
    known = all(test in FIND_SWITCHES or (test in FIND_VALUED and next(tests, None) is not None) for test in tests)
    return known and all(stays_inside(path, workspace) for path in arguments[:first])
