"""Logs one line for each request, as text or as JSON."""

import logging
from datetime import UTC, datetime

from agentspec.core.errors import ApiError
from agentspec.core.jsontext import dumps
from agentspec.core.spans import Span

ABANDONED = 499
"""The status that is logged when the client left before the reply ended."""

log = logging.getLogger("agentspec.requests")


def log_request(span: Span, problem: str | None) -> None:
    level = logging.WARNING if problem else logging.INFO
    if not log.isEnabledFor(level):
        return
    facts = span.facts
    phrases = []
    if "model" in facts:
        phrases.append(repr(facts["model"]))
    if "finish" in facts:
        prompt = f"{facts['input_tokens']} tokens in ({facts['cached_tokens']} cached)"
        output = f"{facts['output_tokens']} out"
        if facts["drafted_tokens"]:
            output += f" ({facts['accepted_tokens']} of {facts['drafted_tokens']} drafted)"
        path = f"{facts['path']}"
        if "reason" in facts:
            path += f" ({facts['reason']})"
        phrases += [prompt, output, str(facts["finish"]), path]
    if problem:
        phrases.append(f"{facts['status']} {problem!r}")
    elif facts["status"] == ABANDONED:
        phrases.append("the client left")
    phrases.append(f"{span.seconds:.2f} s")
    fields = {"id": span.timeline, "route": span.label, **facts, "seconds": round(span.seconds, 4)}
    if span.traced:
        context = span.traced.get_span_context()
        if context.is_valid:
            fields["trace_id"] = f"{context.trace_id:032x}"
    log.log(level, "%s: %s", span.label, ", ".join(phrases), extra={"fields": fields})


def log_refusal(path: str, error: ApiError) -> None:
    fields = {"route": path[:80], "status": error.status}
    log.warning("%a: %d %r", path[:80], error.status, error.message, extra={"fields": fields})


class JsonLogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        return dumps(head | {"message": super().format(record)} | getattr(record, "fields", {})).decode()
