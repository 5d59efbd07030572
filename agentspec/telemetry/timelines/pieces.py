"""Turns spans into pieces of a timeline, and puts pieces together. docs/state.md has their format.

A timeline comes in pieces because a sampled check, an early tool or a refresh ends after its request, or elsewhere.
"""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import takewhile

from agentspec.core.jsontext import Json
from agentspec.core.messages import joined_text
from agentspec.core.outcomes import CallOutcome
from agentspec.core.request import Request
from agentspec.core.spans import Span
from agentspec.telemetry.conventions import encodable
from agentspec.telemetry.traffic import is_direct_call, is_turn_or_failure, path_of

SUMS = ("saved_seconds", "saved_cost", "spent")

_BAR_KINDS = ("draft", "review", "answer", "probe", "guess", "ahead", "refresh")
_PHASE_KINDS = ("attempt", "backoff", "queue", "prefill", "decode")
_KEPT = (
    *("entry", "model", "url_path", "client", "conversation", "opening", "length", "tools", "member"),
    *("path", "reason", "status", "cause", "outcome", "source", "cost", "steps", "saved_cost"),
    *("input_tokens", "cached_tokens", "output_tokens"),
)
_MISS_FACTS = ("cause", "place", "tokens", "cost")
_LONGEST_TEXT = 200
_DECIMALS = 8


def note_opening(request: Request, span: Span) -> None:
    """Note what links a request to the earlier ones of its conversation, if the client does not name that."""
    if "conversation" in span.facts or not request.messages:
        return
    opening = takewhile(lambda message: message.role != "assistant", request.messages)
    texts = [joined_text(message.parts) for message in opening if message.role == "user"]
    digest = hashlib.sha256("\0".join([request.caller, *texts]).encode(errors="replace"))
    span.details["opening"] = digest.hexdigest()[:16]
    span.details["length"] = len(request.messages)


def piece_of(spans: Sequence[Span]) -> Json | None:
    """Describe spans that ended together, or return None if they add nothing to their timeline."""
    last = spans[-1]
    if last.details.get("is_unlisted") or (last.kind == "request" and not is_turn_or_failure(last)):
        return None
    piece: Json = {
        "bars": [_described(span) for span in spans if _is_bar(span)],
        "misses": [_miss_of(span) for span in spans if "miss_cause" in span.facts],
        "spent": sum(span.paid for span in spans),
    }
    live = [span.facts for span in spans if span.facts.get("mode") == "live"]
    for name in ("saved_seconds", "saved_cost"):
        piece[name] = sum(float(facts.get(name, 0)) for facts in live)
    if last.kind == "request":
        piece["request"] = _described(last) | {"path": path_of(last)}
    elif last.kind in ("step", "ahead"):
        piece["step"] = _step_of(last)
    piece = {name: _short(value) for name, value in piece.items() if value}
    return piece | {"id": last.timeline} if piece else None


def joined(pieces: Iterable[Json]) -> list[Json]:
    """Join the pieces that have the same id."""
    by_id: dict[str, Json] = {}
    for piece in pieces:
        earlier = by_id.get(piece["id"])
        by_id[piece["id"]] = _join(earlier, piece) if earlier else piece
    return list(by_id.values())


def head_of(piece: Json) -> Json:
    """Return what a piece says of its request: as the proxy saw it, or else as the agent did."""
    head: Json = piece.get("step", {}) | piece.get("request", {})
    return head


def marks_of(piece: Json) -> dict[str, bool]:
    """Return what a user may look for in a list of requests, and a path does not say."""
    bars = piece.get("bars", ())
    return {
        "rejected": any(bar["kind"] == "draft" and bar.get("outcome") == CallOutcome.REJECTED for bar in bars),
        "troubled": any("cause" in bar for bar in bars),
        "missed": "misses" in piece,
    }


def timelines_in(pieces: Iterable[Json]) -> list[Json]:
    """Return the timelines that these pieces make, the latest first. One whose request is missing is left out."""
    timelines = []
    for piece in joined(pieces):
        head = head_of(piece)
        if head:
            bars = sorted(piece.get("bars", ()), key=lambda bar: bar["began"])
            rest = {name: piece[name] for name in ("id", "misses", *SUMS) if name in piece}
            timelines.append(head | marks_of(piece) | rest | {"bars": bars})
    return sorted(timelines, key=lambda timeline: -timeline["began"])


def _join(earlier: Json, later: Json) -> Json:
    piece = earlier | later
    for name in ("bars", "misses", *SUMS):
        if name in earlier and name in later:
            piece[name] = _short(earlier[name] + later[name])
    if "request" in earlier and "request" in later:  # the client sent it again
        piece["bars"] = [earlier["request"], *piece.get("bars", ())]
    return piece


def _is_bar(span: Span) -> bool:
    if span.kind in _BAR_KINDS:
        return True
    if any(above.kind == "refresh" for above in span.lineage()):
        return False
    # Where a pool took a draft or a review, each member that it tried has a bar.
    is_members_call = span.kind == "chat" and span.parent is not None and "pool_choice" in span.parent.details
    return span.kind in _PHASE_KINDS or is_direct_call(span) or is_members_call


def _described(span: Span) -> Json:
    known = span.details | span.facts
    described = {
        "kind": span.kind,
        "label": span.label,
        "began": round(span.began, 4),
        "seconds": round(span.seconds, 4),
    }
    described |= {name: known[name] for name in _KEPT if known.get(name) not in (None, "")}
    if span.details.get("pool_member"):
        described["member"] = span.details["pool_member"].name
    if any(above.kind == "audit" for above in span.lineage()):
        described["check"] = True
    return {name: _short(value) for name, value in described.items()}


def _step_of(span: Span) -> Json:
    """Describe a call to a model that an agent's own process made."""
    *_, agent = span.lineage()
    step = {name: value for name, value in _described(span).items() if name in ("kind", "began", "seconds", "model")}
    if span.kind == "ahead":
        step |= {"model": _short(span.label), "ahead": span.facts.get("outcome")}
    return step | {"path": "agent", "agent": _short(agent.label), "run": agent.details.get("run")}


def _miss_of(span: Span) -> Json:
    return {name: _short(span.facts.get(f"miss_{name}")) for name in _MISS_FACTS}


def _short(value: object) -> object:
    """Return a value in the form that is stored. Clients write some of the texts, so their length is limited."""
    if isinstance(value, str):
        return encodable(value[:_LONGEST_TEXT])
    if isinstance(value, float):
        return round(value, _DECIMALS)
    return value
