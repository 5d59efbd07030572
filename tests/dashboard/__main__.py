"""`python -m tests.dashboard [TURNS]`: times each view in Chromium with 100,000 turns stored, and with 300.

The turns are a simulation. A few real ones, of scripted models, are copied over 30 days in conversations of 20.
"""

import asyncio
import copy
import logging
import random
import statistics
import sys
import tempfile
import threading
import time
from contextlib import aclosing
from pathlib import Path

import httpx
import psutil
from playwright.sync_api import sync_playwright

from agentspec.assembly import open_store
from agentspec.config import Config
from agentspec.telemetry.ledger import LEDGER, SavingsLedger, read_ledger
from agentspec.telemetry.timelines.log import TimelineWriter, read_head, read_page
from agentspec.telemetry.traffic import TRAFFIC
from tests.dashboard.conftest import data, days_ago
from tests.dashboard.test_agreement import DRAFTS, TOOLS, VERDICTS, proxy_on
from tests.policies.conftest import Models, post
from tests.support.proxy import serving
from tests.support.upstream import Upstream
from tests.telemetry.conftest import program

DAYS = 30
ROUNDS = 5
VIEWS = {
    "the overview": "overview?",
    "the latest requests": "requests?page=2",
    "the slowest 5%, slowest first": "requests?show=slow&sort=slowest",
    "a search": "requests?q=replaced+live",
    "the conversations": "conversations?",
    "a conversation": "conversation?id=0000000000000014",
    "a request": "request?id=0000000000000015",
}


def send_real_turns(folder):
    with Upstream() as server, proxy_on(folder, server.url) as proxy:
        models = Models(server)
        for models.weak in DRAFTS.values():
            for models.judge in VERDICTS.values():
                post(proxy, model="live", tools=TOOLS)


async def copy_turns(folder, turns):
    chance = random.Random(0)
    async with aclosing(open_store(Config(state_dir=folder))) as store:
        real = [piece for piece in (await read_page(store, await read_head(store), 0)).values() if "request" in piece]
        sums = {kind: await read_ledger(store, 1, kind) for kind in (LEDGER, TRAFFIC)}
        writer = TimelineWriter(store)
        for number in range(turns):
            piece = copy.deepcopy(chance.choice(real)) | {"id": f"{number:016x}"}
            earlier_by = round((DAYS - 1) * 86_400 * (1 - number / turns))
            for span in (piece["request"], *piece["bars"]):
                span["began"] -= earlier_by
            seconds = round(chance.lognormvariate(1, 1), 4)
            piece["request"] |= {"opening": f"{number // 20:016x}", "length": number % 20, "seconds": seconds}
            writer.add(piece)
            if number % 1000 == 0:
                await writer.aclose()
        await writer.aclose()
        for age in range(1, DAYS):
            for kind, rows in sums.items():
                with days_ago(age):
                    ledger = SavingsLedger(store, kind)
                    for row, counts in rows.items():
                        ledger.add(row, counts)
                await ledger.aclose()


def seconds_to_show(browser, address):
    page = browser.new_page()
    began = time.perf_counter()
    page.goto(address)
    page.wait_for_function("() => document.querySelector('main .card')", polling=5)
    seconds = time.perf_counter() - began
    page.close()
    return seconds


def watch_health(url, waits, done):
    with httpx.Client() as http:
        while not done.wait(0.02):
            waits.append(http.get(f"{url}/health").elapsed.total_seconds())


def measure(turns):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        send_real_turns(str(folder / "state"))
        asyncio.run(copy_turns(str(folder / "state"), turns))
        figures = {}
        with serving(folder, '[models.m]\nkind = "anthropic"') as proxy, sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=program("chromium"))
            time.sleep(2)  # the proxy is still importing its price list
            waits = []
            done = threading.Event()
            watcher = threading.Thread(target=watch_health, args=(proxy.url, waits, done), daemon=True)
            watcher.start()
            began = time.perf_counter()
            first = f"{proxy.url}/dashboard#requests?days={DAYS}"
            figures["the first list after a start, s"] = seconds_to_show(browser, first)
            data(proxy, "request", id="0" * 16)
            figures["until the oldest request can be found, s"] = time.perf_counter() - began
            for title, view in VIEWS.items():
                address = f"{proxy.url}/dashboard#{view}&days={DAYS}"
                figures[f"{title}, s"] = statistics.median(seconds_to_show(browser, address) for _ in range(ROUNDS))
            done.set()
            watcher.join()
            figures["the longest that /health took meanwhile, s"] = max(waits)
            figures["the proxy's memory, MB"] = psutil.Process(proxy.process.pid).memory_info().rss / 1e6
        figures["the store, MB"] = (folder / "state/state.sqlite").stat().st_size / 1e6
        return figures


if __name__ == "__main__":
    logging.disable()
    many = int(sys.argv[1]) if sys.argv[1:] else 100_000
    small = measure(300)
    large = measure(many)
    print(f"{'':48}{300:>10,}{many:>10,}{'ratio':>8}")
    for title, figure in large.items():
        print(f"{title:48}{small[title]:10.2f}{figure:10.2f}{figure / small[title]:8.1f}")
