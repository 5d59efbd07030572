"""Rotary position embeddings: their angles, and the windows that they allow."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@dataclass(frozen=True, slots=True)
class RopeSpec:
    frequencies: tuple[float, ...]
    """One for each pair of rotated dimensions, which are a head's first."""
    amplitude: float = 1

    def table(self, positions: int) -> torch.Tensor:
        """Compute [position, cosines and then sines], in float32 as transformers does."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), torch.tensor(self.frequencies))
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude


def rotation_of(config: Any, head_dim: int, layer_type: str | None = None, length: int | None = None) -> RopeSpec:
    """Read a config's rotation: that of one type of layer if they differ, in a sequence of this length."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] == "default":
        rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, rotated, 2, dtype=torch.float32) / rotated)
        return RopeSpec(tuple(frequencies.tolist()))
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length, layer_type=layer_type)
    return RopeSpec(tuple(frequencies.tolist()), amplitude)


def ropes_of(config: Any) -> list[dict[str, Any]]:
    """List a config's rotary settings. It has none, one, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in settings:
        return [settings]
    return [rope for rope in settings.values() if isinstance(rope, dict)]


def yarn_window(config: Any) -> int:
    """Return the length to which YaRN stretches the model, or 0.

    Model cards have YaRN added without raising the stated length.
    """
    stretched = [rope for rope in ropes_of(config) if rope.get("rope_type") == "yarn" and rope.get("factor")]
    return min((int(rope["factor"] * rope["original_max_position_embeddings"]) for rope in stretched), default=0)


def short_window(config: Any) -> int | None:
    """Return the length past which LongRoPE rotates a whole sequence by other angles, if the model has LongRoPE."""
    switching = [rope for rope in ropes_of(config) if rope.get("rope_type") == "longrope"]
    return min((int(rope["original_max_position_embeddings"]) for rope in switching), default=None)
