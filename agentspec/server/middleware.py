"""The checks that every request passes before it reaches its route."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentspec.adapters.wire import chat, messages
from agentspec.adapters.wire.callers import SCOPE_KEY
from agentspec.core import limits
from agentspec.core.errors import ApiError
from agentspec.core.jsontext import dumps
from agentspec.server.access import AccessControl
from agentspec.server.dashboard import PAGE_PATH, Dashboard
from agentspec.server.refusals import RefusalRecorder
from agentspec.server.request_limits import check_size
from agentspec.server.request_log import log_refusal


class AdmissionMiddleware:
    """Normalizes the path, authenticates the caller, and limits the size and number of requests."""

    def __init__(
        self, app: ASGIApp, access: AccessControl, refusals: RefusalRecorder, dashboard: Dashboard | None
    ) -> None:
        self._app = app
        self._access = access
        self._refusals = refusals
        self._dashboard = dashboard
        self._open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scope["path"] = _under_v1(scope["path"])
        if scope["type"] == "lifespan" or scope["path"] in ("/v1/health", "/v1/ready"):
            return await self._app(scope, receive, send)
        try:
            self._admit(scope)
        except ApiError as error:
            response = await self._refuse(scope, receive, error)
            return await response(scope, receive, send)
        self._open_requests += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._open_requests -= 1

    async def _refuse(self, scope: Scope, receive: Receive, error: ApiError) -> Response:
        opens_dashboard = scope.get("method") == "GET" and scope["path"] == PAGE_PATH
        if self._dashboard and opens_dashboard and error.status == 401:
            return self._dashboard.page_without_key()
        log_refusal(scope["path"], error)
        await self._refusals.record(scope, receive, error)
        return error_response(scope, error)

    def _admit(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        scope[SCOPE_KEY] = self._access.admit(headers, read_only=scope.get("method") in ("GET", "HEAD"))
        length = headers.get("content-length", "")
        if length.isdecimal():
            check_size(int(length))
        if self._open_requests >= limits.OPEN_REQUESTS:
            raise ApiError(
                f"{self._open_requests} requests are open already. Try again.", 503, headers={"retry-after": "1"}
            )


def error_response(scope: Scope, error: ApiError) -> Response:
    """Build the response for an error, in the client's own protocol."""
    anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    codec = messages.CODEC if anthropic else chat.CODEC
    body = codec.write_error(error)
    return Response(dumps(body), error.status, error.headers, "application/json")


def _under_v1(path: str) -> str:
    """Return the path with exactly one /v1 in front.

    Some SDKs add /v1 to their base URL and some expect it there, so a path may have it once, twice or not at all.
    """
    segments = [segment for segment in path.split("/") if segment]
    while segments[:1] == ["v1"]:
        del segments[0]
    return "/".join(["/v1", *segments])
