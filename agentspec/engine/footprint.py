"""Counts the numbers in a model's weights and in its KV, from its config alone."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.models.spec import ModelSpec
from agentspec.engine.weights.packed import rotation_names


@dataclass(frozen=True, slots=True)
class ModelFootprint:
    """The size of a model, as counts of numbers and not of bytes."""

    matrices: int
    """The numbers that int8 can hold: those of the layers' matrices and of the head."""
    step_matrices: int
    """Those of them that one token reads. It is fewer in a mixture of experts."""
    embedding: int
    tied: bool
    """The table of embeddings is the head's matrix, and so is counted in `matrices` too."""
    kv: int
    """The numbers in one token's keys and values."""
    others: int = 0
    """The numbers that stay floats."""
    tables: int = 0
    """The numbers in further tables of embeddings, such as Gemma 4 has for its layers."""
    stacked: int = 0
    """Those of the matrices that transformers copies into memory, in 16 bits, before they can be packed."""
    angles: int = 0
    """The numbers in the tables of rotations."""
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
        mlp_size = 3 * layer.mlp.width * spec.width
        routing = layer.mlp.routing
        if routing:
            matrices += mlp_size * routing.experts
            step_matrices += mlp_size * routing.used
        else:
            matrices += mlp_size
            step_matrices += mlp_size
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
    experts: list[nn.Parameter] = []
    for module in packable_experts(model).values():
        experts.extend(module.parameters(recurse=False))
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    counted = {id(weight) for weight in (table, *tables, *linears, *experts)}
    in_linears = sum(weight.numel() for weight in linears)
    in_experts = sum(weight.numel() for weight in experts)
    used = getattr(config, "num_experts_per_tok", None) or 1
    layers = new_cache(checkpoint).layers
    # The last layers may read the keys and values of earlier ones, and keep none.
    shared_layers = getattr(config, "num_kv_shared_layers", 0) or 0
    configs_with_kv = list(config.per_layer_config)[: -shared_layers or None]
    kv = sum(
        _kv_width(layer_config)
        for layer_config, layer in zip(configs_with_kv, layers, strict=False)
        if hasattr(layer, "keys")
    )
    return ModelFootprint(
        matrices=in_linears + in_experts,
        step_matrices=in_linears + sum(weight[:used].numel() for weight in experts),
        embedding=table.numel(),
        tied=any(weight is table for weight in linears),
        kv=max(1, kv),
        others=sum(weight.numel() for weight in model.parameters() if id(weight) not in counted),
        tables=sum(weight.numel() for weight in tables if weight is not table),
        stacked=in_experts,
        recurrent=is_recurrent(layers),
    )


def _kv_width(layer: Any) -> int:
    """Estimate the numbers in one layer's key and value. The runner finds the true count, and keeps to its budget."""
    rank = getattr(layer, "kv_lora_rank", None)
    if rank:
        return int(rank + getattr(layer, "qk_rope_head_dim", 0))
    heads = getattr(layer, "num_attention_heads", None) or 1
    head_dim = getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", 1024) // heads
    return int(2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_dim)
