"""Rebuilds transformers' config from a GGUF file's metadata.

transformers' own mapping for these families leaves out rope scaling and more, and says nothing when it does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json
from agentspec.engine.arrays import Floats
from agentspec.engine.checkpoint import ELSEWHERE
from agentspec.engine.gguf.tensor import GgufTensor

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""Settings that GGUF stores as tensors. Each has a divisor for every rotary frequency."""

_DEFAULT_THETA = 10_000.0
_LLAMA3_WINDOW = 8192
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


@dataclass(frozen=True, slots=True)
class GgufSettings:
    """What a file states of its model."""

    name: str
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]
    rope_divisors: Mapping[str, Floats]
    """The numbers of those `ROPE_TENSORS` that the file has."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "none"))

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def number(self, key: str, default: float | None = None) -> Any:
        """Return a setting that has to be one positive number."""
        value = self.get(key, default)
        if not isinstance(value, int | float) or value <= 0:
            raise self.refusal(f"has {self.architecture}.{key} = {value}, where a positive number is needed")
        return value

    def refusal(self, problem: str) -> SetupError:
        return SetupError(f"{self.name} {problem}. {ELSEWHERE}")


def config_of(settings: GgufSettings) -> Json:
    """Return what the model's config.json would hold, or refuse an architecture that cannot be read."""
    if settings.architecture not in _ARCHITECTURES:
        raise SetupError(
            f"{settings.name} is a GGUF of the architecture {settings.architecture}, and the local engine reads only "
            f"{', '.join(_ARCHITECTURES)} from GGUF. Use the model's safetensors. Or: {ELSEWHERE}"
        )
    return _ARCHITECTURES[settings.architecture](settings)


def _decoder(settings: GgufSettings, model_type: str) -> Json:
    if "token_embd.weight" not in settings.tensors:
        raise SetupError(f"{settings.name} lacks the tensor token_embd.weight, so it is not a whole model.")
    heads = settings.number("attention.head_count")
    return {
        "model_type": model_type,
        "vocab_size": len(settings.tensors["token_embd.weight"]),
        "hidden_size": settings.number("embedding_length"),
        "intermediate_size": settings.number("feed_forward_length"),
        "num_hidden_layers": settings.number("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.number("attention.head_count_kv", heads),
        "head_dim": _head_dim(settings),
        "max_position_embeddings": settings.number("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings),
        "tie_word_embeddings": "output.weight" not in settings.tensors,
        "bos_token_id": settings.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": settings.metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }


def _head_dim(settings: GgufSettings) -> int:
    usual = settings.number("embedding_length") // settings.number("attention.head_count")
    return int(settings.number("attention.key_length", usual))


def _rope(settings: GgufSettings) -> Json:
    rope = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", _DEFAULT_THETA)}
    rotated = settings.number("rope.dimension_count", _head_dim(settings))
    if rotated != _head_dim(settings):
        rope["partial_rotary_factor"] = rotated / _head_dim(settings)
    plain, short, long = (settings.rope_divisors.get(name) for name in ROPE_TENSORS)
    if short is not None and long is not None:
        return rope | {
            "rope_type": "longrope",
            "short_factor": short.tolist(),
            "long_factor": long.tolist(),
            "attention_factor": settings.get("rope.scaling.attn_factor"),
            "original_max_position_embeddings": settings.number("rope.scaling.original_context_length"),
        }
    if plain is not None and (plain != 1).any():
        return rope | _llama3_scaling(settings, rope["rope_theta"], plain)
    return rope | _stated_scaling(settings)


def _stated_scaling(settings: GgufSettings) -> Json:
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1
    if kind == "none" or factor == 1:
        return {}
    if kind not in ("linear", "yarn"):
        raise settings.refusal(f"has the rope scaling {kind}, which is not read from GGUF")
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        window = settings.number("rope.scaling.original_context_length", settings.number("context_length"))
        scaling["original_max_position_embeddings"] = window
        for ours, theirs in (("attention_factor", "attn_factor"), ("beta_fast",) * 2, ("beta_slow",) * 2):
            value = settings.get(f"rope.scaling.yarn_{theirs}")
            if value:
                scaling[ours] = value
    return scaling


def _llama3_scaling(settings: GgufSettings, theta: float, divisors: Floats) -> Json:
    """Recover the settings of Llama 3's rope scaling from the divisors that they gave.

    Fast frequencies are kept and slow ones are divided by `factor`. Between them, the share that is kept is linear in
    the number of turns within the original window.
    """
    factor = float(divisors.max())
    turns = _LLAMA3_WINDOW / (2 * np.pi) * theta ** -(np.arange(len(divisors)) / len(divisors))
    kept = (factor / divisors - 1) / max(factor - 1, 1e-6)
    between = (divisors > 1) & (divisors < factor)
    low = 1.0
    high = 4.0
    if len(set(divisors[between])) >= 2:
        span, start = np.polyfit(kept[between], turns[between], 1)
        low = round(float(start), 4)
        high = round(float(start + span), 4)
    if not np.allclose(kept, np.clip((turns - low) / (high - low), 0, 1), atol=1e-3):
        raise settings.refusal("has a tensor rope_freqs.weight that is not Llama 3's rope scaling")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": _LLAMA3_WINDOW,
    }


def _llama(settings: GgufSettings) -> Json:
    """GGUF has Mistral and Mixtral under this architecture too."""
    if settings.get("expert_count"):
        raise settings.refusal(
            "is a mixture of experts in Llama's format, such as Mixtral, which is not read from GGUF"
        )
    window = settings.get("attention.sliding_window")
    if window:
        return _decoder(settings, "mistral") | {"sliding_window": window}
    return _decoder(settings, "llama") | {
        "attention_bias": "blk.0.attn_q.bias" in settings.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in settings.tensors,
    }


def _qwen3_moe(settings: GgufSettings) -> Json:
    return _decoder(settings, "qwen3_moe") | {
        "num_experts": settings.number("expert_count"),
        "num_experts_per_tok": settings.number("expert_used_count"),
        "moe_intermediate_size": settings.number("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma(settings: GgufSettings, model_type: str, period: int, default_window: int | None = None) -> Json:
    """Read what Gemma 2 and 3 share. The last layer of each `period` has no sliding window."""
    config = _decoder(settings, model_type)
    layers = config["num_hidden_layers"]
    window = settings.get("attention.sliding_window", default_window)
    slides = settings.get("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [(layer + 1) % slides for layer in range(layers)]
    # The file does not state this. llama.cpp also tells the one size that differs by its depth.
    query_scalar = config["head_dim"]
    if layers == _GEMMA_27B_LAYERS[settings.architecture]:
        query_scalar = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and sliding else "full_attention" for sliding in slides],
        "query_pre_attn_scalar": query_scalar,
        "attn_logit_softcapping": settings.get("attn_logit_softcapping") or None,
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
    }


def _gemma3(settings: GgufSettings) -> Json:
    config = _gemma(settings, "gemma3_text", period=6)
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", _DEFAULT_THETA)}
    return config | {"rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local}}


def _phi3(settings: GgufSettings) -> Json:
    config = _decoder(settings, "phi3")
    original_window = settings.number("rope.scaling.original_context_length", config["max_position_embeddings"])
    return config | {
        "original_max_position_embeddings": original_window,
        "sliding_window": settings.get("attention.sliding_window") or None,
    }


_ARCHITECTURES: dict[str, Callable[[GgufSettings], Json]] = {
    "gemma2": lambda settings: _gemma(settings, "gemma2", period=2, default_window=4096),
    "gemma3": _gemma3,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda settings: _decoder(settings, "qwen2"),
    "qwen3": lambda settings: _decoder(settings, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "smollm3": lambda settings: _decoder(settings, "smollm3"),
}
