"""The settings that every family's config spells as Llama's does."""

from collections.abc import Iterable
from typing import Any

from agentspec.engine.models.rotation import RopeSpec, rotation_of, short_window
from agentspec.engine.models.spec import (
    Activation,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    UnsupportedModelConfigError,
)

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedModelConfigError(f"the activation {name}")
    return _ACTIVATIONS[name]


def mlp(config: Any) -> MlpSpec:
    return MlpSpec(config.intermediate_size, activation(config.hidden_act))


def whole_rotation(config: Any, layer_type: str | None = None) -> RopeSpec:
    """Read the rotation of a family that turns all of a head, by angles that a sequence's length does not change."""
    if short_window(config):
        raise UnsupportedModelConfigError("LongRoPE")
    rotation = rotation_of(config, head_dim(config), layer_type)
    if 2 * len(rotation.frequencies) != head_dim(config):
        raise UnsupportedModelConfigError("a partial rotation")
    return rotation


def windows(config: Any) -> list[int | None]:
    """Return each layer's sliding window, by the config's `layer_types`."""
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


def alike(config: Any, attention: AttentionSpec) -> list[LayerSpec]:
    """Return the layers of a model in which all have the same attention and MLP."""
    return [LayerSpec(attention, mlp(config))] * int(config.num_hidden_layers)


def decoder(config: Any, layers: Iterable[LayerSpec]) -> ModelSpec:
    return ModelSpec(
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim(config),
        vocabulary=config.vocab_size,
        epsilon=config.rms_norm_eps,
        tied=bool(config.tie_word_embeddings),
        layers=tuple(layers),
    )
