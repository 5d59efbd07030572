"""Gives a GGUF file's tensors the names that transformers has for them."""

import re
from dataclasses import replace

from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json
from agentspec.engine.checkpoint import ELSEWHERE
from agentspec.engine.gguf.config import ROPE_TENSORS
from agentspec.engine.gguf.tensor import GgufTensor

_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<part>weight|bias)")

_MODEL_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_FAMILY_MODULES = {
    "gemma2": _GEMMA_NORMS,
    "gemma3_text": _GEMMA_NORMS | _HEAD_NORMS,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen3": _HEAD_NORMS,
    "qwen3_moe": _HEAD_NORMS | _EXPERTS,
}

_INTERLEAVED_FAMILIES = ("llama", "mistral", "smollm3")
_HEAD_COUNTS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


def renamed_tensors(name: str, tensors: dict[str, GgufTensor], config: Json) -> dict[str, GgufTensor]:
    """Rename a file's tensors, split its stacks of experts, and mark what llama.cpp's converter changed."""
    renamed = {}
    for stored_name, tensor in tensors.items():
        if stored_name in ROPE_TENSORS:
            continue
        parts = _NAME.fullmatch(stored_name)
        new_name = parts and _new_name(parts, config["model_type"])
        if not parts or not new_name:
            raise SetupError(f"{name} has a tensor {stored_name}, for which the local engine has no place. {ELSEWHERE}")
        if "{}" in new_name:
            renamed |= {new_name.format(number): tensor[number] for number in range(len(tensor))}
        else:
            renamed[new_name] = _marked(tensor, parts["module"], config)
    return renamed


def _new_name(parts: re.Match[str], family: str) -> str | None:
    prefix = ""
    modules = _MODEL_MODULES
    if parts["layer"]:
        prefix = f"model.layers.{parts['layer']}."
        modules = _LAYER_MODULES | _FAMILY_MODULES.get(family, {})
    if parts["module"] not in modules:
        return None
    return f"{prefix}{modules[parts['module']]}.{parts['part']}"


def _marked(tensor: GgufTensor, module: str, config: Json) -> GgufTensor:
    family = config["model_type"]
    if family in _INTERLEAVED_FAMILIES and module in _HEAD_COUNTS:
        return replace(tensor, interleaved_heads=config[_HEAD_COUNTS[module]])
    if family.startswith("gemma") and module.endswith("norm"):
        return replace(tensor, shift=1)
    return tensor
