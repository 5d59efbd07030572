"""A real model, from its config entry to its reply, on the GPU runner placed on the CPU."""

from dataclasses import replace

import pytest

from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.adapters.backends.local.planning import plan_models
from agentspec.assembly import open_store
from agentspec.config import Config, LocalModelSettings
from agentspec.core.messages import Message, Text
from agentspec.core.reply import fold
from agentspec.core.request import Request, SamplingSettings, Tool, ToolChoice
from agentspec.engine.runners.gpu import GpuRunner
from tests.support.models import SMALL_MODEL

WEATHER = Tool(
    "weather", None, {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
)
ASK = (Message("user", (Text("What is the weather in Rome?"),)),)
REQUEST = Request(
    "m", ASK, tools=(WEATHER,), tool_choice=ToolChoice("required", "weather"), sampling=SamplingSettings(temperature=0)
)


@pytest.mark.slow
async def test_it_makes_the_tuned_runners_call_and_is_warm_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(GpuRunner, "prefill_chunk", 256)  # spares a CPU the long probes of the cost curve
    config = Config(state_dir=str(tmp_path), kv_disk_size="1GB")
    loader, replies = LocalModelLoader(config, store := open_store(config)), []
    entry = LocalModelSettings(model=SMALL_MODEL, precision="float32", kv_memory="30MB", device="cpu")
    planned = plan_models({"m": entry})["m"]
    on_gpu = replace(planned, plan=replace(planned.plan, runner="gpu", fast_paths=["sampling", "host_cache"]))
    for one in (planned, on_gpu, on_gpu):
        backend = loader.load(one)
        replies.append(fold([event async for event in backend.stream(REQUEST)]))
        await backend.aclose()
    await store.aclose()

    assert {(reply.parts[-1].name, reply.parts[-1].arguments) for reply in replies} == {
        ("weather", replies[0].parts[-1].arguments)
    }
    assert [reply.finish.usage.cached_tokens > 0 for reply in replies] == [False, False, True]
    assert replies[1].finish.usage.accepted_tokens > 0
