"""GGUF files as a source of weights."""

import copy
from dataclasses import replace
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from transformers import AutoConfig, AutoModelForCausalLM

from agentspec.core.errors import SetupError
from agentspec.engine.gguf.header import read_header
from agentspec.engine.gpu.weights import load_weights
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.kernels.packing import unpack_rows
from agentspec.engine.loading import load_runner
from agentspec.engine.plan import make_plan
from agentspec.engine.weights import source
from agentspec.engine.weights.packed import packed_arrays, projection
from tests.support.gguf_files import finish, random_blocks, write_gguf
from tests.support.models import ARCHITECTURES, LLAMA3_ROPE, SHAPE, general_runner, save_tiny_model, worst_error

GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 40}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
FAMILIES = {name: ARCHITECTURES[name] for name in ("llama", "mistral", "qwen3", "phi3", "phi4")} | {
    "llama3": ("llama", ARCHITECTURES["llama3"][1] | {"head_dim": 64}),
    "llama3.2": (
        "llama",
        {"rope_parameters": LLAMA3_ROPE | {"factor": 32.0, "original_max_position_embeddings": 8192}},
    ),
    "qwen2": ("qwen2", {}),
    "qwen3_moe": ("qwen3_moe", ARCHITECTURES["qwen3_moe"][1] | {"norm_topk_prob": True, "mlp_only_layers": []}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
}
# A block of the K types has 256 weights.
WIDE = SHAPE | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 224}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}


@cache
def wide_model(model_type="llama"):
    torch.manual_seed(0)
    options = WIDE | EXPERTS if model_type == "qwen3_moe" else WIDE
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(options)))


def q4_k_m(name):
    return Kind.Q6_K if name in ("output.weight", "blk.0.attn_v.weight", "blk.0.ffn_down.weight") else Kind.Q4_K


def opened(path):
    return find_checkpoint(str(path))


def loaded(checkpoint, precision="auto"):
    return load_runner(replace(make_plan(checkpoint, "cpu", precision), capacity=1400), threads=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_computes_what_its_original_does(tmp_path, family):
    model, original = save_tiny_model(tmp_path, FAMILIES[family])
    checkpoint = opened(write_gguf(tmp_path / "model.gguf", model))
    assert worst_error(loaded(checkpoint, "float32"), model) < 1e-3
    assert (checkpoint.context_window, checkpoint.short_window) == (original.context_window, original.short_window)
    if original.short_window:
        tables = [one.spec.layers[0].attention.long_rotation.table(9) for one in (checkpoint, original)]
        assert torch.allclose(*tables)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_the_general_runner_takes_a_gguf(tmp_path, family):
    model, _ = save_tiny_model(tmp_path, FAMILIES[family])
    assert worst_error(general_runner(opened(write_gguf(tmp_path / "model.gguf", model)), 1400), model) < 1e-3


def test_the_gpu_runner_gets_wider_weights_as_floats(tmp_path):
    model = wide_model()
    checkpoint = opened(write_gguf(tmp_path / "model.gguf", model, lambda name: Kind.Q8_0))
    weights = load_weights(checkpoint, torch.device("cpu"), torch.float32)
    attention = model.model.layers[1].self_attn
    qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    assert torch.allclose(weights.layers[1].qkv.weight, qkv, atol=1e-3)
    assert torch.allclose(weights.head.weight, model.lm_head.weight, atol=1e-3)


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q4_1, Kind.Q4_K], ids=lambda kind: kind.name)
def test_4_bit_tensors_are_packed_with_their_own_codes(tmp_path, kind):
    path = write_gguf(tmp_path / "model.gguf", wide_model(), lambda name: kind)
    stored = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "blk.1.ffn_down.weight")
    wanted = gguf.dequantize(stored.data, kind)
    got = unpack_rows(projection(dict(packed_arrays(opened(path), "mixed", iter)), "1.mlp_out"), np.arange(256))
    # Only a group's scale and offset are rounded, to float16. One wrong code would be a fifteenth of its range.
    allowed = 0 if kind == Kind.Q4_0 else 2e-3 * np.abs(wanted).reshape(-1, 32).max(1)
    assert (np.abs(got - wanted).reshape(-1, 32).max(1) <= allowed).all()


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16, Kind.Q8_0, Kind.Q5_1, Kind.Q6_K], ids=lambda kind: kind.name)
def test_wider_types_are_read_as_gguf_reads_them_and_run_in_int8(tmp_path, kind):
    path = write_gguf(tmp_path / "model.gguf", wide_model(), lambda name: kind)
    stored = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "output.weight")
    got = read_header(path).tensors["output.weight"][5:40].floats().float().numpy()
    assert np.array_equal(got, gguf.dequantize(stored.data, kind)[5:40])
    assert loaded(opened(path)).description.startswith("int8")


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("precision", "in_int8"),
    [("auto", {"head", "0.qkv", "0.mlp_out"}), ("int4", {"head"}), ("int8", None)],
)
def test_a_mix_is_kept_unless_a_precision_is_set_and_the_plan_knows_its_size(tmp_path, model_type, precision, in_int8):
    def kind_of(name):
        return q4_k_m(name.replace("_exps", ""))

    checkpoint = opened(write_gguf(tmp_path / "model.gguf", wide_model(model_type), kind_of))
    arrays = loaded(checkpoint, precision).arrays
    widths = {name.removesuffix(".weights"): array[0, 0].nbytes for name, array in arrays.items() if "weights" in name}
    rounded = {name for name in widths if "router" not in name}
    assert {name for name in rounded if widths[name] == 32 * 32} == (in_int8 or rounded)
    packed = sum(array.nbytes for name, array in arrays.items() if name.endswith(("weights", "scales", "offsets")))
    padding_of_routers = sum((32 - 3) * 256 * 4 for name in widths if "router" in name)
    assert make_plan(checkpoint, "cpu", precision).weight_bytes == packed - padding_of_routers


def test_the_plan_knows_the_size_of_safetensors_in_int4(tmp_path):
    wide_model().save_pretrained(tmp_path)
    arrays = loaded(opened(tmp_path), "int4").arrays
    packed = sum(array.nbytes for name, array in arrays.items() if name.endswith(("weights", "scales")))
    assert make_plan(opened(tmp_path), "cpu", "int4").weight_bytes == packed


def test_reading_the_tables_in_slices_changes_nothing(tmp_path, monkeypatch):
    checkpoint = opened(write_gguf(tmp_path / "model.gguf", wide_model(), q4_k_m))
    whole = loaded(checkpoint)
    monkeypatch.setattr(source, "_ROWS_AT_ONCE", 96)
    assert loaded(checkpoint).identity == whole.identity


def test_a_model_is_found_by_any_part_by_its_folder_and_under_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    whole = opened(write_gguf(tmp_path / "no-suffix", wide_model(), q4_k_m))
    folder = tmp_path / "split"
    folder.mkdir()
    write_gguf(folder / "model.gguf", wide_model(), q4_k_m, split_max_tensors=8)
    (folder / "mmproj-F16.gguf").touch()
    assert loaded(opened("~/split")).identity == loaded(whole).identity
    assert opened("~/split/model-00002-of-00003.gguf").tensors == opened(folder).tensors

    (folder / "model-00001-of-00003.gguf").rename(folder / "renamed.gguf")
    with pytest.raises(SetupError, match=r"several GGUF models.*renamed\.gguf"):
        opened(folder)
    with pytest.raises(SetupError, match="one of 3 parts"):
        opened(folder / "renamed.gguf")
    with pytest.raises(SetupError, match=r"model-00001-of-00003\.gguf is missing"):
        opened(folder / "model-00003-of-00003.gguf")
    with pytest.raises(SetupError, match=r"absent\.gguf is not a folder or a file"):
        opened("absent.gguf")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda writer: writer.add_string("general.architecture", "rwkv7"), "architecture rwkv7"),
        (lambda writer: writer.add_expert_count(8), "Mixtral"),
        (lambda writer: writer.add_head_count([4, 2]), r"attention\.head_count = \[4, 2\]"),
        (lambda writer: writer.add_tensor("numbers", np.ones((2, 32), np.int32)), "numbers in type I32"),
        (lambda writer: writer.add_tensor("blk.0.attn_sinks.weight", np.ones(4, np.float32)), "attn_sinks"),
        (lambda writer: writer.add_tensor("rope_freqs.weight", np.arange(32, 0, -1, np.float32) % 3 + 1), "rope_freqs"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name_from_the_header(tmp_path, change, named):
    with pytest.raises(SetupError, match=named):
        opened(write_gguf(tmp_path / "model.gguf", wide_model(), q4_k_m, change))


def test_a_type_newer_than_the_library_is_refused_by_its_number(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("output.weight", random_blocks(Kind.Q4_K, (2, 256)), raw_dtype=Kind.Q4_K)
    writer.tensors[0]["output.weight"].dtype = 222
    with pytest.raises(SetupError, match=r"output\.weight in type number 222"):
        opened(finish(writer))


def test_a_file_that_is_cut_short_or_is_no_gguf_is_named(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", wide_model(), q4_k_m, lambda writer: writer.add_token_list(["a", "bc"]))
    whole = path.read_bytes()
    for length in (*range(4, 800, 7), len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:length])
        with pytest.raises(SetupError, match=r"model\.gguf is cut short"):
            opened(path)
    for content in (b"", b"<html>Not found</html>"):
        path.write_bytes(content)
        with pytest.raises(SetupError, match="is not a GGUF file"):
            opened(path)
    path.write_bytes(b"GGUF\x09" + whole[5:])
    with pytest.raises(SetupError, match="version 9"):
        opened(path)


def test_a_missing_tensor_is_named_at_load(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", wide_model(), q4_k_m, lambda out: out.tensors[0].pop("blk.1.ffn_up.weight"))
    with pytest.raises(SetupError, match=r"lacks the tensor model\.layers\.1\.mlp\.up_proj\.weight"):
        loaded(opened(path))
