"""Works out a format that has no row in `formats.py`, from calls that a template has written."""

import re
from itertools import takewhile

from agentspec.adapters.backends.local.formats import NAME, ToolCallFormat
from agentspec.adapters.backends.local.notations import JsonNotation, Notation, TagNotation, markers_in, to_json

TOOL = "lookup"
ARGUMENTS = {"key": "ProbeCall", "more": "ProbeOther"}

_PIECE = re.compile(r"<[^<>]*>?|\[[^\[\]\s]+\]|.", re.DOTALL)
_OBJECT = re.compile(rf'\{{"name": "{TOOL}", "(arguments|parameters)": ')


def inferred_format(one: str, two: str) -> ToolCallFormat | None:
    """Return the format of a reply with one call to `TOOL` with `ARGUMENTS`, and of one with that call twice.

    None unless it begins with a marker, has its arguments as JSON or between tags, and gives these very texts.
    """
    notation = JsonNotation() if to_json(ARGUMENTS) in one else _tags(one)
    if notation is None or TOOL not in one:
        return None
    arguments = notation.write(ARGUMENTS)
    before, _, after = one.partition(arguments)
    between = two.partition(arguments)[2].rpartition(arguments)[0]
    form = _layout(before, between, after, notation)
    call = (TOOL, ARGUMENTS)
    if not (markers_in(form.opening) and form.write([call]) == one and NAME in form.heads[0]):
        return None
    # A template may write only a turn's first call.
    return form if two in (one, "", form.write([call, call])) else None


def _layout(before: str, between: str, after: str, notation: Notation) -> ToolCallFormat:
    """The texts are those around and between two calls' arguments."""
    listed = TOOL in between and not (between.startswith(after) and between.endswith(before))
    whole_object = _OBJECT.search(before)
    if whole_object:
        head = whole_object[0]
        tail = "}"
    elif listed:
        head = _common_end(before, between)
        tail = _common_start(after, between.removesuffix(head))
    else:
        head = before[before.find(TOOL) :]
        tail = after
    lead_in = before.removesuffix(head)
    return ToolCallFormat(
        "inferred",
        template_mark="",
        opening=next(iter(_PIECE.findall(lead_in)), ""),
        lead_in=lead_in,
        heads=(head.replace(TOOL, NAME),),
        tail=tail,
        lead_out=after.removeprefix(tail),
        separator=between.removeprefix(tail).removesuffix(head) if listed else None,
        gap="" if listed else between.removeprefix(after).removesuffix(before),
        notation=notation,
    )


def _tags(text: str) -> TagNotation | None:
    (first_key, first_value), (second_key, _) = ARGUMENTS.items()
    found = re.search(rf"(<[^<]*>|<[^<>]*){first_key}([^\w].*?){first_value}(.+?)\1{second_key}", text, re.DOTALL)
    if found is None:
        return None
    before_key, after_key, after_value = found.groups()
    padding = "\n" if after_key.endswith("\n") and after_value.startswith("\n") else ""
    if not (after_key.strip() and after_value.strip()):
        return None
    return TagNotation(before_key, after_key.removesuffix(padding), after_value.removeprefix(padding), padding)


def _common_start(first: str, second: str) -> str:
    return "".join(_shared(_PIECE.findall(first), _PIECE.findall(second)))


def _common_end(first: str, second: str) -> str:
    return "".join(_shared(_PIECE.findall(first)[::-1], _PIECE.findall(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    """Whole markers are compared, since different ones often begin or end alike."""
    return [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
