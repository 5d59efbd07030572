"""A line for each request, to read or as JSON."""

import logging
from datetime import UTC, datetime

from agentspec.core.errors import ApiError
from agentspec.core.jsontext import dumps
from agentspec.core.spans import Span

ABANDONED = 499

log = logging.getLogger("agentspec.requests")


def log_request(span: Span, problem: str | None) -> None:
    level = logging.WARNING if problem else logging.INFO
    if not log.isEnabledFor(level):
        return
    facts = span.facts
    said = [repr(facts["model"])] if "model" in facts else []
    if "finish" in facts:
        drafted = facts["drafted_tokens"]
        said += [
            f"{facts['input_tokens']} tokens in ({facts['cached_tokens']} cached)",
            f"{facts['output_tokens']} out" + f" ({facts['accepted_tokens']} of {drafted} drafted)" * bool(drafted),
            str(facts["finish"]),
            f"{facts['path']}" + f" ({facts.get('reason')})" * ("reason" in facts),
        ]
    if problem or facts["status"] == ABANDONED:
        said.append(f"{facts['status']} {problem!r}" if problem else "the client left")
    fields = {"id": span.timeline, "route": span.label, **facts, "seconds": round(span.seconds, 4)}
    if span.traced and (context := span.traced.get_span_context()).is_valid:
        fields["trace_id"] = f"{context.trace_id:032x}"
    log.log(level, "%s: %s", span.label, ", ".join([*said, f"{span.seconds:.2f} s"]), extra={"fields": fields})


def log_refusal(path: str, error: ApiError) -> None:
    fields = {"route": path[:80], "status": error.status}
    log.warning("%a: %d %r", path[:80], error.status, error.message, extra={"fields": fields})


class JsonLogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        return dumps(head | {"message": super().format(record)} | getattr(record, "fields", {})).decode()
