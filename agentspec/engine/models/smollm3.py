"""SmolLM3: Llama, with no rotation in every fourth layer."""

from typing import Any

from agentspec.engine.models.decoder import decoder, mlp, whole_rotation, windows
from agentspec.engine.models.spec import AttentionSpec, LayerSpec, ModelSpec


def spec(config: Any) -> ModelSpec:
    rotation = whole_rotation(config)
    layers = []
    # Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
    for window, rotates in zip(windows(config), config.no_rope_layers, strict=False):
        attention = AttentionSpec(rotation if rotates else None, window)
        layers.append(LayerSpec(attention, mlp(config)))
    return decoder(config, layers)
