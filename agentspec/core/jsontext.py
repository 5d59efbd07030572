"""JSON in and out: quick for ordinary text, and lossless for the rest."""

import json
from typing import Any, NoReturn

import orjson
from pydantic_core import from_json

from agentspec.core import limits

Json = dict[str, Any]

_TOO_DEEP = f"it is nested too deeply, past {limits.NESTING} levels"


def loads(text: bytes | str) -> Any:
    """Raises ValueError, naming the place. Not orjson, which reads a long integer as a float."""
    try:
        return from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        if "recursion limit" in str(error):
            raise ValueError(_TOO_DEEP) from None
    # The standard parser also takes a byte order mark, and the half of an emoji that a cut string ends in.
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value]
    for _ in range(limits.NESTING + 1):
        holders = (one.values() if type(one) is dict else one for one in level if type(one) in (dict, list))
        if not (level := [item for holder in holders for item in holder]):
            return value
    raise ValueError(_TOO_DEEP)


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # half an emoji, or an integer past 64 bits
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")


def object_or_none(text: bytes | str) -> Json | None:
    try:
        value = loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def is_whole_object(text: str) -> bool:
    """Whether streamed arguments are complete. Quick for those that are not."""
    return text.rstrip().endswith("}") and object_or_none(text) is not None


def is_unfinished(text: str) -> bool:
    """Whether this is the beginning of a JSON value that stops short."""
    try:
        from_json(text.encode(errors="replace"))
    except ValueError as error:
        return str(error).startswith("EOF while parsing")
    return False


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
