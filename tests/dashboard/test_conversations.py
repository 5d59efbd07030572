"""A conversation as one timeline, with its drafts, early tools, calls ahead and cache refreshes."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from agentspec.adapters.frameworks.background_loop import BackgroundLoopHandle
from tests.caching.conftest import PRICE, Provider, agent_of, step
from tests.dashboard.conftest import assert_readable, data, listed, open_tab
from tests.policies.conftest import calling, post
from tests.policies.test_cascade import CAT
from tests.prefetch.shop import Shop
from tests.prefetch.test_run_ahead import agent_on, assert_runs_two_ahead
from tests.support.proxy import eventually
from tests.support.upstream import Upstream


def converse(proxy, task, turns):
    messages = [{"role": "user", "content": task}]
    for _ in range(turns):
        reply = post(proxy, messages=messages, tools=CAT).json()["choices"][0]["message"]
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "A file."}]
        yield


def test_requests_are_grouped_by_their_conversation_whether_it_is_named_or_not(start, models, screens):
    proxy = start()
    models.weak = calling(("cat", {"p": "a"}))
    list(zip(converse(proxy, "One task.", 3), converse(proxy, "Another task.", 3), strict=True))
    list(converse(proxy, "One task.", 2))
    for task in ("Before compaction.", "After it."):
        body = {"model": "agent", "messages": [{"role": "user", "content": task}], "tools": CAT}
        httpx.post(f"{proxy.url}/chat/completions", json=body, headers={"session-id": "a/b?c=#&d"})
    first = proxy.openai().responses.create(model="strong", input="A chain.")
    proxy.openai().responses.create(model="strong", input="Its end.", previous_response_id=first.id)
    listed(proxy, 12)
    assert [row["requests"] for row in data(proxy, "conversations")["rows"]] == [2, 2, 2, 3, 3]
    for page in screens(proxy, "conversations"):
        page.get_by_role("row").filter(has_text="a/b?c=#&d").get_by_role("link").click()
        expect(page.locator(".whole")).to_have_count(2)
        expect(page.locator(".draft-bar")).to_have_count(2)
        assert_readable(page)
        page.locator(".whole a").last.click()
        page.get_by_role("link", name="The whole conversation").click()
        expect(page.locator("main h2")).to_have_text("agent a/b?c=#&d")


@pytest.mark.parametrize("through_the_proxy", [False, True])
def test_a_decorated_run_is_one_timeline_with_its_early_tools_and_calls_ahead(
    start, screens, tmp_path, through_the_proxy
):
    config = tmp_path / "agent.toml"
    config.write_text('state_dir = "."\n[prefetch]\nrun_ahead = 2\nsummary = false')
    with Upstream() as server:
        shop = Shop(server)
        proxy = start(more={"m": {"kind": "openai", "base_url": server.url}})
        if through_the_proxy:
            shop.url = proxy.url
        assert_runs_two_ahead(shop, agent_on("chat", shop, config))
    BackgroundLoopHandle(config).background.flush()
    eventually(lambda: [row["requests"] for row in data(proxy, "conversations")["rows"]] == [5, 3])
    latest = data(proxy, "conversations")["rows"][0]["conversation"]
    for page in screens(proxy, f"conversation?id={latest}"):
        expect(page.locator(".guess-bar")).to_have_text([re.compile("get_orderused"), re.compile("get_invoiceused")])
        expect(page.locator(".ahead-bar")).to_have_text([re.compile("run-ahead mused")] * 2)
        expect(page.locator(".chat-bar")).to_have_count(3 if through_the_proxy else 0)


def test_refreshes_join_their_conversation_and_misses_are_priced_by_cause(start, screens):
    with Upstream() as server:
        provider = Provider(server)
        provider.cache.seconds = 300
        claude = {"kind": "anthropic", "model": "claude-opus-5-5", "base_url": server.url, "price": PRICE}
        proxy = start(more={"claude": claude, "warm": claude | {"cache_seconds": 8, "keep_warm": 1}})
        changed = agent_of(proxy)
        step(changed)
        changed.tools = ("cat", "rm")
        step(changed)
        idle = agent_of(proxy)
        step(idle, "warm")
        eventually(lambda: len(data(proxy, "caches")["tables"]) == 2)
        step(idle, "warm")
    (miss,) = listed(proxy, 1, show="missed")
    first, second = (call.usage for call in provider.calls(changed))
    cost = (first["cache_creation_input_tokens"] - second["cache_read_input_tokens"]) * 11.5e-6
    listed(proxy, 4)
    for page in screens(proxy, f"request?id={miss['id']}"):
        expect(page.locator("main")).to_contain_text(
            re.compile(rf"cache: tools changed · first at tool 2 .* \${cost:.4f}")
        )
        open_tab(page, "Caches")
        expect(page.locator('[data-name="misses"]')).to_contain_text(re.compile(rf"claudetools changed1.*\${cost:.4f}"))
        assert_readable(page)
        open_tab(page, "Conversations")
        page.get_by_role("row").filter(has_text="warm").get_by_role("link").click()
        expect(page.locator(".refresh-bar").first).to_contain_text("cache refresh warm")
        expect(page.locator(".axis")).to_contain_text("pauses shortened")
