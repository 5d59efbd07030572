"""Phi-3 and Phi-4: Llama with joined matrices, and a rotation that may be partial or change with the length."""

from dataclasses import replace
from typing import Any

from agentspec.engine.models.decoder import alike, decoder, head_dim
from agentspec.engine.models.rotation import rotation_of, short_window
from agentspec.engine.models.spec import AttentionSpec, ModelSpec, TensorNames

_NAMES = TensorNames(qkv=("self_attn.qkv_proj",), gate_and_up=("mlp.gate_up_proj",))


def spec(config: Any) -> ModelSpec:
    attention = AttentionSpec(rotation_of(config, head_dim(config)), config.sliding_window)
    short = short_window(config)
    if short:
        attention = replace(attention, long_rotation=rotation_of(config, head_dim(config), length=short + 1))
    return replace(decoder(config, alike(config, attention)), names=_NAMES)
