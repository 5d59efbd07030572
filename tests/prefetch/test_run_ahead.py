"""Run-ahead on the real SDKs and frameworks. The model holds its first reply until a later request has come."""

import asyncio
import json
import re
import time
from functools import partial
from unittest.mock import patch

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import agentspec
from agentspec import assembly
from agentspec.adapters.frameworks import langchain as for_langchain
from agentspec.adapters.frameworks import pydantic_ai as for_pydantic_ai
from agentspec.adapters.frameworks.background_loop import BackgroundLoopHandle
from agentspec.adapters.frameworks.openai_agents import PrefetchRunner
from agentspec.adapters.wire import chat, messages, responses
from agentspec.adapters.wire.provider_effects import provider_effect
from agentspec.config import load_config
from agentspec.policies.lookahead.history import AgentHistory
from agentspec.telemetry.overview import overview
from agentspec.telemetry.report import report
from tests.prefetch.conftest import PATIENCE
from tests.prefetch.loops import ASYNC_LOOPS, LOOPS, chat_loop, client_for, responses_loop
from tests.prefetch.shop import READS, HangUp, Shop, get_invoice, get_order
from tests.support.providers import Say, check_request, protocol_of
from tests.support.proxy import eventually
from tests.support.upstream import Upstream

agents.set_tracing_disabled(True)
ANSWER = "get_order of A-2, get_invoice of A-2"
LONG_ENOUGH = 0.15
"""For a request that must not be sent: it would have come by then."""


@pytest.fixture
def shop():
    with Upstream() as server:
        yield Shop(server)


@pytest.fixture
def config(configure):
    return configure("[prefetch]\nrun_ahead = 2\n")


@pytest.fixture
def spans(config, monkeypatch):
    """The spans of the calls that ran ahead, as the telemetry receives them."""
    observer = BackgroundLoopHandle(config).background.observer
    record = observer.closed
    ahead = []

    def closed(ended):
        record(ended)
        ahead.extend(span for span in ended if span.kind == "ahead")

    monkeypatch.setattr(observer, "closed", closed)
    return ahead


def decorated(loop, client, config, functions=(get_order, get_invoice), **options):
    """Return a function from a task to its answer, for a sync or an async loop."""
    is_async = asyncio.iscoroutinefunction(loop)
    tools = {}
    for function in functions:
        body = partial(asyncio.to_thread, function) if is_async else function
        tools[function.__name__] = agentspec.tool(body, name=function.__name__, read_only=function.__name__ in READS)
    agent = agentspec.accelerate(tools.values(), config=config)(loop)

    async def run_async(task):
        async with client() as opened:
            return await agent(opened, tools, task, **options)

    if is_async:
        return lambda task: asyncio.run(run_async(task))
    opened = client()
    return lambda task: agent(opened, tools, task, **options)


def agent_on(protocol, shop, config, *, is_async=False, **options):
    if protocol == "responses":
        options["store"] = False
    loop = (ASYNC_LOOPS if is_async else LOOPS)[protocol]
    return decorated(loop, partial(client_for, protocol, shop.url, is_async), config, **options)


def reported(config, capsys, *, as_json=True):
    BackgroundLoopHandle(config).background.flush()
    report(assembly.open_store(load_config(config)), 1, as_json=as_json)
    return " ".join(capsys.readouterr().out.split())


def assert_runs_two_ahead(shop, run):
    # Otherwise the machine's load would decide whether a call seems worth starting.
    with patch.object(AgentHistory, "note_turn"):
        run("Find A-1.")
        shop.expect(READS, awaited_turn=2)
        assert run("Find A-2.") == ANSWER
    assert shop.came_early
    assert sorted(shop.turns) == [0, 1, 2], "a call that ran ahead was not used"
    for call in shop.server.calls[-2:]:
        check_request(protocol_of(call), call.body | {"stream": False})


def assert_stays_back(shop, run, task="Find A-2."):
    run("Find A-1.")
    shop.expect(READS, awaited_turn=1, seconds=LONG_ENOUGH)
    assert run(task) == ANSWER
    assert (shop.came_early, shop.turns) == (False, [0, 1, 2])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", LOOPS)
def test_a_sync_loop_uses_the_calls_that_ran_ahead(shop, config, protocol, stream):
    assert_runs_two_ahead(shop, agent_on(protocol, shop, config, stream=stream))


@pytest.mark.parametrize(("protocol", "stream"), [("chat", False), ("chat", True), ("messages", True)])
def test_an_async_loop_uses_the_calls_that_ran_ahead(shop, config, protocol, stream):
    assert_runs_two_ahead(shop, agent_on(protocol, shop, config, is_async=True, stream=stream))


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_langchain(shop, config, provider):
    if provider == "openai":
        model = ChatOpenAI(model="m", base_url=f"{shop.url}/v1", api_key="k")
    else:
        model = ChatAnthropic(model="m", base_url=shop.url, api_key="k")
    agent = create_agent(model, [get_order, get_invoice], middleware=[for_langchain.Prefetch(READS, config=config)])
    assert_runs_two_ahead(shop, lambda task: agent.invoke({"messages": [HumanMessage(task)]})["messages"][-1].text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_agents_sdk(shop, config, kind, stream):
    runner = PrefetchRunner(READS, config=config)
    tools = [agents.function_tool(get_order), agents.function_tool(get_invoice)]

    async def run(task):
        async with client_for("chat", shop.url, asynchronous=True) as client:
            settings = agents.ModelSettings(store=False)
            agent = agents.Agent("shop", model=kind("m", client), tools=tools, model_settings=settings)
            if not stream:
                return (await runner.run(agent, task)).final_output
            result = runner.run_streamed(agent, task)
            _ = [event async for event in result.stream_events()]
            return result.final_output

    assert_runs_two_ahead(shop, lambda task: asyncio.run(run(task)))


@pytest.mark.parametrize("stream", [False, True])
def test_pydantic_ai(shop, config, stream):
    async def run(task):
        async with client_for("chat", shop.url, asynchronous=True) as client:
            model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
            capability = for_pydantic_ai.Prefetch(READS, config=config)
            agent = pydantic_ai.Agent(model, tools=[get_order, get_invoice], capabilities=[capability])
            if not stream:
                return (await agent.run(task)).output
            async with agent.run_stream(task) as result:
                return await result.get_output()

    assert_runs_two_ahead(shop, lambda task: asyncio.run(run(task)))


def test_a_model_of_the_config_runs_ahead_and_prices_what_is_dropped(shop, configure, capsys):
    entry = f'[models.m]\nkind = "openai"\nbase_url = "{shop.url}"\nprice = {{ input = 1, output = 5 }}\n'
    config = configure(f"[prefetch]\nrun_ahead = 2\n{entry}")
    run = agent_on("chat", shop, config)
    assert_runs_two_ahead(shop, run)
    shop.expect([], awaited_turn=1)
    shop.scripts[1] = hang_up = HangUp()
    run("Find A-3.")
    assert hang_up.happened.wait(PATIENCE)
    assert json.loads(reported(config, capsys))[0]["ahead"]["dropped"]["cost"] > 0


def test_it_is_off_unless_set(shop, configure):
    assert_stays_back(shop, agent_on("chat", shop, configure()))


def test_it_goes_no_deeper_than_it_is_set_to(shop, configure):
    run = agent_on("chat", shop, configure("[prefetch]\nrun_ahead = 1\n"))
    run("Find A-1.")
    shop.expect(READS, awaited_turn=2, seconds=LONG_ENOUGH)
    assert run("Find A-2.") == ANSWER
    assert not shop.came_early


def test_rival_guesses_are_both_followed(shop, config):
    run = agent_on("chat", shop, config)
    for tool in READS:
        shop.expect([tool])
        run("Find A-1.")
    shop.expect([])

    def answer_after_both(call):
        eventually(lambda: shop.turns.count(1) == 2, PATIENCE)
        Say(calls=(("call_real0", "get_order", '{"id": "A-2"}'),))(call)

    shop.scripts[0] = answer_after_both
    assert run("Find A-2.") == "get_order of A-2"
    assert shop.turns.count(1) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_wrong_guess_closes_its_connections_while_the_agent_goes_on(shop, config, is_async, stream):
    def refund(id: str) -> str:
        assert all(hang_up.happened.wait(PATIENCE) for hang_up in hang_ups)
        return f"refund of {id}"

    run = agent_on("chat", shop, config, is_async=is_async, stream=stream, functions=[get_order, get_invoice, refund])
    run("Find A-1.")
    shop.expect(["refund"], awaited_turn=2)
    hang_ups = [HangUp(), HangUp()]
    shop.scripts = dict(enumerate(hang_ups, 1))
    assert run("Find A-2.") == "refund of A-2"


def test_a_write_in_a_held_reply_runs_only_when_the_agent_has_asked(shop, config):
    def refund(id: str) -> str:
        refunds.append(id)
        return f"refund of {id}"

    def refuse_late(call):
        time.sleep(LONG_ENOUGH)
        Say("Not today.")(call)

    refunds = []
    run = agent_on("chat", shop, config, functions=[get_order, refund])
    shop.expect(["get_order", "refund"])
    run("Find A-1.")
    shop.expect(["get_order", "refund"], awaited_turn=1)
    shop.scripts[0] = refuse_late
    assert run("Find A-2.") == "Not today."
    assert (sorted(shop.turns), refunds) == ([0, 1], ["A-1"])


def test_a_request_that_differs_by_one_header_is_sent_itself(shop, config):
    def client():
        opened = client_for("chat", shop.url)
        create = opened.chat.completions.create
        opened.chat.completions.create = lambda **body: create(**body, extra_headers={"x-user": users.pop(0)})
        return opened

    users = ["ann", "ann", "ann", "ann", "bob", "bob"]
    run = decorated(chat_loop, client, config)
    run("Find A-1.")
    shop.expect(READS, awaited_turn=1)
    assert run("Find A-2.") == ANSWER
    assert shop.turns.count(1) == 2


@pytest.mark.parametrize(("protocol", "stream"), [("chat", False), *((protocol, True) for protocol in LOOPS)])
def test_a_reply_that_quotes_a_call_id_has_the_real_one(shop, config, protocol, stream):
    def quote(call):
        call_id = re.search(r'(?:call|use)_id": "(\w+)', json.dumps(call.body))[1]
        Say(f"I call it {call_id}, etc")(call)

    run = agent_on(protocol, shop, config, stream=stream)
    shop.expect(["get_order"])
    run("Find A-1.")
    shop.expect(["get_order"], awaited_turn=1)
    shop.scripts[1] = quote
    assert (run("Find A-2."), sorted(shop.turns)) == ("I call it call_real0, etc", [0, 1])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("use", ["in reasoning", "a piece in a call"])
def test_a_reply_whose_use_of_a_made_up_id_cannot_be_mapped_is_not_used(shop, config, use, stream):
    def late_quote(call):
        made_up = call.body["messages"][1]["content"][0]["id"]
        say = Say("Unseen.", reasoning=f"It was {made_up}")
        if use != "in reasoning":
            say = Say(calls=(("toolu_1", "get_invoice", json.dumps({"id": made_up[-8:]})),))
        if not stream:
            return say(call)
        events = say.events("messages")
        call.begin_stream()
        call.send(*events[:3])
        time.sleep(LONG_ENOUGH)  # the agent asks meanwhile
        return call.send(*events[3:], b"")

    run = agent_on("messages", shop, config, stream=stream)
    run("Find A-1.")
    shop.expect(["get_order"], awaited_turn=1)
    shop.scripts[1] = late_quote
    assert run("Find A-2.") == "get_order of A-2"


@pytest.mark.parametrize("failure", ["a refusal", "an error event"])
def test_a_call_that_fails_ahead_is_sent_again(shop, config, spans, failure):
    run = agent_on("chat", shop, config, stream=True)
    run("Find A-1.")
    shop.expect(READS, awaited_turn=1)
    error = {"error": {"message": "Slow down."}}
    shop.scripts[1] = lambda call: call.answer(error, 429) if failure == "a refusal" else call.stream(error)
    assert run("Find A-2.") == ANSWER
    eventually(lambda: "failed" in [span.facts["outcome"] for span in spans], PATIENCE)


def test_it_stops_for_an_agent_whose_requests_cannot_be_predicted(shop, config, caplog):
    def stamping_loop(client, tools, task):
        return chat_loop(client, {"get_order": lambda id: f"{tools['get_order'](id)} for {len(shop.turns)}"}, task)

    caplog.set_level("INFO")
    run = decorated(stamping_loop, partial(client_for, "chat", shop.url), config)
    shop.expect(["get_order"])
    run("Find A-1.")
    shop.expect(["get_order"], awaited_turn=1, seconds=LONG_ENOUGH)
    run("Find A-2.")
    assert not shop.came_early
    assert "cannot be predicted" in caplog.text


def test_a_large_context_does_not_run_ahead(shop, config, caplog):
    caplog.set_level("INFO")
    assert_stays_back(shop, agent_on("chat", shop, config), "Find A-2." + " and" * 90_000)
    assert "large contexts" in caplog.text


@pytest.mark.parametrize("options", [{}, {"store": False, "background": True}, {"store": False, "conversation": "c"}])
def test_a_request_with_effects_does_not_run_ahead(shop, config, options):
    assert_stays_back(shop, decorated(responses_loop, partial(client_for, "responses", shop.url), config, **options))


@pytest.mark.parametrize(
    ("codec", "fields", "named"),
    [
        (chat.CODEC, {"store": True}, "store"),
        (chat.CODEC, {"web_search_options": {}}, "web_search_options"),
        (responses.CODEC, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (responses.CODEC, {"tools": [{"type": "mcp", "server_label": "shop"}]}, "mcp"),
        (responses.CODEC, {"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]}, "code_interpreter"),
        (messages.CODEC, {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}, "web_fetch"),
        (messages.CODEC, {"mcp_servers": [{"type": "url", "name": "shop"}]}, "mcp_servers"),
    ],
)
def test_effects_at_the_provider_are_named(codec, fields, named):
    history = "input" if codec is responses.CODEC else "messages"
    body = {"model": "m", history: [{"role": "user", "content": "Hello."}]}
    assert provider_effect(codec.read_request(body), body) is None
    assert named in provider_effect(codec.read_request(body | fields), body | fields)


def test_a_response_hook_sees_no_reply_that_the_agent_did_not_ask_for(shop, config):
    def client():
        opened = client_for("chat", shop.url)
        opened._client.event_hooks["response"].append(seen.append)
        return opened

    seen = []
    assert_stays_back(shop, decorated(chat_loop, client, config))
    assert len(seen) == 6


def test_dropped_calls_are_counted_in_spans_and_the_report(shop, config, spans, capsys):
    def without_usage(call):
        call.answer(Say("Unseen.").whole("chat") | {"usage": {"prompt_tokens": 0, "completion_tokens": 0}})

    run = agent_on("chat", shop, config)
    assert_runs_two_ahead(shop, run)
    shop.expect([], awaited_turn=2)
    shop.scripts = {1: HangUp(), 2: without_usage}
    assert run("Find A-3.") == "Nothing to do."
    eventually(lambda: len(spans) == 4, PATIENCE)
    dropped = [span.facts for span in spans if span.facts["outcome"] != "used"]
    assert len(dropped) == 2
    assert all(facts["estimated"] and facts["input_tokens"] > 0 for facts in dropped)

    ahead = json.loads(reported(config, capsys))[0]["ahead"]
    assert (ahead["calls"], ahead["dropped"]["calls"], ahead["dropped"]["cost"]) == (4, 2, None)
    assert ahead["dropped"]["input_tokens"] == sum(facts["input_tokens"] for facts in dropped)
    assert "Of 4 model calls that ran ahead, 2 were dropped." in reported(config, capsys, as_json=False)
    figures = asyncio.run(overview(assembly.open_store(load_config(config)), 1))
    assert sum(row["used"] for row in figures["guesses"]) == 2, "the dashboard takes model calls for tool calls"
