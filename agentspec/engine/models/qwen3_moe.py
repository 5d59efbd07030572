"""Qwen3's mixture of experts."""

from typing import Any

from agentspec.engine.models.decoder import activation, decoder, mlp, whole_rotation
from agentspec.engine.models.spec import AttentionSpec, ExpertRoutingSpec, LayerSpec, MlpSpec, ModelSpec


def spec(config: Any) -> ModelSpec:
    attention = AttentionSpec(whole_rotation(config), config.sliding_window, head_norms=True)
    return decoder(config, [LayerSpec(attention, _mlp(config, index)) for index in range(config.num_hidden_layers)])


def _mlp(config: Any, index: int) -> MlpSpec:
    if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
        return mlp(config)
    routing = ExpertRoutingSpec(config.num_experts, config.num_experts_per_tok, config.norm_topk_prob)
    return MlpSpec(config.moe_intermediate_size, activation(config.hidden_act), routing)
