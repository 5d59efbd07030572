"""A model's files and config, and whether we can run it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto import modeling_auto
from xxhash import xxh3_128

from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json, object_or_none
from agentspec.engine.gguf.tensor import GgufTensor
from agentspec.engine.models import spec_of
from agentspec.engine.models.rotation import ropes_of, short_window, yarn_window
from agentspec.engine.models.spec import ModelSpec, UnsupportedModelConfigError

ELSEWHERE = 'Run it in another server, and name that as an upstream with kind = "openai".'

StoredTensor = torch.Tensor | GgufTensor

_UNSTATED_WINDOW = 32_768
"""The context window of a model that has no positions to run out of, such as a recurrent one."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model's folder in the Hugging Face format, with its parsed config."""

    name: str
    folder: Path
    config: Any
    """transformers' config of the language model. For one that also sees or hears, it is a part of `whole_config`."""
    whole_config: Any
    spec: ModelSpec | None
    unspecified: str = ""
    """Without a spec, the trait of the model that no spec can state."""

    @classmethod
    def open(cls, name: str, folder: Path) -> "Checkpoint":
        """Read config.json alone, so that a model can be refused before its weights are fetched."""
        raw_config = read_json(folder / "config.json")
        if raw_config is None:
            raise SetupError(f"{name} has no config.json and no GGUF file.")
        _check_architecture(name, raw_config)
        try:
            whole = AutoConfig.from_pretrained(folder)
        except Exception as error:  # transformers raises many kinds for a bad value
            raise SetupError(f"{name} has a config.json that transformers cannot read: {error}") from error
        config = whole.get_text_config(decoder=True)
        _check_options(name, whole, config)
        try:
            return cls(name, folder, config, whole, spec_of(whole))
        except UnsupportedModelConfigError as trait:
            return cls(name, folder, config, whole, None, str(trait))

    @property
    def required_spec(self) -> ModelSpec:
        if self.spec is None:
            raise SetupError(f"{self.name} runs only on the general runner, since it has {self.unspecified}.")
        return self.spec

    @property
    def digest(self) -> str:
        """Return a hash of config.json."""
        return xxh3_128((self.folder / "config.json").read_bytes()).hexdigest()

    def weights_digest(self) -> str:
        """Return a hash of the weights and the config. This reads every weight."""
        digest = xxh3_128()
        for name in self.weight_files():
            with (self.folder / name).open("rb") as file:
                while piece := file.read(1 << 22):
                    digest.update(piece)
        return f"{digest.hexdigest()} {self.digest}"

    @property
    def stamp(self) -> str:
        """Return a string that changes whenever one of the model's files does. This reads none of them."""
        files = [self.folder / name for name in ("config.json", *self.weight_files())]
        states = [path.stat() for path in files if path.exists()]
        return str([(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states])

    @property
    def context_window(self) -> int:
        stated = getattr(self.config, "max_position_embeddings", None) or getattr(self.config, "max_seq_len", None)
        return max(int(stated or _UNSTATED_WINDOW), yarn_window(self.config))

    @property
    def short_window(self) -> int | None:
        """Return the length past which the model rotates a whole sequence by other angles, if there is one."""
        return short_window(self.config)

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.vocab_size)

    @property
    def generation(self) -> Json:
        return read_json(self.folder / "generation_config.json") or {}

    def weight_files(self) -> list[str]:
        index = read_json(self.folder / "model.safetensors.index.json")
        return sorted(set(index.get("weight_map", {}).values())) if index else ["model.safetensors"]

    def weights(self, prefix: str = "") -> dict[str, StoredTensor]:
        """Map the tensors whose names begin with `prefix` from disk, and key them by the rest of the name."""
        tensors: dict[str, StoredTensor] = {}
        for file in map(self._open, self.weight_files()):
            keys = file.keys()
            for key in keys:
                name = _text_model_name(key)
                if name.startswith(prefix):
                    tensors[name.removeprefix(prefix)] = file.get_tensor(key)
        return tensors

    def _open(self, name: str) -> Any:
        try:
            return safe_open(self.folder / name, framework="pt")
        except FileNotFoundError:
            raise SetupError(f"{self.name} has no {name}. Only safetensors weights are read.") from None
        except (SafetensorError, OSError) as error:
            raise SetupError(f"{self.folder / name} is damaged ({error}). Fetch it again.") from error


def as_floats(tensor: StoredTensor) -> torch.Tensor:
    return tensor.floats() if isinstance(tensor, GgufTensor) else tensor


def read_json(path: Path) -> Json | None:
    """Read a JSON object from a file, or return None if the file is absent."""
    if not path.is_file():
        return None
    value = object_or_none(path.read_bytes())
    if value is None:
        raise SetupError(f"{path} is not a JSON object. Fetch it again.")
    return value


def _text_model_name(key: str) -> str:
    """Return the name that a tensor would have if its language model had been saved alone."""
    if key.startswith("model.language_model."):
        return key.replace("language_model.", "", 1)
    return key.removeprefix("language_model.")


def _check_architecture(name: str, raw_config: Json) -> None:
    model_type = str(raw_config.get("model_type"))
    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    text_decoders = [table[model_type] for table in tables if model_type in table]
    stated = raw_config.get("architectures") or text_decoders or [model_type]
    if not any(architecture in text_decoders for architecture in stated):
        raise SetupError(
            f"{name} is a {stated[0]}, which the installed transformers does not have as a decoder that writes text. "
            f"{ELSEWHERE}"
        )
    quantization = raw_config.get("quantization_config")
    if quantization:
        method = quantization.get("quant_method", "an unknown method")
        # gpt-oss is published in no other form.
        if (model_type, method) != ("gpt_oss", "mxfp4"):
            raise SetupError(f"{name} is quantized with {method}, which is not supported. Use the original weights.")


def _check_options(name: str, whole: Any, config: Any) -> None:
    if whole.is_encoder_decoder:
        raise SetupError(f"{name} is an encoder and a decoder, and the local engine runs decoders. {ELSEWHERE}")
    for rope in ropes_of(config):
        if rope.get("rope_type", "default") not in ("default", *ROPE_INIT_FUNCTIONS):
            raise SetupError(f"{name} has rope_type = {rope['rope_type']!r}, which transformers does not know.")
