"""A line of `agentspec doctor`."""

from typing import Literal, NamedTuple


class DoctorFinding(NamedTuple):
    state: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
