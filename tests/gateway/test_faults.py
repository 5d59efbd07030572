"""Upstreams that break, stall and refuse, on real sockets."""

import json
import threading
import time
from email.utils import formatdate

import httpx
import pytest

from agentspec.server.streaming import KeepAliveTimings
from tests.gateway.conftest import PATHS, each_client, each_mode, each_upstream, events_of
from tests.support.agents import API_ERRORS
from tests.support.providers import Say
from tests.support.proxy import eventually

REMOVE = Say("Removing.", (("a", "rm", '{"path":"/home/me/tmp"}'),))
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def up_to_half_the_call(kind):
    events = REMOVE.events(kind)
    return events[: next(at for at, event in enumerate(events, 1) if "'/ho'" in str(event))]


def closes_a_call(client, events):
    if client == "chat":
        return any(choice["finish_reason"] == "tool_calls" for e in events if "choices" in e for choice in e["choices"])
    if client == "responses":
        return any(
            e["type"].endswith("arguments.done") or "call_id" in e.get("item", ())
            for e in events
            if ".done" in e["type"]
        )
    calls = {e["index"] for e in events if e.get("content_block", {}).get("type") == "tool_use"}
    return any(e["type"] == "content_block_stop" and e["index"] in calls for e in events)


@pytest.fixture(scope="module")
def retrying(start):
    return start(retries=2)


@each_client
@each_upstream
@pytest.mark.parametrize("how", ["reset", "end", "error", "garbage"])
def test_a_broken_stream_is_an_error_that_closes_no_call_and_is_not_retried(
    retrying, agent, post, upstream, client, kind, how
):
    last = {"error": [OVERLOADED], "garbage": [b"data: {oops\n\n"]}.get(how, [])
    upstream.streams(*up_to_half_the_call(kind), *last, broken=how == "reset")
    events = events_of(post(client, kind, via=retrying, stream=True))
    assert "rm" in json.dumps(events)
    assert not closes_a_call(client, events)
    assert len(upstream.calls) == 1
    for stream in (False, True):
        with pytest.raises(API_ERRORS, match=r"Overloaded|upstream"):
            agent(client, stream).ask(kind)


@each_client
@each_upstream
@pytest.mark.parametrize("ending", ["limit", "done"])
def test_a_call_cut_by_the_token_limit_is_not_closed_whatever_the_upstream_says(
    agent, post, upstream, client, kind, ending
):
    upstream.streams(*Say(calls=(("a", "rm", '{"path":"/ho'),), ending=ending).events(kind))
    assert not closes_a_call(client, events_of(post(client, kind, stream=True)))
    assert agent(client).ask(kind).ending == agent(client, stream=False).ask(kind).ending == "limit"


@each_client
def test_the_check_for_closed_calls_sees_one(post, upstream, client):
    upstream.script = REMOVE
    assert closes_a_call(client, events_of(post(client, "chat", stream=True)))


def test_arguments_that_are_not_json_reach_a_client_that_can_hold_them_and_are_an_error_otherwise(agent, upstream):
    upstream.streams(*Say(calls=(("a", "rm", "{'path': 1}"),)).events("chat"))
    assert agent("responses").ask("chat").calls == [("rm", "{'path': 1}")]
    with pytest.raises(API_ERRORS, match="rm with arguments that are not a JSON object"):
        agent("messages", stream=False).ask("chat")


@each_client
@each_upstream
@pytest.mark.parametrize(
    ("script", "status"),
    [
        (lambda call: call.answer(OVERLOADED), 529),
        (lambda call: call.stream(OVERLOADED), 529),
        (lambda call: call.stream(), 502),
        (lambda call: call.stream(b"data: [DONE]\n\n"), 502),
        (lambda call: call.answer({}), 502),
        (lambda call: call.answer(b"<html>Sign in</html>", content_type="text/html"), 502),
        (lambda call: call.answer(b"Bad gateway", 503), 503),
        (lambda call: call.answer(b"", 307, location="/elsewhere"), 502),
    ],
    ids=["error in a 200", "error event", "nothing", "only DONE", "empty object", "html", "plain 503", "redirect"],
)
def test_a_failure_before_content_has_a_status(post, upstream, client, kind, script, status):
    upstream.script = script
    response = post(client, kind, stream=True)
    assert (response.status_code, len(upstream.calls)) == (status, 1)
    assert response.json()["error"]["message"]


def test_an_upstream_that_is_down_is_named(start, post):
    response = post("chat", "chat", via=start(base_url="http://127.0.0.1:1"))
    assert response.status_code == 502
    assert "Cannot connect to the upstream at 127.0.0.1:1" in response.text


@each_upstream
def test_an_upstream_may_ignore_the_mode_that_was_asked_for(agent, upstream, kind):
    upstream.script = lambda call: call.answer(REMOVE.whole(kind))
    streamed = agent(kind).ask(kind)
    upstream.streams(*REMOVE.events(kind))
    assert agent(kind, stream=False).ask(kind) == streamed
    assert streamed.calls == [("rm", {"path": "/home/me/tmp"})]


@pytest.mark.parametrize("kind", ["chat", "messages"])
def test_a_reset_after_the_finish_reason_loses_nothing(agent, upstream, kind):
    upstream.streams(*REMOVE.events(kind)[:-1], broken=True)
    assert agent("responses").ask(kind).ending == "calls"


@each_upstream
def test_failures_before_content_are_retried_unseen(retrying, agent, upstream, kind):
    opening = Say("ok").events(kind)[: {"chat": 1, "messages": 2, "responses": 3}[kind]]
    opening += [{"choices": [{"index": 0, "delta": {}, "content_filter_results": {}}]}] * (kind == "chat")
    failures = [
        lambda call: call.answer(OVERLOADED, 529, retry_after=0),
        lambda call: call.stream(*opening, broken=True),
    ]
    upstream.script = lambda call: (failures.pop(0) if failures else Say("ok"))(call)
    assert agent(kind, via=retrying).ask(kind).text == "ok"
    assert len(upstream.calls) == 3


@pytest.mark.parametrize("header", [{"retry_after": "0.6"}, {"retry_after_ms": 600}, "date"])
def test_a_retry_is_never_sooner_than_retry_after(retrying, post, upstream, header):
    times = []

    def busy_once(call):
        times.append(time.monotonic())
        wait = {"retry_after": formatdate(time.time() + 1.7, usegmt=True)} if header == "date" else header
        call.answer(OVERLOADED, 429, **wait) if len(times) == 1 else Say("ok")(call)

    upstream.script = busy_once
    assert post("chat", "chat", via=retrying).status_code == 200
    assert times[1] - times[0] >= 0.59


@pytest.mark.parametrize(
    ("status", "error", "headers", "tries"),
    [
        (429, {}, {"retry_after": 120}, 1),
        (429, {"code": "insufficient_quota"}, {}, 1),
        (500, {}, {"x_should_retry": "false"}, 1),
        (400, {}, {}, 1),
        (503, {}, {"retry_after": 0}, 3),
    ],
)
def test_what_retrying_cannot_mend_goes_to_the_client(retrying, post, upstream, status, error, headers, tries):
    upstream.script = lambda call: call.answer({"error": {"message": "No."} | error}, status, **headers)
    assert (post("messages", "chat", via=retrying, stream=True).status_code, len(upstream.calls)) == (status, tries)


@pytest.fixture(scope="module")
def impatient(start):
    return start(KeepAliveTimings(hold=0.1, keep_alive=0.05))


@pytest.mark.parametrize(
    ("client", "sign"),
    [("chat", b": keep-alive"), ("responses", b"event: response.in_progress"), ("messages", b"event: ping")],
)
@pytest.mark.parametrize("fails", [False, True])
def test_silence_is_filled_with_each_protocols_keep_alive(impatient, upstream, http, agent, client, sign, fails):
    heard = threading.Event()
    upstream.script = lambda call: heard.wait(20) and (call.answer(OVERLOADED, 529) if fails else Say("late")(call))
    body, received = agent(client).body("chat") | {"stream": True}, b""
    with http.stream("POST", impatient.url + PATHS[client], json=body) as response:
        for data in response.iter_bytes():
            received += data
            if received.count(sign) >= 3:
                heard.set()
    assert (response.status_code, heard.is_set(), b"Overloaded" in received) == (200, True, fails)


@each_client
def test_the_sdks_read_past_keep_alives(impatient, agent, upstream, client):
    def haltingly(call):
        time.sleep(0.25)
        events = REMOVE.events("chat")
        call.begin_stream()
        call.send(*events[:7])
        time.sleep(0.2)
        call.send(*events[7:], b"")

    upstream.script = haltingly
    assert agent(client, via=impatient).ask("chat").calls == [("rm", {"path": "/home/me/tmp"})]


def test_endless_silence_is_a_timeout(start, post, upstream):
    upstream.script = lambda call: call.wait_for_hang_up()
    response = post("chat", "chat", via=start(timeout=0.2), stream=True)
    assert (response.status_code, "silent for 0.2 s" in response.text) == (504, True)


@each_client
@each_mode
@pytest.mark.parametrize("begun", [False, True])
def test_a_client_that_leaves_cancels_the_upstream(proxy, agent, upstream, http, client, stream, begun):
    def stall(call):
        if begun:
            call.begin_stream()
            call.send(*up_to_half_the_call("chat"))
        call.wait_for_hang_up()

    upstream.script = stall
    with pytest.raises(httpx.ReadTimeout):
        http.post(proxy.url + PATHS[client], json=agent(client).body("chat") | {"stream": stream}, timeout=0.3)
    assert eventually(lambda: upstream.calls and getattr(upstream.calls[-1], "hung_up", False))


def test_connections_to_an_upstream_are_reused(start, post, upstream):
    via = start()
    for _ in range(4):
        post("messages", "chat", via=via, stream=True)
    assert len({call.client_address for call in upstream.calls}) < 4
