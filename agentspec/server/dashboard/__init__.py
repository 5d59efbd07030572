"""Serves /dashboard: one page with its style and scripts inline, and the data that the page fetches."""

import base64
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from agentspec.adapters.wire.callers import caller_in
from agentspec.core.errors import ApiError
from agentspec.core.jsontext import dumps
from agentspec.server.access import AccessControl
from agentspec.server.dashboard.views import DashboardViews, ViewQuery
from agentspec.state.store import Store, StoreUnavailableError

PAGE_PATH = "/v1/dashboard"

_SCRIPTS = ("elements.js", "figures.js", "requests.js", "timeline.js", "page.js")


class Dashboard:
    def __init__(self, store: Store, access: AccessControl) -> None:
        self._views = DashboardViews(store)
        self._is_shared = bool(access.digests) or access.any_host
        style = _read("style.css")
        script = "".join(map(_read, _SCRIPTS))
        self._page = _read("page.html").replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
        policy = (
            f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; "
            "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )
        self._headers = {"content-security-policy": policy}
        self.routes = [Route(PAGE_PATH, self._serve_page), Route(f"{PAGE_PATH}/data", self._serve_data)]

    def page_without_key(self) -> Response:
        """Refuse with the page itself, which holds no data and asks for the key.

        A Basic challenge would make the browser ask, in a dialog that cannot say which key is meant.
        """
        return HTMLResponse(self._page, 401, self._headers | {"www-authenticate": "Bearer"})

    async def aclose(self) -> None:
        await self._views.aclose()

    async def _serve_page(self, request: Request) -> Response:
        return HTMLResponse(self._page, headers=self._headers)

    async def _serve_data(self, request: Request) -> Response:
        viewer = caller_in(request.scope).name if self._is_shared else None
        try:
            data = await self._views.data(ViewQuery.of(request.query_params, viewer))
        except StoreUnavailableError as error:
            raise ApiError(f"The store is not answering. {error}", 503) from None
        return Response(dumps(data), media_type="application/json", headers={"cache-control": "no-store"})


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
