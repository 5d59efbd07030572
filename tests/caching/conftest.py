import asyncio
import json
import time
import uuid
from contextlib import ExitStack

import pytest

from agentspec.assembly import build_catalog, open_store
from agentspec.config import Config
from agentspec.telemetry.cache_report import cache_figures
from agentspec.telemetry.ledger import CACHING, read_ledger
from tests.caching.provider import PromptCache, RefusedError, usage_of
from tests.support.agents import AGENTS
from tests.support.providers import PROTOCOLS, Say, _request_type, check_request, protocol_of
from tests.support.proxy import serving_here
from tests.support.upstream import Upstream

LIFETIME = 8
"""A refresh has a quarter of this to arrive in, which must be enough on a busy machine."""
PRICE = {"input": 10, "output": 50, "cache_read": 1, "cache_write": 12.5}
RULES = "Follow the house rules. " * 200


def is_refresh(body):
    limits = [body.get(name) for name in ("max_tokens", "max_completion_tokens")]
    return 1 in limits or 0 in limits or "prewarm" in body.get("prompt_cache_options", {})


class Provider:
    """Enforces Anthropic's cache rules on Messages. On OpenAI's protocols, it reports a hit on every refresh."""

    def __init__(self, server):
        self.server, server.script = server, self
        self.cache = PromptCache(LIFETIME)
        self.reply = lambda body: Say(calls=((f"call_{uuid.uuid4().hex}", "cat", "{}"),))

    def __call__(self, call):
        call.at, protocol, body = time.time(), protocol_of(call), call.body
        try:
            check_request(protocol, body)
            call.usage = usage = self._usage(protocol, call)
        except (RefusedError, AssertionError) as error:
            call.usage = None
            call.answer({"type": "error", "error": {"type": "invalid_request_error", "message": str(error)}}, 400)
            return
        say = Say(ending="limit") if is_refresh(body) else self.reply(body)
        if not body.get("stream"):
            call.answer(say.whole(protocol) | {"usage": usage})
            return
        events = say.events(protocol)
        for event in events:
            for holder in (event, event.get("message"), event.get("response")) if isinstance(event, dict) else ():
                if holder and holder.get("usage"):
                    holder["usage"] = usage
        call.stream(*events)

    def _usage(self, protocol, call):
        if protocol == "messages":
            return usage_of(*self.cache.use(call.body, call.headers["x-api-key"]), 1)
        cached = {"cached_tokens": 2000 if is_refresh(call.body) else 0}
        if protocol == "chat":
            return {"prompt_tokens": 2000, "completion_tokens": 1, "prompt_tokens_details": cached}
        return {"input_tokens": 2000, "output_tokens": 1, "input_tokens_details": cached}

    def calls(self, agent, refreshes=False):
        """The calls that had this agent's system prompt."""
        label = agent.system.partition(" ")[0]
        calls = [call for call in self.server.calls if hasattr(call, "usage") and label in json.dumps(call.body)]
        return [call for call in calls if is_refresh(call.body) == refreshes]

    def refreshes(self, agent):
        return self.calls(agent, refreshes=True)


@pytest.fixture
def provider():
    for protocol in PROTOCOLS:
        _request_type(protocol)  # slow the first time, which a cache of seconds cannot wait for
    with Upstream() as server:
        yield Provider(server)


@pytest.fixture
def running():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(provider, running, tmp_path):
    """Starts a proxy whose entry `claude` has these settings. `more` has other entries."""

    def proxy(more=None, **settings):
        shared = {"kind": "anthropic", "base_url": provider.server.url, "price": PRICE, "cache_seconds": LIFETIME}
        entries = {"claude": {"model": "claude-opus-5-5"} | settings} | (more or {})
        models = {name: entry if "strong" in entry else shared | entry for name, entry in entries.items()}
        config = Config(state_dir=str(tmp_path), models=models)
        store = open_store(config)
        return running.enter_context(serving_here(build_catalog(config, store), store))

    return proxy


@pytest.fixture
def figures(tmp_path):
    async def read():
        store = open_store(Config(state_dir=str(tmp_path), models={"unused": {"kind": "anthropic"}}))
        try:
            return cache_figures(await read_ledger(store, 2, CACHING))
        finally:
            await store.aclose()

    return lambda: asyncio.run(read())


def agent_of(proxy, client="messages", **options):
    """An agent that sets no cache marks, with a system prompt of its own that is long enough to be cached."""
    agent = AGENTS[client](proxy, **{"system": f"{uuid.uuid4().hex} {RULES}"} | options)
    agent.history[0]["content"] = f"{uuid.uuid4().hex} Look around. " * 60
    return agent


def step(agent, model="claude", **options):
    agent.ask(model, **options)
    agent.answer()


def sleep_until(moment):
    time.sleep(max(0, moment - time.time()))
