"""Parses a shell line into commands, if it has only the syntax that runs nothing but what it names.

The grammar is tree-sitter's for bash. No parser agrees with every shell about everything, so a tree is taken only if
each node is of an allowed kind, and each word is spelled in a way that means the same in sh, bash and zsh.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())

_GROUPS = ("program", "list", "pipeline", "redirected_statement")
_OPERATORS = ("&&", "||", "|", ";")
_BARE = re.compile(r"!|(?:[\w@%+=:,./*?-]|(?<=\w)[~^]|\\[()! ])+")
_SPELLINGS = {
    "word": _BARE,
    "number": _BARE,
    "raw_string": re.compile(r"'[^'\n]*'"),
    "string": re.compile(r'"(?:[^"$`!\\\n]|\\[^$`\n])*+\$?"'),
}
_HARMLESS_REDIRECT = re.compile(r"[12&]?>>? */dev/null|2>&1|1?>&2")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\"""")
_NEVER_ALLOWED = re.compile(r"[<$`(){}\[\]#]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class ShellWord:
    text: str
    globbed: bool
    """The shell will replace it with any number of file names."""


@dataclass(frozen=True, slots=True)
class ShellCommand:
    words: list[ShellWord]
    operator: str
    """What joins it to the command before: `&&`, `||`, `|` or `;`."""


class _UnsupportedShellSyntaxError(Exception):
    pass


def commands_in(line: str) -> list[ShellCommand] | None:
    """Return each command of a pipeline or list, or None if the line has any other syntax."""
    # The parser's recovery from an error takes more than linear time, so what can never pass is not given to it.
    if _CONTROL.search(line) or _NEVER_ALLOWED.search(_QUOTED.sub("", line)):
        return None
    source = line.encode()
    root = Parser(_BASH).parse(source).root_node
    if root.has_error:
        return None
    try:
        return _commands(source, root) or None
    except _UnsupportedShellSyntaxError:
        return None


def _commands(source: bytes, root: Node) -> list[ShellCommand]:
    """Read the leaves in order. The text between them is checked too, because the parser skips more than a shell."""
    commands: list[ShellCommand] = []
    operator: str | None = ";"
    end = 0
    for node in _leaves(root):
        gap = source[end : node.start_byte]
        end = node.end_byte
        text = source[node.start_byte : end].decode()
        _require(not gap.strip(b" \n"))
        if operator is None and b"\n" in gap:
            operator = ";"

        if node.type in _OPERATORS:
            _require(operator is None)
            operator = node.type
        elif node.type == "file_redirect":
            _require(operator is None and bool(gap) and bool(_HARMLESS_REDIRECT.fullmatch(text)))
        elif node.type == "command_name":
            _require(operator is not None)
            commands.append(ShellCommand([_word(node.children[0])], operator or ""))
            operator = None
        else:
            _require(operator is None and bool(gap))
            commands[-1].words.append(_word(node))
    _require(operator in (None, ";") and not source[end:].strip(b" \n"))
    return commands


def _leaves(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        node = pending.pop()
        if node.type in _GROUPS or node.type == "command":
            pending += reversed(node.children)
        else:
            yield node


def _word(node: Node) -> ShellWord:
    pieces = node.children if node.type == "concatenation" else [node]
    _require(b"".join(piece.text or b"" for piece in pieces) == node.text)
    globbed = False
    for piece in pieces:
        spelled = (piece.text or b"").decode()
        spelling = _SPELLINGS.get(piece.type)
        _require(spelling is not None and bool(spelling.fullmatch(spelled)))
        if spelling is _BARE and ("*" in spelled or "?" in spelled):
            globbed = True
    whole = (node.text or b"").decode()
    # At the start of a word, zsh replaces =NAME with that program's path.
    _require(not re.match(r"""(''|"")*=""", whole))
    (text,) = shlex.split(whole)
    return ShellWord(text, globbed)


def _require(condition: bool) -> None:
    if not condition:
        raise _UnsupportedShellSyntaxError
