"""A line of `agentspec doctor`."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    state: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
