"""Gemma 2: a norm on each side of the attention and of the MLP, and soft caps."""

from dataclasses import replace
from typing import Any

from agentspec.engine.models.decoder import activation, decoder, whole_rotation, windows
from agentspec.engine.models.spec import (
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    TensorNames,
    UnsupportedModelConfigError,
)

_NAMES = TensorNames(
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def spec(config: Any) -> ModelSpec:
    attention = AttentionSpec(whole_rotation(config), soft_cap=config.attn_logit_softcapping)
    return gemma(config, [attention] * config.num_hidden_layers)


def gemma(config: Any, attentions: list[AttentionSpec]) -> ModelSpec:
    """Build what Gemma 2 and 3 share around each layer's attention."""
    if config.use_bidirectional_attention:
        raise UnsupportedModelConfigError("bidirectional attention")
    mlp = MlpSpec(config.intermediate_size, activation(config.hidden_activation))
    layers = [
        LayerSpec(replace(attention, window=window, scale=config.query_pre_attn_scalar**-0.5), mlp)
        for attention, window in zip(attentions, windows(config), strict=True)
    ]
    return replace(
        decoder(config, layers),
        names=_NAMES,
        norm_offset=1,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )
