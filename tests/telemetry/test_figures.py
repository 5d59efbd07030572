"""The ledger, the metrics and the dashboard, against figures worked out here."""

import asyncio
import json
import math
import re
import subprocess
import threading
from contextlib import aclosing, contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from agentspec.assembly import open_store
from agentspec.bench.processes import started
from agentspec.config import Config
from agentspec.core.spans import Span
from agentspec.server.streaming import KeepAliveTimings
from agentspec.telemetry.exports import TelemetryExporters
from agentspec.telemetry.ledger import read_ledger, summed
from agentspec.telemetry.metrics import MetricsRecorder
from tests.dashboard.conftest import awaited, browser, figure, look  # noqa: F401
from tests.gateway.conftest import PATHS, events_of
from tests.policies.conftest import post
from tests.policies.test_cascade import HARD
from tests.support.providers import PROTOCOLS, Say
from tests.support.proxy import eventually
from tests.telemetry.conftest import figures, metric, program, requests_in, samples

# Every scripted reply has 100 tokens in, 80 of them cached, and 7 out.
WEAK = (100 * 100 + 7 * 500) / 1e6
STRONG = (20 * 1000 + 80 * 100 + 7 * 5000) / 1e6
# With no review to show otherwise, the strong model's prompt is taken to have been cached.
STRONG_SPARED = (100 * 100 + 7 * 5000) / 1e6


async def ledger_total(folder):
    async with aclosing(open_store(Config(state_dir=str(folder)))) as store:
        return summed((await read_ledger(store, 2)).values())


def _entered(net):
    return net and (net["turns"], bool(net["checks"]))


@pytest.mark.parametrize(
    ("skipped", "flawed", "sample", "net", "shown"),
    [
        (3, 1, 0, 3 * (STRONG_SPARED - WEAK) - WEAK, "$0.0810"),
        (0, 2, 0, -2 * WEAK, "\N{MINUS SIGN}$0.0270"),
        (1, 0, 1, STRONG_SPARED - WEAK - STRONG, "\N{MINUS SIGN}$0.0315"),
    ],
    ids=["a gain", "a loss", "a gain that its check outweighs"],
)
def test_all_three_show_the_net_saving(start, models, tmp_path, look, skipped, flawed, sample, net, shown):  # noqa: F811
    proxy = start("cascade", skip=True, sample=sample)
    for _ in range(skipped):
        post(proxy)
    models.weak = Say("")
    for _ in range(flawed):
        post(proxy, HARD)
    spent = (skipped + flawed) * WEAK + (flawed + sample) * STRONG
    # The calls and the ledger are saved apart, in either order.
    figures(proxy, lambda data: sum(row["calls"] for row in data["models"]) == skipped + 2 * flawed + sample)
    data = figures(proxy, lambda data: _entered(data["live"]) == (skipped + flawed, bool(sample)))
    expect(figure(look(proxy), "money").locator(".figure")).to_have_text(shown)

    total = awaited(ledger_total(tmp_path))
    assert total["cost_saved"] - total.get("audit_cost", 0) == pytest.approx(net)
    saved, wasted = (metric(proxy, f"agentspec_{way}_dollars_total", mode="live") for way in ("saved", "wasted"))
    assert (saved - wasted, data["live"]["cost"]["net"]) == pytest.approx((net, net))
    assert (
        metric(proxy, "agentspec_spent_dollars_total"),
        sum(row["cost"] for row in data["models"]),
    ) == pytest.approx((spent, spent))
    saved, wasted = (metric(proxy, f"agentspec_{way}_seconds_total") for way in ("saved", "wasted"))
    seconds = total.get("seconds_saved", 0)
    assert saved - wasted == pytest.approx(seconds)
    # What a skipped turn saved is unknown until the strong model has been timed.
    assert data["live"]["seconds"] is None if skipped else data["live"]["seconds"]["net"] == pytest.approx(seconds)


def test_a_check_counts_against_its_turn_when_the_store_is_slower_than_the_judge(start, monkeypatch):
    monkeypatch.setattr("agentspec.policies.drafting.window.ReplyAuthorLog.note", lambda *arguments: asyncio.sleep(0.5))
    post(proxy := start("cascade", skip=True, sample=1))
    figures(proxy, lambda data: _entered(data["live"]) == (1, True))
    assert metric(proxy, "agentspec_wasted_dollars_total") == pytest.approx(STRONG)


def test_without_the_weak_models_price_the_saving_is_unknown_and_not_a_loss(start, models):
    unpriced = {"weak": {"kind": "openai", "model": "weak", "base_url": models.server.url}}
    post(proxy := start("cascade", skip=True, sample=1, more=unpriced))
    assert figures(proxy, lambda data: data["live"] and data["live"]["checks"])["live"]["cost"] is None
    assert samples(proxy, "agentspec_wasted_dollars_total") == []


def test_clients_cannot_make_series_without_end(start, models):
    proxy = start(more={"*": {"kind": "openai", "base_url": models.server.url}})
    with httpx.Client() as http:
        for number in range(60):
            body = {"model": f'"{number}\\\n\ud83d', "messages": [{"role": "user", "content": "Hi"}]}
            reply = http.post(f"{proxy.url}/v1/chat/completions", content=json.dumps(body))
            assert reply.headers["x-agentspec-path"] == "direct"
    assert len(samples(proxy, "gen_ai_client_inference_duration_seconds_count")) == 51
    assert metric(proxy, "agentspec_request_duration_seconds_count", entry="*", path="direct") == 60
    assert {row["cost"] for row in figures(proxy, lambda data: requests_in(data) == 60)["models"]} == {None}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("model", "path"), [("agent", "accepted"), ("weak", "direct")])
def test_a_path_that_missed_the_headers_is_in_the_last_event(start, models, protocol, model, path):
    proxy = start(timings=KeepAliveTimings(0.01, 5))
    body = {"model": model, "stream": True, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    body = {"model": model, "stream": True, "input": "Hi"} if protocol == "responses" else body
    begun = threading.Event()
    models.weak = lambda call: (begun.wait(30), Say("A draft.")(call))
    with httpx.stream("POST", proxy.url + PATHS[protocol], json=body) as reply:
        begun.set()
        events = [event for event in events_of(httpx.Response(200, content=reply.read())) if event != "[DONE]"]
    assert "x-agentspec-path" not in reply.headers
    assert events[-2 if protocol == "messages" else -1]["agentspec"] == {"path": path}


def test_promtool_passes_the_metrics_and_prometheus_answers_grafanas_queries(start, models, tmp_path, monkeypatch):
    exports = TelemetryExporters()
    monkeypatch.setattr("agentspec.server.monitoring.TelemetryExporters", lambda worker: exports)
    proxy = start("cascade", skip=True)

    def of_the_engine_and_the_prefetcher():
        """Their own tests show that they make such spans."""
        for kind, facts in [
            ("decode", {"steps": 2, "output_tokens": 5, "drafted_tokens": 4}),
            ("guess", {"source": "stream", "outcome": "used"}),
            ("probe", {"policy": "fork", "outcome": "hit"}),
        ]:
            (span := Span(kind, "name")).end(**facts)
            MetricsRecorder(exports.meters).record(span)

    def traffic():
        for models.weak, asked in [(Say("A draft."), "Hi"), (Say("A draft."), HARD), (Say(""), HARD)]:
            post(proxy, asked, stream=True)
        of_the_engine_and_the_prefetcher()

    traffic()
    exposition = httpx.get(f"{proxy.url}/metrics").content
    subprocess.run([program("promtool"), "check", "metrics"], input=exposition, check=True, timeout=60)

    panels = json.loads((Path(__file__).parents[2] / "docker/grafana/agentspec.json").read_text())["panels"]
    with scraping(proxy, tmp_path) as ask:
        eventually(lambda: ask("up == 1"))
        traffic()
        for panel in panels:
            query = re.sub(r"\$__(range|rate_interval)", "1m", panel["targets"][0]["expr"])
            values = eventually(lambda query=query: [value for value in ask(query) if math.isfinite(value) and value])
            if wanted := {"Cache reuse": 0.8, "Tokens a step": 2.5}.get(panel["title"]):
                eventually(lambda query=query, wanted=wanted: ask(query) == [pytest.approx(wanted, rel=0.2)])
            assert values, panel["title"]


@contextmanager
def scraping(proxy, folder):
    job = {"job_name": "agentspec", "scrape_interval": "200ms", "static_configs": [{"targets": [proxy.url[7:]]}]}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--web.listen-address=127.0.0.1:{port}"]
    with started("prometheus", [program("prometheus"), *options], folder) as server:

        def ask(query):
            reply = httpx.get(f"http://127.0.0.1:{server.port}/api/v1/query", params={"query": query})
            assert reply.status_code in (200, 503), reply.text
            return [float(one["value"][1]) for one in reply.json()["data"]["result"]] if reply.is_success else []

        yield ask
