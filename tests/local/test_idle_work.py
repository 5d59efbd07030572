"""Work in idle time, from a reply to the next request."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.adapters.backends.local.next_prompt import next_prompt_start
from agentspec.adapters.backends.local.planning import plan_models
from agentspec.adapters.wire import chat
from agentspec.assembly import open_store
from agentspec.config import Config, LocalModelSettings
from agentspec.core.messages import Message, Reasoning, Text, ToolCall, ToolResult
from agentspec.core.reply import collect
from agentspec.core.request import Request, SamplingSettings, Tool, ToolChoice
from agentspec.engine.runners.gpu import GpuRunner
from tests.support.models import SHAPE, save_tiny_model
from tests.support.templates import ASK, TEMPLATES, real_prompter, save_byte_tokenizer

CAT = Tool("cat", "Reads.", {"type": "object", "properties": {"p": {"enum": ["a", "b"]}}, "required": ["p"]})
REQUEST = Request("m", ASK, tools=(CAT,), sampling=SamplingSettings(temperature=0))
THOUGHT = Reasoning("Both files matter.")
CALLS = [ToolCall("call_1", "cat", '{"p":"a"}'), ToolCall("call_2", "cat", '{"p":"b"}')]


def followed_by(request, reply, texts):
    calls = [part for part in reply if isinstance(part, ToolCall)]
    later = [Message("tool", (ToolResult(call.id, (Text(text),)),)) for call, text in zip(calls, texts, strict=False)]
    later = later or [Message("user", (Text(texts[0]),))]
    return replace(request, messages=(*request.messages, Message("assistant", tuple(reply)), *later))


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "llama3_1"])
@pytest.mark.parametrize(("reply", "known"), [([Text("Done.")], 0), (CALLS, 0), (CALLS, 1), (CALLS, 2)])
def test_the_next_prompt_is_known_up_to_its_first_new_text(template, reply, known):
    prompt_builder = real_prompter(template)
    texts = ["First text", "Second text"]
    start = next_prompt_start(prompt_builder, REQUEST, [THOUGHT, *reply], texts[:known])
    real = prompt_builder.prompt(followed_by(REQUEST, [THOUGHT, *reply], texts)).tokens
    assert real[: len(start)] == start
    rest = prompt_builder.vocabulary.decode(real[len(start) :])
    if known == len(texts):
        assert rest == ""
    else:
        assert rest.lstrip(" ").startswith(texts[known])


@pytest.mark.parametrize(
    ("earlier_reply", "is_kept"), [(None, False), ({}, False), ({"reasoning_content": "A greeting."}, True)]
)
def test_reasoning_is_expected_back_from_a_chat_client_that_has_sent_some(earlier_reply, is_kept):
    messages = [{"role": "user", "content": "Read a."}]
    if earlier_reply is not None:
        messages[:0] = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hi.", **earlier_reply}]
    request = chat.CODEC.read_request({"model": "m", "messages": messages})
    prompt_builder = real_prompter("qwen3")
    start = next_prompt_start(prompt_builder, request, [THOUGHT, CALLS[0]], [])
    assert (THOUGHT.text in prompt_builder.vocabulary.decode(start)) == is_kept


def save_tiny_chat_model(folder):
    save_tiny_model(folder, shape=SHAPE | {"vocab_size": 260, "eos_token_id": 257, "max_position_embeddings": 512})
    save_byte_tokenizer(folder, TEMPLATES["hermes"])
    return str(folder)


@pytest.fixture
async def load(tmp_path):
    model = save_tiny_chat_model(tmp_path / "model")
    config = Config(state_dir=str(tmp_path / "state"), kv_disk_size=0)
    store = open_store(config)

    def loaded(runner="tuned", **options):
        settings = LocalModelSettings(model=model, device="cpu", precision="float32", threads=1, **options)
        planned = plan_models({"m": settings})["m"]
        plan = replace(planned.plan, runner=runner, fast_paths=[], capacity=1024)
        return aclosing(LocalModelLoader(config, store).load(replace(planned, plan=plan)))

    yield loaded
    await store.aclose()


async def call_cat(backend, **options):
    request = replace(REQUEST, tool_choice=ToolChoice("required", "cat"), max_tokens=200, **options)
    return list((await collect(backend.stream(request))).parts)


async def first_tokens(backend, reply, text):
    request = replace(followed_by(REQUEST, reply, [text]), max_tokens=5, logprobs=3)
    return await collect(backend.stream(request))


def watch_idle_work(backend, monkeypatch):
    """Return a queue that gets an item whenever the engine has finished all its idle work."""
    finished = asyncio.Queue()
    loop = asyncio.get_running_loop()
    idle_work = backend.engine.idle_work
    step = idle_work.step

    def watched_step():
        step()
        if not idle_work.has_work:
            loop.call_soon_threadsafe(finished.put_nowait, None)

    monkeypatch.setattr(idle_work, "step", watched_step)
    return finished


@pytest.mark.parametrize("runner", ["tuned", "gpu"])
async def test_a_result_finds_all_before_it_cached_and_gets_the_same_reply(load, monkeypatch, runner):
    monkeypatch.setattr(GpuRunner, "prefill_chunk", 64)  # spares a CPU the long probes of the cost model
    async with load(runner) as backend:
        finished = watch_idle_work(backend, monkeypatch)
        reply = await call_cat(backend)
        await asyncio.wait_for(finished.get(), 30)
        prepared = await first_tokens(backend, reply, "Text.")
    async with load(runner, idle_prefill=False) as backend:
        await call_cat(backend)
        plain = await first_tokens(backend, reply, "Text.")

    usage = prepared.finish.usage
    assert usage.input_tokens - usage.cached_tokens == len("Text.<assistant>")
    assert plain.finish.usage.cached_tokens < usage.cached_tokens
    assert prepared.parts == plain.parts
    if runner == "tuned":
        assert prepared.logprobs == plain.logprobs


async def test_a_prefetched_result_is_computed_when_it_comes(load, monkeypatch):
    result = asyncio.Future()
    async with load() as backend:
        finished = watch_idle_work(backend, monkeypatch)
        reply = await call_cat(backend, prefetched_result=lambda call: result)
        await asyncio.wait_for(finished.get(), 30)
        result.set_result("Text.")
        await asyncio.wait_for(finished.get(), 30)
        usage = (await first_tokens(backend, reply, "Text.")).finish.usage
    assert usage.cached_tokens == usage.input_tokens - 1


async def test_the_next_request_ends_the_wait_for_a_result_but_another_callers_does_not(load, monkeypatch):
    result = asyncio.Future()
    async with load() as backend:
        finished = watch_idle_work(backend, monkeypatch)
        reply = await call_cat(backend, prefetched_result=lambda call: result)
        await asyncio.wait_for(finished.get(), 30)
        await collect(backend.stream(replace(followed_by(REQUEST, reply, ["Text."]), caller="other", max_tokens=1)))
        assert not result.done()
        await first_tokens(backend, reply, "Text.")
        assert result.cancelled()
