"""One file for each family of models, which turns its config into a `ModelSpec`."""

from collections.abc import Callable
from typing import Any

from agentspec.engine.models import gemma2, gemma3, llama, mistral, phi3, qwen2, qwen3, qwen3_moe, smollm3
from agentspec.engine.models.spec import ModelSpec, UnsupportedModelConfigError

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "gemma2": gemma2.spec,
    "gemma3": gemma3.spec,
    "gemma3_text": gemma3.spec,
    "llama": llama.spec,
    "mistral": mistral.spec,
    "phi3": phi3.spec,
    "qwen2": qwen2.spec,
    "qwen3": qwen3.spec,
    "qwen3_moe": qwen3_moe.spec,
    "smollm3": smollm3.spec,
}


def spec_of(config: Any) -> ModelSpec:
    """Describe the model of this config, or raise `UnsupportedModelConfigError`."""
    if config.model_type not in FAMILIES:
        raise UnsupportedModelConfigError(f"the architecture {config.model_type}")
    return FAMILIES[config.model_type](config.get_text_config(decoder=True))
