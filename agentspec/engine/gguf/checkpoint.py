"""A checkpoint whose config, tokenizer and weights are all in GGUF files."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType
from transformers import AutoConfig
from xxhash import xxh3_128

from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json
from agentspec.engine.arrays import Floats
from agentspec.engine.checkpoint import ELSEWHERE, Checkpoint, StoredTensor
from agentspec.engine.gguf.config import ROPE_TENSORS, GgufSettings, config_of
from agentspec.engine.gguf.header import GgufHeader
from agentspec.engine.gguf.names import renamed_tensors
from agentspec.engine.gguf.tensor import GgufTensor
from agentspec.engine.models import spec_of
from agentspec.engine.models.spec import UnsupportedModelConfigError

_END_MARKERS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
}
"""Control tokens that end a reply. The original models list several, and most files keep only one."""
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def _read_floats(tensor: GgufTensor) -> Floats:
    return tensor.floats().float().numpy()


@dataclass(frozen=True, slots=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    files: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    """By transformers' names."""
    raw_config: Json

    @classmethod
    def from_headers(
        cls, name: str, folder: Path, headers: list[GgufHeader], read: Callable[[GgufTensor], Floats] = _read_floats
    ) -> "GgufCheckpoint":
        """Open a model from the headers of its files. `read` is called only for the few small `ROPE_TENSORS`."""
        metadata = headers[0].metadata
        if metadata.get("split.count", 0) > len(headers):
            raise SetupError(
                f"{name} is one of {metadata['split.count']} parts. Keep them in one folder, "
                "under names that end as in -00001-of-00002.gguf."
            )
        tensors = {key: tensor for header in headers for key, tensor in header.tensors.items()}
        divisors = {key: read(tensors[key]) for key in ROPE_TENSORS if key in tensors}
        raw_config = config_of(GgufSettings(name, metadata, tensors, divisors))
        try:
            config = AutoConfig.for_model(**copy.deepcopy(raw_config))
            spec = spec_of(config)
        except UnsupportedModelConfigError as trait:
            raise SetupError(f"{name} has {trait}, which is not read from GGUF. {ELSEWHERE}") from None
        except Exception as error:  # transformers raises many kinds for a bad value
            raise SetupError(f"{name} has settings that transformers cannot read: {error}") from error
        return cls(
            name,
            folder,
            config,
            config,
            spec,
            files=[header.path for header in headers],
            metadata=metadata,
            tensors=renamed_tensors(name, tensors, raw_config),
            raw_config=raw_config,
        )

    @property
    def digest(self) -> str:
        return xxh3_128(json.dumps(self.raw_config).encode()).hexdigest()

    @property
    def has_int4(self) -> bool:
        return any(tensor.is_int4 for tensor in self.tensors.values())

    @property
    def generation(self) -> Json:
        """Return what the model's generation_config.json would hold."""
        stated = {ours: self.metadata.get(f"general.sampling.{theirs}") for ours, theirs in _SAMPLING_KEYS.items()}
        sampling = {key: value for key, value in stated.items() if value is not None}
        return sampling | {"do_sample": bool(sampling), "eos_token_id": self._end_tokens()}

    def weight_files(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.files]

    def weights(self, prefix: str = "") -> dict[str, StoredTensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def _end_tokens(self) -> list[int]:
        stated = [self.metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
        ends = {token for token in stated if token is not None}
        texts = self.metadata.get("tokenizer.ggml.tokens", [])
        kinds = self.metadata.get("tokenizer.ggml.token_type", [])
        for token, (text, kind) in enumerate(zip(texts, kinds, strict=False)):
            if text in _END_MARKERS and kind == TokenType.CONTROL:
                ends.add(token)
        return sorted(ends)
