"""Over any mix of traffic, each figure on the page is the one that `agentspec report` gives for that period."""

import json
import tempfile
from contextlib import contextmanager

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from agentspec.assembly import build_catalog, open_store
from agentspec.config import Config
from agentspec.telemetry.dollars import dollars
from agentspec.telemetry.ledger import CACHING, MISS, PREFETCH, REFRESH, LedgerKey, SavingsLedger, saving_counts
from tests.dashboard.conftest import awaited, days_ago, figure
from tests.policies.conftest import PRICES, accept, calling, failing, post, reject
from tests.support.providers import Say
from tests.support.proxy import serving_here

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("cat", "rm")]
DRAFTS = {"read": calling(("cat", {})), "write": calling(("rm", {})), "answer": Say("A draft."), "empty": Say("")}
VERDICTS = {"accept": accept, "reject": reject("No."), "fail": failing(500)}
ENTRIES = ("live", "live", "other", "trial", "cascade", "strong", "unpriced", "pool", "unknown")
AGES = (0, 1, 6, 7, 29, 30)

TURN = st.tuples(st.sampled_from(ENTRIES), st.sampled_from(list(DRAFTS)), st.sampled_from(list(VERDICTS)))
TRAFFIC = st.dictionaries(st.sampled_from(AGES), st.lists(TURN, min_size=6, max_size=20), min_size=2, max_size=3)

# Each headline and each row of a table, in the report's words.
SHOWN = """() => {
  const words = (...parts) => parts.flat().filter(Boolean).join(" ").replaceAll("\\u2212", "-");
  const texts = (root, selector) => [...root.querySelectorAll(selector)].map((one) => one.textContent);
  const headlines = [...document.querySelectorAll(".headline")].map((one) => {
    const [figure] = texts(one, ".figure"), [remark] = texts(one, ".chip"), amounts = texts(one, ".amounts > span");
    if (figure === "\\u2013" && !amounts.length) return "";
    return words(
      `${texts(one, "h2")}: ${figure.replace("\\u2013", "-")}${remark ? ` (${remark})` : ""}.`,
      amounts.map((text, place) => text + (place % 2 ? "." : ":")), texts(one, "p"));
  });
  const rows = [...document.querySelectorAll(".card[data-name] :is(tbody, tfoot) tr")]
    .map((row) => words(texts(row, "th, td")));
  return [...headlines, ...rows, ...texts(document, ".card[data-name] > :is(h2, p), .verdict")].filter(Boolean);
}"""


@contextmanager
def proxy_on(folder, url):
    entries = {name: {"kind": "openai", "model": name, "base_url": url, "retries": 0} for name in (*PRICES, "unpriced")}
    for name, price in PRICES.items():
        entries[name]["price"] = price
    drafting = {"weak": "weak", "strong": "strong", "governor": False, "daily_budget": 1000}
    review = drafting | {"kind": "review", "read_only": ["cat"]}
    entries |= {
        "live": review | {"sample": 0.5},
        "other": review | {"strong": "unpriced", "sample": 0},
        "trial": review | {"mode": "shadow", "sample": 1},
        "cascade": drafting | {"kind": "cascade", "tool_turns": "live"},
        "pool": {"kind": "pool", "members": ["strong"], "fallbacks": ["unpriced"]},
    }
    config = Config(state_dir=folder, state_days=100, models=entries)
    store = open_store(config)
    with serving_here(build_catalog(config, store), store) as proxy:
        yield proxy


async def book_other_work(folder, size):
    """Add the rows that early tools and prompt caches leave. Their own tests show that they do."""
    store = open_store(Config(state_dir=folder, state_days=100))
    ledger = SavingsLedger(store)
    caching = SavingsLedger(store, CACHING)
    guess = {"turns": 2, "judged": 2, "agreed": 1} | saving_counts("seconds", size / 7, size / 3)
    ledger.add(LedgerKey(PREFETCH, "live", "patterns", "cat"), guess)
    caching.add(
        LedgerKey("strong", MISS, "tools changed", "tool 2"), {"count": 1, "tokens": 900 * size, "cost": size / 900}
    )
    caching.add(LedgerKey("strong", REFRESH, "a tool"), {"count": 2, "resumed": 1, "cost": 0.001, "saved": size / 800})
    for part in (ledger, caching, store):
        await part.aclose()


EVERYTHING = [(entry, draft, "accept") for entry in ENTRIES for draft in ("empty", "empty", "read", "write")]


@settings(max_examples=4, phases=[Phase.explicit, Phase.generate])
@example(traffic={0: EVERYTHING, 7: EVERYTHING[:9]}, days=7)
@given(traffic=TRAFFIC, days=st.sampled_from([30, 7, 1]))
def test_every_figure_on_the_page_is_the_reports(models, look, printed, traffic, days):
    with tempfile.TemporaryDirectory() as folder:
        for age, turns in sorted(traffic.items(), reverse=True):
            with days_ago(age), proxy_on(folder, models.server.url) as proxy:
                for entry, draft, verdict in turns:
                    models.weak = DRAFTS[draft]
                    models.judge = VERDICTS[verdict]
                    post(proxy, model=entry, **({} if draft == "answer" else {"tools": TOOLS}))
                awaited(book_other_work(folder, len(turns)))

        report = printed(folder, days)
        requests = sum(len(turns) for age, turns in traffic.items() if age < days)
        with proxy_on(folder, models.server.url) as proxy:
            page = look(proxy, f"requests?days={days}")
            expect(page.locator("main h2")).to_have_text(f"{requests} requests")
            shown = []
            for view in ("models", "caches", "speculation", "overview"):
                page.goto(f"{proxy.url}/dashboard#{view}?days={days}")
                expect(page.locator(f'[data-view="{view}"]')).to_have_attribute("aria-current", "page")
                expect(page.locator("main .card").first).to_be_visible()
                shown += page.evaluate(SHOWN)
            assert [text for text in shown if " ".join(text.split()) not in report] == []
            assert bool(shown) == bool(requests)
            if requests:
                assert_adds_up(page, json.loads(printed(folder, days, as_json=True)), requests)
            page.close()


def assert_adds_up(page, summaries, requests):
    """Work the money out again from the report's JSON, which knows nothing of the page."""
    by_path = page.locator('[data-name="paths"] td[data-heading="Requests"]').all_inner_texts()
    assert sum(map(int, by_path)) == requests
    cells = page.locator('[data-name="savings"] tbody :is(th, [data-heading="Money saved"])').all_inner_texts()
    by_entry = dict(zip(cells[::2], cells[1::2], strict=True))
    for summary in summaries:
        cost = summary["all"]["cost"]
        if summary["mode"] == "live" and cost:
            assert by_entry[summary["policy"]] == dollars(cost["saved"] - summary["audits"]["cost"])
        for refreshes in summary.get("refreshes", ()):
            assert by_entry["(caches kept warm)"] == dollars(refreshes["net_saved"])
    assert "trial" not in by_entry
    net = sum(number_in(cell) for cell in by_entry.values() if cell != "-")
    assert number_in(figure(page, "money").locator(".figure").inner_text()) == pytest.approx(net, abs=0.0003)
    texts = figure(page, "money").locator(".amounts > span").all_inner_texts()
    sums = {label: number_in(text) for label, text in zip(texts[::2], texts[1::2], strict=True)}
    if "Strong alone" in sums:
        paid = sums["With agentspec"] - sums.get("Of that, shadow checks", 0)
        assert sums["Strong alone"] - paid == pytest.approx(net, abs=0.011)


def number_in(text):
    return float(text.replace("\N{MINUS SIGN}", "-").replace("$", ""))
