"""Writes GGUF files from transformers' models, under the conventions of llama.cpp's converter."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
_SCALES_AT = {Kind.Q4_K: (0, 2), Kind.Q6_K: (208,)}


def random_blocks(kind, shape, seed=0):
    """Make a tensor of a type that gguf can read and cannot write. Its weights are about 0.05 in size."""
    block_numbers, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    blocks = np.frombuffer(bytearray(rng.bytes(int(np.prod(shape)) // block_numbers * block_bytes)), np.uint8)
    blocks = blocks.reshape(-1, block_bytes)
    sizes = (2e-4, 1.5e-3) if kind == Kind.Q4_K else (4e-5,)
    for at, size in zip(_SCALES_AT[kind], sizes, strict=True):
        blocks[:, at : at + 2] = (size * rng.uniform(0.5, 1.5, (len(blocks), 1))).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, model, kind_of=lambda name: Kind.F32, describe=lambda writer: None, **splitting):
    """`kind_of` gives each matrix its type, and `describe` may add to the file."""
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    _add_settings(writer, model)
    for name, tensor in _tensors(model, architecture):
        kind = kind_of(name) if tensor.dim() > 1 and "gate_inp" not in name else Kind.F32
        if kind in _SCALES_AT:
            data = random_blocks(kind, tensor.shape, seed=sum(name.encode()))
        else:
            data = gguf.quantize(tensor.contiguous().numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    describe(writer)
    return finish(writer)


def finish(writer):
    path = writer.format_shard_names(Path(writer.path))[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_tokenizer(writer, tokenizer, pre, padding=0):
    """Describe a transformers tokenizer of byte-level BPE."""
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    vocabulary = tokenizer.get_vocab()
    texts = sorted(vocabulary, key=vocabulary.get)
    kinds = [TokenType.NORMAL] * len(texts)
    for number, token in added.items():
        kinds[number] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(texts + [f"[PAD{len(texts) + number}]" for number in range(padding)])
    writer.add_token_types(kinds + [TokenType.UNUSED] * padding)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_settings(writer, model):
    config = model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_dim(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    optional = {
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
    }
    for setting, add in optional.items():
        if getattr(config, setting, None):
            add(getattr(config, setting))
    _add_rope(writer, model)


def _add_rope(writer, model):
    rope = model.config.rope_parameters.get("full_attention", model.config.rope_parameters)
    rotated = int(_head_dim(model.config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(rotated)
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] in ("yarn", "linear"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32))
    if rope["rope_type"] == "llama3":
        unscaled = 1 / rope["rope_theta"] ** (torch.arange(0, rotated, 2) / rotated)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).numpy().round(5))


def _tensors(model, architecture):
    """The names come from gguf's own table, which the engine does not use."""
    config = model.config
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():
        tensor = parameter.detach()
        module = name.split(".")[-2]
        if architecture in ("llama", "smollm3") and module in heads:
            halves = tensor.unflatten(0, (heads[module], 2, -1))
            tensor = torch.stack([halves[:, 0], halves[:, 1]], dim=2).flatten(0, 2)
        if architecture.startswith("gemma") and module.endswith("norm"):
            tensor = tensor + 1
        parts = {name: tensor}
        if name.endswith("experts.gate_up_proj"):
            gate, up = tensor.chunk(2, dim=1)
            parts = {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
        for part_name, part in parts.items():
            whole_name = f"{part_name}.weight" if module == "experts" else part_name
            yield names.get_name(whole_name, try_suffixes=(".weight", ".bias")), part
