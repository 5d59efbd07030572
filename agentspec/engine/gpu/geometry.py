"""A model's sizes without its files, and which specs the GPU runner takes."""

from dataclasses import dataclass

from agentspec.engine.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class ModelDimensions:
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

    @classmethod
    def of(cls, spec: ModelSpec) -> "ModelDimensions":
        """Take the sizes of a spec in which `unsupported_trait` finds nothing."""
        first = spec.layers[0]
        return cls(
            spec.width,
            first.mlp.width,
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            spec.vocabulary,
            spec.epsilon,
            first.attention.head_norms,
            tuple(layer.attention.window for layer in spec.layers),
        )

    @property
    def group(self) -> int:
        """Return the number of query heads that share a KV head."""
        return self.heads // self.kv_heads


def unsupported_trait(spec: ModelSpec) -> str | None:
    """Name something in this spec that the GPU runner does not compute."""
    attentions = [layer.attention for layer in spec.layers]
    mlps = [layer.mlp for layer in spec.layers]
    rotations = [attention.rotation for attention in attentions if attention.rotation]
    traits = {
        "a mixture of experts": any(mlp.routing for mlp in mlps),
        "a GELU gate": any(mlp.activation != "silu" for mlp in mlps),
        "a soft cap": spec.logit_cap or any(attention.soft_cap for attention in attentions),
        "norms on its layers' outputs": spec.names.attention_out_norm or spec.names.mlp_out_norm,
        "scaled embeddings or scores": spec.embedding_scale != 1 or any(attention.scale for attention in attentions),
        "LongRoPE": any(attention.long_rotation for attention in attentions),
        "a partial rotation": any(2 * len(rotation.frequencies) != spec.head_dim for rotation in rotations),
        "layers of unlike shapes": len({(layer.mlp, layer.attention.head_norms) for layer in spec.layers}) > 1,
    }
    return next((name for name, present in traits.items() if present), None)
