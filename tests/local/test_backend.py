import asyncio
import json
import socket
from contextlib import aclosing
from dataclasses import replace

import httpx
import pytest
import torch

from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.adapters.backends.local.planning import plan_models
from agentspec.adapters.backends.local.prompt import TokenizedPrompt
from agentspec.adapters.fitting.backend import TranslatingBackend
from agentspec.adapters.fitting.choices import all_choices
from agentspec.adapters.fitting.destination import UpstreamModelProfile
from agentspec.adapters.wire import messages
from agentspec.adapters.wire.thinking import wants_thinking
from agentspec.assembly import open_store
from agentspec.config import Config, LocalModelSettings
from agentspec.core.catalog import ModelCatalog
from agentspec.core.errors import ApiError
from agentspec.core.events import PartStart
from agentspec.core.messages import Message, Reasoning, Text
from agentspec.core.reply import collect
from agentspec.core.request import (
    CompletionPrompts,
    ForkProbePrefix,
    OutputFormat,
    Request,
    SamplingSettings,
    Tool,
    ToolChoice,
)
from agentspec.engine.gpu import transfer
from agentspec.engine.runners.tuned import TunedCpuRunner
from tests.policies.conftest import post
from tests.support.models import SMALL_MODEL
from tests.support.proxy import eventually, serving_here
from tests.support.schemas import chain, doubling


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    config = Config(state_dir=str(tmp_path_factory.mktemp("state")))
    loaded = LocalModelLoader(config, store := open_store(config)).load(
        plan_models({"m": LocalModelSettings(model=SMALL_MODEL, device="cpu", speculate=False)})["m"]
    )
    yield loaded
    asyncio.run(loaded.aclose())
    asyncio.run(store.aclose())


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slots(backend, monkeypatch, tmp_path, stream):
    monkeypatch.setattr(ModelCatalog, "aclose", lambda self: asyncio.sleep(0))
    endless = {"messages": [{"role": "user", "content": "Go on."}], "logit_bias": {"2": -100}}
    body = json.dumps({"model": "m", "stream": stream, **endless}).encode()
    with serving_here(ModelCatalog({"m": backend}), open_store(Config(state_dir=str(tmp_path)))) as proxy:
        with socket.create_connection(("127.0.0.1", int(proxy.url.split(":")[-1]))) as client:
            client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n")
            client.sendall(b"content-length: %d\r\n\r\n%s" % (len(body), body))
            (sequence,) = eventually(lambda: list(backend.engine.scheduler.running))
        eventually(lambda: backend.engine.memory.available == backend.engine.memory.capacity)
    assert backend.engine.idle
    assert sequence.length < sequence.max_length


async def test_a_full_queue_and_a_hopeless_prompt_are_refused_at_once(backend, monkeypatch):
    monkeypatch.setattr(backend, "_max_queue", 2)
    request = Request("m", (Message("user", (Text("Hello"),)),), max_tokens=1)
    results = await asyncio.gather(*(collect(backend.stream(request)) for _ in range(3)), return_exceptions=True)
    assert [getattr(result, "status", 200) for result in results] == [200, 200, 429]
    with pytest.raises(ApiError, match="has about 10"):
        await collect(backend.stream(Request("m", (Message("user", (Text("word" * 10**7),)),))))


async def test_a_client_that_leaves_a_completion_cancels_all_its_choices(backend):
    completion = CompletionPrompts(("One,", "Two,"), copies=20)
    request = Request("m", (), sampling=SamplingSettings(logit_bias={2: -100}), completion=completion)
    async with aclosing(all_choices(backend, request, completion)) as pieces:
        await anext(pieces)
        assert not backend.engine.idle
    eventually(lambda: backend.engine.idle and backend.engine.memory.available == backend.engine.memory.capacity)


async def test_the_prompt_is_counted_before_its_prefill(backend):
    request = Request("m", (Message("user", (Text("Hello"),)),), max_tokens=1)
    async with aclosing(backend.stream(request)) as events:
        assert (await anext(events)).prompt.input_tokens == await backend.count_tokens(request)
        assert backend.engine.idle


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"output_config": {"effort": "high"}}, False),
        ({"thinking": {"type": "adaptive"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
async def test_a_model_thinks_for_a_messages_client_only_if_that_is_shown(
    backend, monkeypatch, tmp_path, fields, thinks
):
    seen, render = [], backend._prompt_builder.prompt
    monkeypatch.setattr(backend._prompt_builder, "prompt", lambda request: seen.append(request) or render(request))
    request = messages.CODEC.read_request({"model": "m", "messages": [{"role": "user", "content": "hi"}]} | fields)
    async with aclosing(open_store(Config(state_dir=str(tmp_path)))) as store:
        await TranslatingBackend(backend, UpstreamModelProfile("m", "local", frozenset()), store).count_tokens(request)
    assert wants_thinking(seen[0]) is thinks
    assert (b"thinking" in messages.CODEC.reply_writer(request).event(PartStart(Reasoning("")))) is thinks


async def test_an_error_inside_the_engine_fails_one_request(backend, monkeypatch):
    request = Request("m", (Message("user", (Text("Hello"),)),), max_tokens=1)
    with monkeypatch.context() as patch, pytest.raises(ApiError, match="engine failed: division by zero"):
        patch.setattr(TunedCpuRunner, "forward", lambda self, spans: 1 / 0)
        await collect(backend.stream(request))
    assert (await collect(backend.stream(request))).finish.usage.output_tokens == 1


def test_a_lost_card_fails_the_health_check(backend, monkeypatch, tmp_path):
    def fail(*arguments):
        raise RuntimeError("an illegal memory access")

    def forward(self, spans):
        with transfer.using(torch.device("cpu")):
            fail()

    monkeypatch.setattr(ModelCatalog, "aclose", lambda self: asyncio.sleep(0))
    monkeypatch.setattr(TunedCpuRunner, "forward", forward)
    monkeypatch.setattr(backend, "_on_fault", (faults := set()).add)
    with serving_here(
        ModelCatalog({"agent": backend}, faults=faults), open_store(Config(state_dir=str(tmp_path)))
    ) as proxy:
        assert (post(proxy).status_code, httpx.get(f"{proxy.url}/health").status_code) == (500, 200)
        monkeypatch.setattr(transfer, "wait_for", fail)
        assert "until agentspec restarts (an illegal memory access)" in post(proxy).text
        assert httpx.get(f"{proxy.url}/health").status_code == 503


async def test_a_prefill_is_continued_for_a_messages_client(backend, tmp_path):
    turns = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    request = messages.CODEC.read_request({"model": "m", "max_tokens": 6, "temperature": 0, "messages": turns})
    async with aclosing(open_store(Config(state_dir=str(tmp_path)))) as store:
        reply = await collect(
            TranslatingBackend(backend, UpstreamModelProfile("m", "local", frozenset()), store).stream(request)
        )
    assert reply.parts == (Text(" 5, 6,"),)


async def test_a_budget_cuts_reasoning_at_the_same_token_with_drafts_and_without(backend, tmp_path):
    ask = Message("user", (Text("Copy this list: " + "red, green, blue, " * 20),))
    begun = Message("assistant", (Text("<think>red, green, blue, red,"),))
    sampling = SamplingSettings(temperature=0, logit_bias={2: -100})
    request = Request(
        "m", (ask, begun), max_tokens=30, reasoning_budget=20, sampling=sampling, untranslatable=("prefill",)
    )
    plain = await collect(backend.stream(request))
    config = Config(state_dir=str(tmp_path), kv_disk_size=0)
    planned = plan_models({"m": LocalModelSettings(model=SMALL_MODEL, device="cpu")})["m"]
    async with (
        aclosing(open_store(config)) as store,
        aclosing(LocalModelLoader(config, store).load(planned)) as drafting,
    ):
        drafted = await collect(drafting.stream(request))
    assert plain.parts == drafted.parts and list(map(type, plain.parts)) == [Reasoning, Text]
    assert plain.finish.usage.reasoning_tokens == drafted.finish.usage.reasoning_tokens == 20
    assert drafted.finish.usage.accepted_tokens > 0


@pytest.mark.parametrize(("schema", "words"), [(chain(1000), "500 levels deep"), (doubling(40), "10,000 definitions")])
def test_a_schema_that_would_crash_its_compiler_is_refused(backend, schema, words):
    for request in (Request("m", (), tools=(Tool("f", None, schema),)), Request("m", (), output=OutputFormat(schema))):
        with pytest.raises(ApiError, match=words):
            backend._constraints.of(request, TokenizedPrompt([1], ""))


async def test_a_probe_whose_fork_is_refused_ends_without_a_call(backend, monkeypatch):
    monkeypatch.setattr(backend.engine.scheduler, "_start_fork", lambda fork, parent: False)
    request = Request(
        "m", (Message("user", (Text("Count."),)),), tools=(Tool("f", None, None),), fork_id="t", max_tokens=40
    )
    async with aclosing(backend.stream(replace(request, tool_choice=ToolChoice("none")))) as reply, asyncio.timeout(60):
        while not isinstance(await anext(reply), PartStart):
            pass
        probed = await collect(backend.stream(replace(request, probe=ForkProbePrefix("", ""))))
    assert not probed.parts
