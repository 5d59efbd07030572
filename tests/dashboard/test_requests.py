"""Why was that slow? Each test looks at desktop width and at a phone's."""

import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
from playwright.sync_api import expect

from agentspec.adapters.backends.remote.limits import UpstreamRateLimiter
from agentspec.adapters.backends.remote.retries import RetryBackoff
from agentspec.adapters.wire.errors import read_error
from agentspec.engine import engine
from agentspec.engine.scheduler import Scheduler
from agentspec.server import refusals
from tests.dashboard.conftest import assert_readable, data, days_ago, figure, id_of, listed, open_tab
from tests.policies.conftest import PRICES, accept, calling, failing, post, reject
from tests.support.models import SMALL_MODEL
from tests.support.providers import Say
from tests.support.proxy import eventually, serving

ADA = "ada-0123456789abcdef"
EVE = "eve-0123456789abcdef"
HI = [{"role": "user", "content": "Hi"}]


def rows(page):
    return page.locator("table.requests tbody tr")


def in_turn(*scripts):
    remaining = list(scripts)
    return lambda call: remaining.pop(0)(call)


def calls_of(monkeypatch, owner, method):
    """Return a list that grows with each call of a method."""
    calls = []
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: (calls.append(arguments), original(*arguments))[1])
    return calls


def let_the_second_wait(queued):
    eventually(lambda: len(queued) == 2)
    time.sleep(0.1)


def test_the_requests_follow_the_period(start, screens):
    proxy = start(top={"default": "strong", "state_days": 100})
    for number, age in enumerate((40, 20, 3, 0), 1):
        with days_ago(age):
            post(proxy, model=f"aged-{age}")
        eventually(lambda number=number: number == 1 or data(proxy, "requests", days=30)["count"] == number - 1)
    for page in screens(proxy):
        for tab in ("Overview", "Requests"):
            open_tab(page, tab)
            for period, ages in (("30 days", [0, 3, 20]), ("Today", [0]), ("7 days", [0, 3])):
                page.get_by_role("link", name=period).click()
                expect(rows(page)).to_have_text([re.compile(f"aged-{age}direct") for age in ages])


def test_a_timeline_shows_each_try_each_wait_and_why_it_failed(start, models, screens):
    proxy = start(more={"retried": {"kind": "openai", "model": "strong", "base_url": models.server.url}})
    limited = failing(429, "Rate limit reached.")
    models.strong = in_turn(limited, limited, Say("At last."), failing(500, "Cannot parse 'my secret plan'."))
    retried = post(proxy, model="retried")
    failed = post(proxy, model="strong")
    listed(proxy, 2)
    for page in screens(proxy, f"request?id={id_of(retried)}"):
        refused = "429: The upstream said: Rate limit reached."
        tries = [re.compile(f"try 1{refused}"), re.compile(f"try 2{refused}"), re.compile(r"try 3\d")]
        expect(page.locator(".attempt-bar")).to_have_text(tries)
        expect(page.locator(".backoff-bar")).to_have_text([re.compile(r"wait before the next try .*\d m?s")] * 2)
        starts = [bar.bounding_box()["x"] for bar in page.locator(".attempt-bar i").all()]
        assert starts == sorted(set(starts))
        assert_readable(page)
        page.goto(f"{proxy.url}/dashboard#request?id={id_of(failed)}")
        expect(page.locator(".cause")).to_have_text("Status 500. The upstream said: Cannot parse…")


def test_a_client_that_leaves_between_tries_leaves_the_try_and_the_wait(start, models, monkeypatch):
    proxy = start(more={"retried": {"kind": "openai", "model": "strong", "base_url": models.server.url}})
    models.strong = lambda call: call.answer({"error": {"message": "Slow down."}}, 429, retry_after=9)
    waits = calls_of(monkeypatch, RetryBackoff, "wait_or_raise")
    body = json.dumps({"model": "retried", "messages": HI}).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(proxy.url).port)) as client:
        client.sendall(b"POST /chat/completions HTTP/1.1\r\nhost: localhost\r\n")
        client.sendall(b"content-length: %d\r\n\r\n%s" % (len(body), body))
        eventually(lambda: waits)
        time.sleep(0.1)
    (row,) = listed(proxy, 1, show="troubled")
    bars = data(proxy, "request", id=row["id"])["timeline"]["bars"]
    assert [(bar["kind"], bar.get("status")) for bar in bars] == [("chat", None), ("attempt", 429), ("backoff", None)]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (403, "Input was flagged: my secret", "The upstream said: Input was flagged…"),
        (500, "Cannot parse \u201cmy secret\u201d", "The upstream said: Cannot parse…"),
        (500, "error parsing tool call raw=my secret", "The upstream said: error parsing tool call raw…"),
        (400, "Your account's balance is too low.", "The upstream said: Your account's balance is too low."),
        (502, "<html>my secret</html>", "The upstream answered with an error."),
        (429, {"message": "Wait.", "code": "insufficient_quota"}, "The upstream said: Wait. (insufficient_quota)"),
    ],
)
def test_a_cause_leaves_out_what_the_upstream_quotes(status, body, cause):
    assert read_error("chat", body, status).cause == cause


def test_an_exact_word_finds_only_its_own_requests(start, models):
    proxy = start()
    models.weak = calling(("cat", {}))
    models.strong = calling(("read_file", {}))
    for model in ("agent", "strong"):
        post(proxy, model=model, tools=[{"type": "function", "function": {"name": "cat"}}])
    listed(proxy, 2, q="read")
    counts = [data(proxy, "requests", q=word)["count"] for word in ("path:read", "model:weak", "model:wea")]
    assert counts == [1, 1, 0]


def test_a_timeline_shows_the_wait_in_the_engines_queue(start, screens, monkeypatch):
    monkeypatch.setattr(engine, "MAX_RUNNING", 1)
    proxy = start(more={"local": {"kind": "local", "model": SMALL_MODEL, "device": "cpu", "speculate": False}})
    queued = calls_of(monkeypatch, Scheduler, "add")
    endless = {"model": "local", "messages": HI, "stream": True, "logit_bias": {"2": -100}}
    with (
        ThreadPoolExecutor() as pool,
        httpx.stream("POST", f"{proxy.url}/chat/completions", json=endless, timeout=60) as first,
    ):
        chunks = first.iter_raw()
        next(chunks)
        second = pool.submit(post, proxy, model="local", max_tokens=2)
        let_the_second_wait(queued)
    listed(proxy, 2)
    for page in screens(proxy, f"request?id={id_of(second.result())}"):
        expect(page.locator(".phase")).to_have_text(
            [re.compile(start) for start in ("wait in the queue", "prefill", "decode")]
        )
        open_tab(page, "Overview")
        expect(page.locator(".requests")).to_contain_text("abandoned")
        expect(figure(page, "engine")).to_contain_text("By reuse")


def test_a_timeline_shows_the_wait_for_an_upstreams_limit(start, models, monkeypatch):
    proxy = start(more={"one": {"kind": "openai", "base_url": models.server.url, "max_concurrency": 1}})
    queued = calls_of(monkeypatch, UpstreamRateLimiter, "_acquire")
    models.strong = in_turn(lambda call: (let_the_second_wait(queued), Say("First.")(call)), Say("Second."))
    with ThreadPoolExecutor() as pool:
        pool.submit(post, proxy, model="one")
        eventually(lambda: queued)
        second = post(proxy, model="one")
    listed(proxy, 2)
    bars = data(proxy, "request", id=id_of(second))["timeline"]["bars"]
    assert [(bar["kind"], bar["label"]) for bar in bars] == [("chat", "one"), ("queue", "one")]


@pytest.fixture
def guarded(models, tmp_path):
    entries = "".join(
        f'[models.{name}]\nkind = "openai"\nmodel = "{name}"\nbase_url = "{models.server.url}"\n' for name in PRICES
    )
    review = (
        '[models.agent]\nkind = "review"\nweak = "weak"\nstrong = "strong"\nkeep_disagreements = 5\ngovernor = false'
    )
    with serving(tmp_path, entries + review, env={"AGENTSPEC_API_KEYS": f"{ADA},{EVE}"}) as proxy:
        yield proxy


def sign_in(page, key):
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")


def test_with_client_keys_it_asks_for_one_lists_refusals_and_shows_only_its_own_drafts(guarded, models, screens):
    def ask(key, model, path="/v1/chat/completions", messages=HI):
        httpx.post(guarded.url + path, json={"messages": messages, "model": model}, headers={"x-api-key": key})

    models.judge = reject("Another answer.")
    for key, draft in ((ADA, "Ada's draft."), (EVE, "Eve's draft.")):
        models.weak = Say(draft)
        ask(key, "agent")
    ask(ADA, "gpt-nothing")
    ask("a-wrong-key-0123456789", "claude-wanted")
    ask(ADA, "on-a-wrong-path", "/v2/chat")
    ask(ADA, "badly-formed", messages="Hi")
    for page in screens(guarded, "requests?show=failed&sort=oldest"):
        expect(page.locator("#sign-in")).to_contain_text("one from AGENTSPEC_API_KEYS")
        expect(page.locator("#wrong-key")).to_be_empty()
        for wrong in ("sk-of-a-provider", "schlüssel…"):
            page.reload()
            sign_in(page, wrong)
            expect(page.locator("#wrong-key")).to_contain_text("That is not a key of this proxy")
        assert_readable(page)
        sign_in(page, f" {ADA} ")
        wanted = [
            "gpt-nothingfailed 404No model is named",
            "claude-wantedfailed 401This is not a key",
            "on-a-wrong-pathfailed 404There is no POST /v1/v2/chat",
            "badly-formedfailed 400.*messages",
        ]
        expect(rows(page)).to_have_text([re.compile(one) for one in wanted])
        expect(page.locator("#sign-in")).to_be_hidden()
        assert_readable(page)
        open_tab(page, "Disagreements")
        page.reload()
        expect(page.locator(".disagreement pre")).to_have_text(["Ada's draft.", "Another answer."])
    asked = partial(httpx.get, f"{guarded.url}/dashboard/data", headers={"x-agentspec-key": ADA})
    for row in asked(params={"view": "requests"}).json()["rows"]:
        assert "Eve's" not in asked(params={"view": "request", "id": row["id"]}).text


def test_a_flood_of_refusals_is_counted_but_does_not_fill_the_list(start, monkeypatch):
    monkeypatch.setattr(refusals, "_MOST_LISTED_AT_ONCE", 3)
    monkeypatch.setattr(refusals, "_LISTED_PER_SECOND", 0)
    proxy = start()
    for number in range(10):
        assert httpx.post(f"{proxy.url}/chat/completions", json={}, headers={"origin": "null"}).status_code == 403
        assert httpx.get(f"{proxy.url}/favicon-{number}.ico").status_code == 404
    eventually(lambda: [row["requests"] for row in data(proxy, "numbers")["paths"]] == [10])
    listed(proxy, 3)


@pytest.fixture
def busy(start, models):
    """A proxy with 300 turns, of which one was slow, two failed and three had their draft rejected."""
    proxy = start()
    with httpx.Client(base_url=proxy.url, timeout=60) as http:
        for number in range(300):
            tool = {40: "slow_search", 90: "drop_table"}.get(number, "cat")
            models.weak = calling((tool, {}))
            models.judge = reject("No.") if number in (90, 91, 200) else accept
            models.strong = failing(503, "Overloaded.")
            if number in (91, 200):
                models.weak = Say("A draft.")
            if number == 40:
                models.judge = lambda call, code: (time.sleep(1), accept(call, code))
            tools = [{"type": "function", "function": {"name": tool}}]
            http.post(
                "/chat/completions",
                json={"model": "strong" if number in (7, 150) else "agent", "messages": HI, "tools": tools},
            )
    listed(proxy, 300)
    return proxy


def test_slow_failed_and_rejected_turns_are_found_among_hundreds_by_keyboard_too(busy, screens, look):
    for page in screens(busy, "requests"):
        expect(page.locator("main h2")).to_have_text("300 requests")
        expect(rows(page)).to_have_count(50)
        page.get_by_label("Sort").select_option("Slowest first")
        expect(rows(page).filter(has_text="slow_search")).to_have_count(1)
        took = [text.split() for text in page.locator('td[data-heading="Took"]').all_text_contents()]
        seconds = [float(number) / (1000 if unit == "ms" else 1) for number, unit in took]
        assert seconds == sorted(seconds, reverse=True)
        page.get_by_label("Show").select_option("The slowest 5%")
        expect(page.locator("main h2")).to_have_text(re.compile(r"^[12]\d requests"))
        page.get_by_label("Show").select_option("Failed")
        expect(rows(page)).to_have_text([re.compile("failed 503The upstream said: Overloaded")] * 2)
        page.get_by_label("Show").select_option("Draft rejected")
        expect(rows(page)).to_have_text([re.compile("replaceddraft rejected")] * 3)
        page.get_by_label("Show").select_option("All requests")
        for words, count in (("SLOW_search agent", 1), ("' OR 1=1 --%", 0), ("overloaded", 2)):
            page.get_by_label("Search").fill(words)
            expect(rows(page)).to_have_count(count)
        address = page.url.partition("#")[2]

    page = look(busy, address)
    expect(rows(page)).to_have_count(2)
    expect(page.get_by_label("Search")).to_have_value("overloaded")
    page.get_by_label("Search").focus()
    for _ in range(3):
        page.keyboard.press("Tab")
    focused = page.evaluate("document.activeElement.href")
    post(busy, model="strong")
    expect(rows(page)).to_have_count(3)
    assert page.evaluate("document.activeElement.href") == focused
    page.keyboard.press("Enter")
    expect(page.locator(".cause")).to_contain_text("Status 503")
    page.go_back()
    expect(rows(page)).to_have_count(3)
    open_tab(page, "Requests")
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".pager")).to_contain_text("Page 2 of 7")


def test_a_pool_lists_every_member_with_its_failures(start, models, screens):
    members = {
        name: {"kind": "openai", "model": name, "base_url": models.server.url} for name in ("down", "up", "idle")
    }
    proxy = start(more=members | {"fleet": {"kind": "pool", "members": ["down"], "fallbacks": ["up", "idle"]}})
    models.strong = lambda call: (failing(503) if call.body["model"] == "down" else Say("Here."))(call)
    for _ in range(3):
        post(proxy, model="fleet")
    listed(proxy, 3)
    for page in screens(proxy, "models"):
        cells = [re.compile(row) for row in ("downmember11--", "idlefallback00--", r"upfallback3080%\d")]
        expect(page.locator('[data-name="pool"] tbody tr')).to_have_text(cells)
        assert_readable(page)
        page.locator('[data-name="pool"]').get_by_role("link", name="down").click()
        expect(rows(page)).to_have_text([re.compile("a call failed")])
        rows(page).get_by_role("link").click()
        expect(page.locator(".chat-bar")).to_have_text([re.compile("member down · 503"), re.compile("member up")])


def test_an_address_that_is_wrong_says_so(start, look):
    proxy = start()
    page = look(proxy)
    for address, problem in [
        ("constructor", "There is no such view"),
        ("requests?days=8", "days must be one of"),
        ("requests?sort=began;--", "sort must be one of"),
        ("requests?page=0", "page must be a whole number"),
        ("request?id=gone", "This request is not stored"),
        ("conversation?id=%ED%A0%80", "This conversation is not stored"),
    ]:
        page.goto(f"{proxy.url}/dashboard#{address}")
        expect(page.locator("#problem")).to_contain_text(problem)
