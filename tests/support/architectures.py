"""Tiny random models of many architectures, each with the traits that set it apart turned on."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import Scripted, written

END = 2
SIZES = {
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": END,
    "pad_token_id": END,
}
HEADS = {"head_dim": 16}
WINDOW = {"sliding_window": 12}
SLIDING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
SHARED_EXPERT = {"shared_expert_intermediate_size": 32}
DELTA = HEADS | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 203, "hidden_size_per_layer_input": 16}

TUNED = {
    "gemma2": HEADS | WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": HEADS | SLIDING,
    "llama": {},
    "mistral": WINDOW,
    "phi3": WINDOW,
    "qwen2": {},
    "qwen3": HEADS,
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "smollm3": {},
}
HYBRIDS = {
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": MAMBA | LOCAL_EXPERTS | {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS | EXPERTS,
    "mamba2": {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    "qwen3_5_moe_text": DELTA | EXPERTS | SHARED_EXPERT,
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | EXPERTS | SHARED_EXPERT,
}
GENERAL = HYBRIDS | {
    "bloom": {},
    "cohere2": SLIDING,
    "deepseek_v3": ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32},
    "gemma4_text": HEADS | SLIDING | PER_LAYER_INPUTS | {"global_head_dim": 32, "num_kv_shared_layers": 2},
    "glm4_moe": ROUTED,
    "gpt2": {},
    "gpt_oss": HEADS | WINDOW | LOCAL_EXPERTS,
    "granite": {},
    "llama4_text": HEADS | LOCAL_EXPERTS | {"attention_chunk_size": 12, "intermediate_size_mlp": 96, "floor_scale": 8},
    "mixtral": LOCAL_EXPERTS,
    "olmo2": {},
    "qwen2_moe": EXPERTS | SHARED_EXPERT,
    "starcoder2": WINDOW,
}


def random_model(model_type, **changes):
    options = copy.deepcopy(SIZES | (TUNED | GENERAL)[model_type] | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **options), attn_implementation="eager")
    for parameter in model.requires_grad_(False).parameters():
        # Fresh norms, biases and sinks are all alike, which would hide a runner that ignores them.
        if parameter.dim() == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def generated(model, tokens, count, **options):
    given = torch.tensor([list(tokens)]).long()
    mask = torch.ones_like(given)
    whole = model.generate(given, attention_mask=mask, max_new_tokens=count, eos_token_id=END, **options)
    return whole[0, len(tokens) :].tolist()


def sometimes_wrong(reply_of):
    """A drafter that knows each sequence's reply, and gets every fourth token of it wrong."""

    def rest(sequence):
        spoiled = [0 if at % 4 == 3 else token for at, token in enumerate(reply_of(sequence))]
        return spoiled[len(written(sequence)) :]

    return Scripted(rest)
