"""How many numbers a model has in its weights and in its KV, worked out from its config alone."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.models.spec import ModelSpec
from agentspec.engine.weights.packed import rotation_names


@dataclass(frozen=True, slots=True)
class ModelFootprint:
    matrices: int
    """The numbers that int8 can hold: those of the layers' matrices and of the head."""
    step_matrices: int
    """Those of them that one token reads. It is fewer in a mixture of experts."""
    embedding: int
    tied: bool
    """The table of embeddings is the head's matrix, and so is counted in `matrices` too."""
    kv: int
    """For one token."""
    others: int = 0
    """The numbers that stay floats."""
    tables: int = 0
    """In further tables of embeddings, such as Gemma 4 has for its layers."""
    stacked: int = 0
    """Those of the matrices that transformers copies into memory, in 16 bits, before they can be packed."""
    angles: int = 0
    """In the tables of rotations."""
    recurrent: bool = False

    @property
    def layer_matrices(self) -> int:
        return self.matrices - self.embedding


def footprint_of(checkpoint: Checkpoint) -> ModelFootprint:
    if checkpoint.spec:
        return _of_spec(checkpoint.spec, checkpoint.context_window)
    return _of_modules(checkpoint)


def _of_spec(spec: ModelSpec, window: int) -> ModelFootprint:
    embedding = spec.vocabulary * spec.width
    attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim * spec.width
    matrices = step_matrices = embedding + len(spec.layers) * attention
    for layer in spec.layers:
        one_mlp = 3 * layer.mlp.width * spec.width
        routing = layer.mlp.routing
        matrices += one_mlp * (routing.experts if routing else 1)
        step_matrices += one_mlp * (routing.used if routing else 1)
    kv = 2 * len(spec.layers) * spec.kv_heads * spec.head_dim
    angles = sum(2 * len(rotation.frequencies) * window for rotation in rotation_names(spec))
    return ModelFootprint(matrices, step_matrices, embedding, spec.tied, kv, angles=angles)


def _of_modules(checkpoint: Checkpoint) -> ModelFootprint:
    # Slow to import.
    from agentspec.engine.general.cache import is_recurrent, new_cache
    from agentspec.engine.general.int8 import packable_experts, packable_linears
    from agentspec.engine.general.loading import empty_model

    model = empty_model(checkpoint)
    config = checkpoint.config
    table = model.get_input_embeddings().weight
    linears = [module.weight for module in packable_linears(model).values()]
    experts = [one for module in packable_experts(model).values() for one in module.parameters(recurse=False)]
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    counted = {id(one) for one in (table, *tables, *linears, *experts)}
    in_linears = sum(one.numel() for one in linears)
    in_experts = sum(one.numel() for one in experts)
    used = getattr(config, "num_experts_per_tok", None) or 1
    layers = new_cache(checkpoint).layers
    # The last layers may read the keys and values of earlier ones, and keep none.
    sharing = getattr(config, "num_kv_shared_layers", 0) or 0
    keeping = list(config.per_layer_config)[: -sharing or None]
    kv = sum(_kv_width(own) for own, layer in zip(keeping, layers, strict=False) if hasattr(layer, "keys"))
    return ModelFootprint(
        matrices=in_linears + in_experts,
        step_matrices=in_linears + sum(one[:used].numel() for one in experts),
        embedding=table.numel(),
        tied=any(one is table for one in linears),
        kv=max(1, kv),
        others=sum(one.numel() for one in model.parameters() if id(one) not in counted),
        tables=sum(one.numel() for one in tables if one is not table),
        stacked=in_experts,
        recurrent=is_recurrent(layers),
    )


def _kv_width(layer: Any) -> int:
    """Estimate the numbers in one layer's key and value. The runner finds the true count, and keeps to its budget."""
    if rank := getattr(layer, "kv_lora_rank", None):
        return int(rank + getattr(layer, "qk_rope_head_dim", 0))
    heads = getattr(layer, "num_attention_heads", None) or 1
    head_dim = getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", 1024) // heads
    return int(2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_dim)
