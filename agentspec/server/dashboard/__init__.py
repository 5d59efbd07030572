"""Serves /dashboard: one page with its style and script inline, and the figures that the page fetches."""

import base64
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from agentspec.core.errors import ApiError, InvalidRequestError
from agentspec.core.jsontext import dumps
from agentspec.state.store import Store, StoreUnavailableError
from agentspec.telemetry.overview import overview

_DAYS = ("1", "7", "30")


class Dashboard:
    def __init__(self, store: Store) -> None:
        self._store = store
        page, style, script = (
            files(__name__).joinpath(name).read_text("utf-8") for name in ("page.html", "style.css", "script.js")
        )
        self._page = page.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
        self._security_policy = (
            f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; "
            "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
        )

    async def page(self, request: Request) -> Response:
        return HTMLResponse(self._page, headers={"content-security-policy": self._security_policy})

    async def data(self, request: Request) -> Response:
        days = request.query_params.get("days", "7")
        if days not in _DAYS:
            raise InvalidRequestError(f"days must be one of {', '.join(_DAYS)}.", "days")
        try:
            figures = await overview(self._store, int(days))
        except StoreUnavailableError as error:
            raise ApiError(f"The store is not answering. {error}", 503) from None
        return Response(dumps(figures), media_type="application/json", headers={"cache-control": "no-store"})


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
