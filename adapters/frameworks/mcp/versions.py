"""Fits what a server sent to the protocol version of the client, which may be older or newer."""

from mcp import types
from mcp.types import methods
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from agentspec.core.jsontext import Json


def is_modern(version: str) -> bool:
    """Return whether this version has no handshake, no sessions and no requests from the server."""
    return version in MODERN_PROTOCOL_VERSIONS


def created_task(params: Json, result: Json) -> str | None:
    """Return the id of the task that a request has started in place of giving its result."""
    match result:
        case {"task": {"taskId": str(task_id)}} if "task" in params:
            return task_id
    return None


def fit_result(method: str, version: str, result: Json) -> Json:
    fitted = dict(result)
    if isinstance(fitted.get("_meta"), dict):
        fitted["_meta"] = {key: value for key, value in fitted["_meta"].items() if key != types.SERVER_INFO_META_KEY}
    if not fitted.get("_meta"):
        fitted.pop("_meta", None)
    if is_modern(version):
        fitted.setdefault("resultType", "complete")
        if method in methods.CACHEABLE_METHODS:
            fitted.setdefault("cacheScope", "private")
            if not isinstance(fitted.get("ttlMs"), int) or fitted["ttlMs"] < 0:
                fitted["ttlMs"] = 0
    elif not isinstance(fitted.get("structuredContent"), dict):
        # Older versions allow only an object here. The same data is in `content`.
        fitted.pop("structuredContent", None)
    return fitted


def fit_entry(version: str, entry: Json) -> Json:
    """Leave out an output schema that an older version forbids, so that the tool itself can still be listed."""
    schema = entry.get("outputSchema")
    if is_modern(version) or not isinstance(schema, dict) or schema.get("type") == "object":
        return entry
    return {key: value for key, value in entry.items() if key != "outputSchema"}


def fault_in(method: str, version: str, result: Json) -> str | None:
    """Return why a result is not valid in this version. Extensions' methods and results are not checked."""
    if (method, version) not in methods.SERVER_RESULTS:
        return None
    if is_modern(version) and result.get("resultType", "complete") not in ("complete", "input_required"):
        return None
    try:
        methods.validate_server_result(method, version, fit_result(method, version, result))
    except ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return None
