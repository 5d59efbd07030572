"""What a model computes and what its tensors are called: all that the tuned runners know of it."""

from dataclasses import dataclass
from typing import Literal

from agentspec.engine.models.rotation import RopeSpec

Activation = Literal["silu", "gelu_tanh"]


class UnsupportedModelConfigError(Exception):
    """A family's config has an option that a spec cannot state. The message names it."""


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    rotation: RopeSpec | None
    window: int | None = None
    head_norms: bool = False
    """Each query and key is normalised before it is rotated."""
    scale: float | None = None
    """Multiplies the scores. None stands for the usual one over the root of head_dim."""
    soft_cap: float | None = None
    long_rotation: RopeSpec | None = None
    """Replaces `rotation`, at every position, in a sequence that has outgrown the model's short window."""


@dataclass(frozen=True, slots=True)
class ExpertRoutingSpec:
    experts: int
    used: int
    """How many experts each token uses."""
    renormalise: bool
    """The chosen experts' shares are scaled to add up to 1."""


@dataclass(frozen=True, slots=True)
class MlpSpec:
    width: int
    activation: Activation
    routing: ExpertRoutingSpec | None = None
    """With it, the layer has an MLP of this width for each expert."""


@dataclass(frozen=True, slots=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec


@dataclass(frozen=True, slots=True)
class TensorNames:
    """The names of a layer's modules in the checkpoint. The defaults are Llama's."""

    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    gate_and_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    router: str = "mlp.gate"
    experts: str = "mlp.experts"


@dataclass(frozen=True, slots=True)
class ModelSpec:
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    epsilon: float
    tied: bool
    """The head's matrix is the table of embeddings."""
    layers: tuple[LayerSpec, ...]
    names: TensorNames = TensorNames()
    norm_offset: float = 0
    """Added to the stored weights of every norm."""
    embedding_scale: float = 1
    logit_cap: float | None = None
