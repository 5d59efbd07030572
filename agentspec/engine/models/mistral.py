"""Mistral: Llama, with one sliding window for all layers."""

from typing import Any

from agentspec.engine.models.decoder import alike, decoder, whole_rotation
from agentspec.engine.models.spec import AttentionSpec, ModelSpec


def spec(config: Any) -> ModelSpec:
    attention = AttentionSpec(whole_rotation(config), config.sliding_window)
    return decoder(config, alike(config, attention))
