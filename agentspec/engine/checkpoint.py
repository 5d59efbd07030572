"""A model's files, its shape, and whether we can run it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM
from xxhash import xxh3_128

from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json, object_or_none
from agentspec.engine.gpu.geometry import Geometry

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# The others rotate by the length of the pass, so a cached key would depend on when it was computed.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ELSEWHERE = 'Run it in another server, and name that as an upstream with kind = "openai".'


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    folder: Path
    config: Any
    """transformers' config class for this architecture."""

    @classmethod
    def open(cls, name: str, folder: Path) -> "Checkpoint":
        """Reads config.json alone, so that a model can be refused before its weights are fetched."""
        written = read_json(folder / "config.json")
        if written is None:
            raise SetupError(f"{name} has no config.json. Give a model in the Hugging Face format (not GGUF or ONNX).")
        _check_architecture(name, written)
        try:
            config = AutoConfig.from_pretrained(folder)
        except Exception as error:  # transformers raises many kinds for a bad value
            raise SetupError(f"{name} has a config.json that transformers cannot read: {error}") from error
        _check_options(name, config)
        return cls(name, folder, config)

    @property
    def digest(self) -> str:
        """Of config.json."""
        return xxh3_128((self.folder / "config.json").read_bytes()).hexdigest()

    def weights_digest(self) -> str:
        """Reads every weight."""
        digest = xxh3_128()
        for name in self.weight_files():
            with (self.folder / name).open("rb") as file:
                while piece := file.read(1 << 22):
                    digest.update(piece)
        return f"{digest.hexdigest()} {self.digest}"

    @property
    def geometry(self) -> Geometry:
        config, windows = self.config, tuple(map(self.sliding_window, range(self.layers)))
        widths = config.hidden_size, config.intermediate_size
        heads = config.num_attention_heads, self.kv_heads, self.head_dim
        return Geometry(
            *widths, *heads, self.vocabulary_size, config.rms_norm_eps, config.model_type == "qwen3", windows
        )

    @property
    def layers(self) -> int:
        return int(self.config.num_hidden_layers)

    @property
    def kv_heads(self) -> int:
        return int(self.config.num_key_value_heads)

    @property
    def head_dim(self) -> int:
        return int(getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads)

    @property
    def context_window(self) -> int:
        return int(self.config.max_position_embeddings)

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.vocab_size)

    @property
    def generation(self) -> Json:
        return read_json(self.folder / "generation_config.json") or {}

    @property
    def embedding_size(self) -> int:
        return int(self.config.vocab_size * self.config.hidden_size)

    @property
    def layer_parameters(self) -> int:
        """In the matrices of all layers together."""
        attention = 2 * (self.config.num_attention_heads + self.kv_heads) * self.head_dim
        return int(self.layers * self.config.hidden_size * (attention + 3 * self.config.intermediate_size))

    def sliding_window(self, layer: int) -> int | None:
        if self.config.model_type == "llama":
            return None
        slides = self.config.model_type == "mistral" or self.config.layer_types[layer] == "sliding_attention"
        window: int | None = self.config.sliding_window
        return window if slides else None

    def rotation(self) -> torch.Tensor:
        """[position, cosines and then sines]"""
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding  # slow to import

        cosines, sines = LlamaRotaryEmbedding(self.config)(torch.empty(0), torch.arange(self.context_window)[None])
        return torch.cat([cosines[0, :, : self.head_dim // 2], sines[0, :, : self.head_dim // 2]], dim=1)

    def weight_files(self) -> list[str]:
        index = read_json(self.folder / "model.safetensors.index.json")
        return sorted(set(index.get("weight_map", {}).values())) if index else ["model.safetensors"]

    def weights(self, prefix: str = "") -> dict[str, torch.Tensor]:
        """The tensors whose names begin with `prefix`, mapped from disk and keyed by the rest of the name."""
        tensors: dict[str, torch.Tensor] = {}
        for name in self.weight_files():
            try:
                file = safe_open(self.folder / name, framework="pt")
            except FileNotFoundError:
                raise SetupError(f"{self.name} has no {name}. Only safetensors weights are read.") from None
            except (SafetensorError, OSError) as error:
                raise SetupError(f"{self.folder / name} is damaged ({error}). Fetch it again.") from error
            keys = file.keys()
            tensors |= {key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)}
        return tensors

    def check_weights(self) -> None:
        """transformers would fill a missing tensor with random numbers."""
        with torch.device("meta"):
            expected = AutoModelForCausalLM.from_config(self.config)
        found = self.weights()
        for name, parameter in expected.named_parameters():
            if name not in found:
                raise SetupError(f"{self.name} lacks the tensor {name}, which its config.json implies.")
            if found[name].shape != parameter.shape:
                shapes = f"{list(found[name].shape)}, where its config.json implies {list(parameter.shape)}"
                raise SetupError(f"{self.name} has a tensor {name} of shape {shapes}.")


def read_json(path: Path) -> Json | None:
    """None if the file is absent."""
    if not path.is_file():
        return None
    if (value := object_or_none(path.read_bytes())) is None:
        raise SetupError(f"{path} is not a JSON object. Fetch it again.")
    return value


def _check_architecture(name: str, written: Json) -> None:
    wanted = _ARCHITECTURES.get(str(written.get("model_type")))
    stated = written.get("architectures") or [wanted or written.get("model_type")]
    if wanted not in stated or wanted is None:
        supported = ", ".join(_ARCHITECTURES.values())
        raise SetupError(f"{name} is a {stated[0]}, and the local engine runs {supported}. {_ELSEWHERE}")
    if quantization := written.get("quantization_config"):
        method = quantization.get("quant_method", "an unknown method")
        raise SetupError(f"{name} is quantized with {method}, which is not supported. Use the original weights.")


def _check_options(name: str, config: Any) -> None:
    rope = config.rope_parameters
    for option, value, supported in [
        ("hidden_act", config.hidden_act, ("silu",)),
        ("rope_type", rope["rope_type"], _ROPE_TYPES),
        ("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,)),
    ]:
        if value not in supported:
            raise SetupError(f"{name} has {option} = {value!r}, which the local engine does not support. {_ELSEWHERE}")
