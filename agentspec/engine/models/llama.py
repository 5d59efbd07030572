"""Llama, and the many models in its format, such as SmolLM2."""

from typing import Any

from agentspec.engine.models.decoder import alike, decoder, whole_rotation
from agentspec.engine.models.spec import AttentionSpec, ModelSpec


def spec(config: Any) -> ModelSpec:
    return decoder(config, alike(config, AttentionSpec(whole_rotation(config))))
