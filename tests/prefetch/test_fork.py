import asyncio
import json
import math
import threading
from contextlib import ExitStack

import httpx
import openai
import pytest

import agentspec
from agentspec.assembly import build_catalog, open_store
from agentspec.config import Config, load_config
from agentspec.telemetry.ledger import read_ledger, summed
from tests.prefetch.conftest import PATIENCE
from tests.prefetch.loops import LOOPS, chat_tools, client_for
from tests.support.models import SMALL_MODEL
from tests.support.providers import PROTOCOLS, Say
from tests.support.proxy import eventually, serving_here
from tests.support.upstream import chunk
from tests.telemetry.conftest import figures, metric

ASKING = {"x-agentspec-reads": '{"get_order": 2}'}
SENTENCE = "I should think about this for a good while longer. " * 4


@pytest.fixture
def start(tmp_path, model):
    with ExitStack() as running:

        def proxy(inner=None, **settings):
            inner = inner or {"kind": "openai", "base_url": model.url, "retries": 0}
            config = Config(
                state_dir=str(tmp_path), models={"inner": inner, "m": {"kind": "fork", "model": "inner"} | settings}
            )
            store = open_store(config)
            return running.enter_context(serving_here(build_catalog(config, store), store))

        yield proxy


class Server:
    """As vLLM: it reasons a sentence at a time, and waits for each probe that it expects."""

    def __init__(self, model, *guesses, confidence=0.99, before_the_call=lambda: None):
        self.guesses, self.confidence, self.before_the_call = list(guesses), confidence, before_the_call
        self.probes, self.probed, self.model, model.server.script = [], threading.Semaphore(0), model, self
        self.patience = PATIENCE

    def __call__(self, call):
        if call.body.get("continue_final_message") and len(call.body["messages"]) > 2:
            self.probe(call, "")  # a probe of the answer, which would sometimes win the race with its end
        elif call.body.get("continue_final_message"):
            self.probes.append(call.body)
            self.probe(call, self.guesses[(len(self.probes) - 1) % len(self.guesses)])
            self.probed.release()
        elif len(call.body["messages"]) > 1:
            Say("Done.")(call)
        elif call.body.get("stream"):
            self.reply(call)

    def probe(self, call, order):
        tokens = [
            (' "', 0.1),
            ("get", 1),
            ("_order", self.confidence),
            ('",', 1),
            (f' "arguments": {{"id": "{order}"}}}}', 0.1),
        ]
        answer = Say(reasoning="".join(token for token, _ in tokens)).whole("chat")
        content = [{"token": token, "logprob": math.log(chance), "top_logprobs": []} for token, chance in tokens]
        answer["choices"][0]["logprobs"] = {"content": content}
        call.answer(answer if order else {"error": {"message": "No prefill here."}}, 200 if order else 400)

    def reply(self, call):
        opening, *rest = Say(calls=(("call_1", "get_order", '{"id": "A-1"}'),)).events("chat")
        call.begin_stream()
        call.send(opening)
        for _ in self.guesses:
            call.send(opening | chunk(reasoning_content=SENTENCE))
            self.probed.acquire(timeout=self.patience)
            threading.Event().wait(0.05)
        if self.before_the_call() == "fail":
            return call.send({"error": {"message": "Out of memory."}}, b"")
        self.model.log.asked.add("A-1")
        return call.send(*rest, b"")


def stream(proxy, headers=ASKING, **fields):
    body = {
        "model": "m",
        "stream": True,
        "messages": [{"role": "user", "content": "Find A-1."}],
        "tools": chat_tools(["get_order"]),
    }
    lines = httpx.post(
        f"{proxy.url}/v1/chat/completions", json=body | fields, headers=headers, timeout=120
    ).text.splitlines()
    guesses = [json.loads(line.split(" ", 2)[2]) for line in lines if line.startswith(": agentspec-guess")]
    return [json.loads(guess["arguments"]) for guess in guesses], [line for line in lines if line.startswith("data")]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_tool_starts_while_the_model_reasons(start, model, log, config, protocol, streamed):
    Server(model, "A-1", before_the_call=lambda: log.wait_for("get_order", "A-1"))
    tools = {"get_order": agentspec.tool(lambda id: log.note("get_order", id), name="get_order", read_only=True)}
    client, results = client_for(protocol, start().url), []

    @agentspec.accelerate(tools, config=config)
    def agent():
        results.append(LOOPS[protocol](client, tools, "Find A-1.", streamed))

    agent()
    assert (results, log.entries) == (["Done."], [("get_order", "A-1", "early")])


def test_the_probe_continues_the_turn_and_others_see_an_ordinary_stream(start, model):
    server, proxy = Server(model, "A-1"), start()
    guesses, events = stream(proxy)
    (probe,) = server.probes
    assert probe["messages"][-1]["content"] == f'<think>\n{SENTENCE}\n</think>\n\n<tool_call>\n{{"name":'
    assert (probe["tools"], probe["temperature"], probe["max_tokens"]) == (chat_tools(["get_order"]), 0, 160)
    server.patience = 0.2
    assert (guesses, stream(proxy, {}), len(server.probes)) == ([{"id": "A-1"}], ([], events), 1)


@pytest.mark.parametrize(
    ("script", "passed_on", "probes"),
    [(["A-7", "A-1", "A-1", "A-9"], ["A-7", "A-1"], 3), (list("abcdefg"), list("abcde"), 5), (["", "A-1"], [], 1)],
    ids=["until two agree", "five at most", "not after a refusal"],
)
def test_it_probes_again(start, model, script, passed_on, probes):
    server = Server(model, *script)
    server.patience = 0.4
    guesses, events = stream(start())
    assert ([guess["id"] for guess in guesses], len(server.probes), events[-1]) == (passed_on, probes, "data: [DONE]")


@pytest.mark.parametrize(
    ("confidence", "reads", "count"), [(0.91, "get_order", 1), (0.89, "get_order", 0), (1, "other", 0)]
)
def test_the_gate(start, model, confidence, reads, count):
    Server(model, "A-1", confidence=confidence)
    assert len(stream(start(), {"x-agentspec-reads": json.dumps({reads: None})})[0]) == count


def test_a_reply_with_no_reasoning_is_not_forked(start, model):
    assert (stream(start())[0], len(model.server.calls)) == ([], 1)


def test_probes_that_never_pay_stop(start, model):
    server, proxy = Server(model, ""), start()
    server.patience = 0.1
    for _ in range(12):
        stream(proxy)
    assert len(server.probes) == 8


@pytest.mark.parametrize(("seconds", "governor", "probes"), [(0, True, 0), (60, True, 1), (0, False, 1)])
def test_tools_that_are_quicker_than_a_step_are_not_probed_for(start, model, seconds, governor, probes):
    server, proxy = Server(model, *["A-1"] * 3), start(governor=governor, max_probes=1)
    server.patience = 0.1
    stream(proxy)  # which shows how long a step takes
    server.probes.clear()
    stream(proxy, {"x-agentspec-reads": json.dumps({"get_order": seconds})})
    assert len(server.probes) == probes


@pytest.mark.parametrize(("seconds", "credited"), [(0.25, 0.25), (None, 1)])
def test_a_hit_counts_for_no_more_than_its_tool_takes(start, model, tmp_path, seconds, credited):
    async def probe_counts():
        store = open_store(Config(state_dir=str(tmp_path)))
        try:
            return summed((await read_ledger(store, 2)).values())
        finally:
            await store.aclose()

    Server(model, "A-1", before_the_call=lambda: threading.Event().wait(1.5))
    stream(start(), {"x-agentspec-reads": json.dumps({"get_order": seconds})})
    assert eventually(lambda: asyncio.run(probe_counts()))["overlap"] == credited


def test_a_failure_after_a_guess_keeps_its_status(start, model, config):
    Server(model, "A-1", before_the_call=lambda: "fail")
    tools = {"get_order": agentspec.tool(lambda id: id, name="get_order", read_only=True)}
    with pytest.raises(openai.InternalServerError, match="Out of memory"):
        agentspec.accelerate(tools, config=config)(LOOPS["chat"])(client_for("chat", start().url), tools, "Find A-1.")


def test_a_bad_header_is_named(start):
    response = httpx.post(f"{start().url}/v1/chat/completions", json={}, headers={"x-agentspec-reads": "get_order"})
    assert (response.status_code, "x-agentspec-reads must be" in response.text) == (400, True)


@pytest.mark.parametrize(
    "entry", ['kind = "anthropic"', 'kind = "openai"', 'kind = "local"\nmodel = "a/b"\nprefix_cache = false']
)
def test_a_model_that_cannot_be_forked_is_refused_at_once(configure, entry):
    with pytest.raises(agentspec.SetupError, match="line 4: 'inner' cannot be forked"):
        load_config(configure(f'[models.m]\nkind = "fork"\nmodel = "inner"\n[models.inner]\n{entry}\n'))


def test_a_real_model_is_forked_and_writes_the_same(start):
    proxy = start({"kind": "local", "model": SMALL_MODEL, "device": "cpu"}, min_confidence=0, max_probes=1)
    tools = [{"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}]
    # Its end and the start of a call are banned, so that the reply outlasts the probe.
    request = {"tools": tools, "temperature": 0, "max_tokens": 120, "logit_bias": {"2": -100, "44": -100}}

    def said(events):
        return "".join(json.loads(event[6:])["choices"][0]["delta"].get("content") or "" for event in events[:-1])

    guesses, forked = stream(proxy, {"x-agentspec-reads": '{"get_time": null}'}, **request)
    assert (len(guesses), said(forked)) == (1, said(stream(proxy, {}, **request)[1]))

    data = figures(proxy, lambda data: len(data["recent"]) == 2)
    work = [[bar for bar in one["bars"] if bar["kind"] != "queue"] for one in data["recent"]]
    plain, probed = ([(bar["kind"], bar.get("outcome")) for bar in bars] for bars in work)
    assert plain == [("chat", None), ("prefill", None), ("decode", None)]
    assert probed[:4] == [*plain, ("probe", "missed")]
    assert work[0][1]["cached_tokens"] > 0
    assert data["models"][0]["decoded"] >= data["models"][0]["steps"] == metric(proxy, "agentspec_engine_steps_total")
