import json
import uuid
from contextlib import ExitStack

import httpx
import pytest

from agentspec.assembly import build_catalog, open_store
from agentspec.config import Config
from tests.support.agents import AGENTS
from tests.support.providers import PROTOCOLS, Say
from tests.support.proxy import serving_here
from tests.support.upstream import Upstream

KINDS = {"chat": "openai", "responses": "responses", "messages": "anthropic"}
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
KEY = "upstream-secret-key"

each_client = pytest.mark.parametrize("client", PROTOCOLS)
each_upstream = pytest.mark.parametrize("kind", PROTOCOLS)
each_mode = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="session")
def upstream_server():
    with Upstream() as server:
        yield server


@pytest.fixture
def upstream(upstream_server):
    upstream_server.calls.clear()
    upstream_server.script = Say("ok")
    return upstream_server


@pytest.fixture(scope="session")
def start(upstream_server, tmp_path_factory):
    """Starts a proxy with a model for each protocol, named after it."""
    with ExitStack() as running:

        def proxy(timings=None, models=None, top=None, **settings):
            shared = {
                "model": "up",
                "base_url": upstream_server.url,
                "api_key_env": "TEST_KEY",
                "retries": 0,
            } | settings
            entries = {name: {"kind": kind} | shared for name, kind in KINDS.items()}
            entries |= {name: shared | entry for name, entry in (models or {}).items()}
            config = Config(**{"state_dir": str(tmp_path_factory.mktemp("state"))} | (top or {}), models=entries)
            store = open_store(config)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TEST_KEY", KEY)
                return running.enter_context(serving_here(build_catalog(config, store), store, timings))

        yield proxy


@pytest.fixture(scope="session")
def proxy(start):
    return start()


@pytest.fixture
def agent(proxy, upstream):
    key = uuid.uuid4().hex
    return lambda client, stream=True, via=proxy, **options: AGENTS[client](via, stream, **{"key": key} | options)


@pytest.fixture(scope="session")
def http():
    with httpx.Client(timeout=30) as client:
        yield client


@pytest.fixture
def post(proxy, upstream, http):
    """A request without an SDK, for tests of the bytes themselves."""

    def send(client, model, via=proxy, headers=None, path=None, **fields):
        turns = {"input" if client == "responses" else "messages": [{"role": "user", "content": "hi"}]}
        body = {"model": model} | turns | ({"max_tokens": 99} if client == "messages" else {}) | fields
        return http.post(via.url + (path or PATHS[client]), json=body, headers=headers)

    return send


def events_of(response):
    lines = [line[6:] for line in response.content.split(b"\n") if line.startswith(b"data: ")]
    return [line.decode() if line == b"[DONE]" else json.loads(line) for line in lines]
