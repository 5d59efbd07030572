"""Works out a format that has no row in `formats.py`, from calls that a template has written."""

import re
from itertools import takewhile

from agentspec.adapters.backends.local.formats import NAME, ToolCallFormat
from agentspec.adapters.backends.local.notations import (
    JsonArgumentSyntax,
    Notation,
    XmlArgumentSyntax,
    markers_in,
    to_json,
)

TOOL = "lookup"
ARGUMENTS = {"key": "ProbeCall", "more": "ProbeOther"}

_PIECE = re.compile(r"<[^<>]*>?|\[[^\[\]\s]+\]|.", re.DOTALL)
_OBJECT = re.compile(rf'\{{"name": "{TOOL}", "(arguments|parameters)": ')


def inferred_format(one_call: str, two_calls: str) -> ToolCallFormat | None:
    """Return the format of a reply with one call to `TOOL` with `ARGUMENTS`, and of one with that call twice.

    Return None unless it begins with a marker, has its arguments as JSON or between tags, and gives these very texts.
    """
    notation = JsonArgumentSyntax() if to_json(ARGUMENTS) in one_call else _tags(one_call)
    if notation is None or TOOL not in one_call:
        return None
    arguments = notation.write(ARGUMENTS)
    before, _, after = one_call.partition(arguments)
    between = two_calls.partition(arguments)[2].rpartition(arguments)[0]
    form = _layout(before, between, after, notation)
    call = (TOOL, ARGUMENTS)
    if not (markers_in(form.opening) and form.write([call]) == one_call and NAME in form.heads[0]):
        return None
    # A template may write only a turn's first call.
    if two_calls in (one_call, "", form.write([call, call])):
        return form
    return None


def _layout(before: str, between: str, after: str, notation: Notation) -> ToolCallFormat:
    """Build a format from the texts before, between and after the arguments of two calls."""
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
    if listed:
        separator = between.removeprefix(tail).removesuffix(head)
        gap = ""
    else:
        separator = None
        gap = between.removeprefix(after).removesuffix(before)
    return ToolCallFormat(
        "inferred",
        template_mark="",
        opening=next(iter(_PIECE.findall(lead_in)), ""),
        lead_in=lead_in,
        heads=(head.replace(TOOL, NAME),),
        tail=tail,
        lead_out=after.removeprefix(tail),
        separator=separator,
        gap=gap,
        notation=notation,
    )


def _tags(text: str) -> XmlArgumentSyntax | None:
    (first_key, first_value), (second_key, _) = ARGUMENTS.items()
    found = re.search(rf"(<[^<]*>|<[^<>]*){first_key}([^\w].*?){first_value}(.+?)\1{second_key}", text, re.DOTALL)
    if found is None:
        return None
    before_key, after_key, after_value = found.groups()
    padding = "\n" if after_key.endswith("\n") and after_value.startswith("\n") else ""
    if not (after_key.strip() and after_value.strip()):
        return None
    return XmlArgumentSyntax(before_key, after_key.removesuffix(padding), after_value.removeprefix(padding), padding)


def _common_start(first: str, second: str) -> str:
    return "".join(_shared(_PIECE.findall(first), _PIECE.findall(second)))


def _common_end(first: str, second: str) -> str:
    return "".join(_shared(_PIECE.findall(first)[::-1], _PIECE.findall(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    """Return the pieces with which both lists begin.

    Whole markers are compared, since different ones often begin or end alike.
    """
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
