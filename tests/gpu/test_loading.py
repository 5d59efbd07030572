"""What the loader does differently for the GPU runner, which is placed on the CPU here."""

import weakref
from dataclasses import replace

import pytest
import torch

from agentspec.adapters.backends.local import loading
from agentspec.adapters.backends.local.planning import plan_models
from agentspec.assembly import open_store
from agentspec.config import Config, LocalModelSettings
from agentspec.core.errors import SetupError
from agentspec.engine import loading as engine_loading
from tests.support.models import SetCurve, save_tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model with a tokenizer."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("chat")
    letters = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    save_tiny_model(folder, ("llama", {"vocab_size": len(letters)}))
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template).save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def load(folder, tmp_path, monkeypatch):
    """Load the model as if it were planned for a card, and return the runner and the options of its engine."""
    engines = []
    engine = loading.Engine

    def noting(runner, *arguments, **options):
        engines.append((runner, options))
        return engine(runner, *arguments, **options)

    monkeypatch.setattr(loading, "Engine", noting)
    monkeypatch.setattr(loading, "measure_cost_model", lambda *_: SetCurve())

    async def run(device="auto", **settings):
        config = Config(state_dir=str(tmp_path), **settings)
        entry = LocalModelSettings(model=str(folder), precision="float32", device=device, threads=1, fast_paths=[])
        planned = plan_models({"m": entry})["m"]
        store = open_store(config)
        try:
            loader = loading.LocalModelLoader(config, store)
            await loader.load(replace(planned, plan=replace(planned.plan, runner="gpu"))).aclose()
        finally:
            await store.aclose()
        return engines[-1]

    return run


@pytest.mark.parametrize(("settings", "stores"), [({}, 0), ({"kv_disk_size": "10GB"}, 1)])
async def test_kv_goes_to_disk_only_if_a_size_is_set(load, settings, stores):
    _, options = await load(**settings)
    assert len(options["blob_stores"]) == stores


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, RuntimeError])
async def test_out_of_memory_at_load_frees_the_card_and_goes_on_with_the_cpu(load, monkeypatch, caplog, kind):
    held = []

    def exhausted(weights, *_):
        held.append(weakref.ref(weights.layers[0].qkv.weight))
        raise kind("CUDA error: out of memory")

    monkeypatch.setattr(engine_loading, "GpuRunner", exhausted)
    runner, options = await load()
    assert type(runner).__name__ == "TunedCpuRunner"
    assert len(options["blob_stores"]) == 1
    assert "Going on with the CPU: the card ran out of memory" in caplog.text
    assert held[0]() is None
    with pytest.raises((SetupError, RuntimeError), match="out of memory"):
        await load(device="cpu")
