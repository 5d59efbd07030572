"""Qwen3: Qwen2, with queries and keys normalised."""

from typing import Any

from agentspec.engine.models.decoder import decoder, mlp, whole_rotation, windows
from agentspec.engine.models.spec import AttentionSpec, LayerSpec, ModelSpec


def spec(config: Any) -> ModelSpec:
    rotation = whole_rotation(config)
    attentions = [AttentionSpec(rotation, window, head_norms=True) for window in windows(config)]
    return decoder(config, [LayerSpec(attention, mlp(config)) for attention in attentions])
