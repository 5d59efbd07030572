"""Gemma 3's text model: Gemma 2, with normalised queries and keys, and a rotation for each type of layer."""

from typing import Any

from agentspec.engine.models.decoder import whole_rotation
from agentspec.engine.models.gemma2 import gemma
from agentspec.engine.models.spec import AttentionSpec, ModelSpec


def spec(config: Any) -> ModelSpec:
    rotations = {kind: whole_rotation(config, kind) for kind in set(config.layer_types)}
    return gemma(config, [AttentionSpec(rotations[kind], head_norms=True) for kind in config.layer_types])
