import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from agentspec.assembly import open_store
from agentspec.config import Config
from agentspec.telemetry.report import report
from tests.policies.conftest import models, start  # noqa: F401
from tests.support.proxy import eventually
from tests.telemetry.conftest import program

DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 375, "height": 700}

# The texts that stick out of the screen or of their own box, or that are too small to read.
UNREADABLE = """() => [...document.querySelectorAll("body *")].filter((element) => {
  const hasText = [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  if (!hasText || !element.checkVisibility() || element.tagName === "OPTION") return false;
  const box = element.getBoundingClientRect();
  const isCutOff = element.clientWidth > 0 && element.scrollWidth > element.clientWidth + 1;
  return isCutOff || box.left < 0 || box.right > innerWidth || parseFloat(getComputedStyle(element).fontSize) < 12;
}).map((element) => element.textContent)"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def look(browser):
    """Opens a view. The test fails on a script's error, and on any request that leaves the dashboard."""
    problems = []
    contexts = []

    def at(proxy, view="", screen=DESKTOP):
        contexts.append(browser.new_context(viewport=screen))
        page = contexts[-1].new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda message: _is_fault(message.text) and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(f"{proxy.url}/dashboard") or problems.append(request))
        page.goto(f"{proxy.url}/dashboard#{view}")
        return page

    yield at
    for context in contexts:
        context.close()
    assert problems == []


def _is_fault(message):
    return "Content Security" in message or ("Error" in message and "Failed to fetch" not in message)


@pytest.fixture
def screens(look):
    """Opens a view at desktop width and then at a phone's. What each ends on must be readable."""

    def at(proxy, view=""):
        for screen in (DESKTOP, PHONE):
            page = look(proxy, view, screen)
            yield page
            assert_readable(page)
            page.close()

    return at


def assert_readable(page):
    expect(page.locator("main")).not_to_have_text("Loading…")
    assert page.evaluate(UNREADABLE) == []
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def figure(page, name):
    return page.locator(f'.headline[data-name="{name}"]')


def open_tab(page, name):
    page.locator("#tabs").get_by_role("link", name=name).click()


def data(proxy, view, **parameters):
    return httpx.get(f"{proxy.url}/dashboard/data", params={"view": view} | parameters, timeout=60).json()


def listed(proxy, count, **parameters):
    """Wait until this many requests are listed, and return the first page of them."""
    return eventually(lambda: (found := data(proxy, "requests", **parameters))["count"] == count and found["rows"])


def id_of(response):
    return response.headers["x-agentspec-request-id"]


def awaited(work):
    """Playwright has this thread's event loop."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(asyncio.run, work).result()


@pytest.fixture
def printed(capsys, monkeypatch):
    """Returns what `agentspec report` prints, with single spaces."""
    monkeypatch.setenv("COLUMNS", "600")

    def run(folder, days=7, *, as_json=False):
        capsys.readouterr()
        store = open_store(Config(state_dir=str(folder), state_days=100))
        with ThreadPoolExecutor() as pool:
            pool.submit(report, store, days, as_json=as_json).result()
        return " ".join(capsys.readouterr().out.split())

    return run


@contextmanager
def days_ago(days):
    now = time.time
    with patch.object(time, "time", lambda: now() - days * 86_400):
        yield
