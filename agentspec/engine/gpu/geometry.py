"""A model's sizes, without its files."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Geometry:
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    epsilon: float
    head_norms: bool
    """Queries and keys are normalised, as in Qwen3."""
    windows: tuple[int | None, ...]
    """Each layer's sliding window."""

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads
