"""A checkpoint's tensors, found by the part that they play in its spec."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from agentspec.engine.checkpoint import Checkpoint, StoredTensor, as_floats
from agentspec.engine.gguf.tensor import GgufTensor
from agentspec.engine.models.spec import ModelSpec
from agentspec.engine.weights.int4 import Int4Matrix

_ROWS_AT_ONCE = 2048
"""A multiple of the kernels' tile, so that slices which are packed apart can be put end to end."""

InputSizes = Mapping[str, torch.Tensor]
"""For each matrix's module, the root mean square of each of its inputs. Rounding to int4 goes by them."""


class StoredLinear(NamedTuple):
    parts: list[StoredTensor]
    """The matrices of modules that share an input, as the checkpoint has them."""
    bias: torch.Tensor | None = None
    input_sizes: torch.Tensor | None = None

    def joined(self) -> torch.Tensor:
        """Return the parts as one matrix of floats, [outputs, inputs]."""
        return torch.cat([as_floats(part) for part in self.parts])


class CheckpointTensors:
    """The tensors under one prefix. They are read from disk on use, and leave memory when this is dropped."""

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, prefix: str = "", input_sizes: InputSizes | None = None
    ) -> None:
        self._prefix = prefix
        self._input_sizes = input_sizes or {}
        self._tensors = checkpoint.weights(prefix)
        self._spec = spec

    @classmethod
    def of_layer(
        cls, checkpoint: Checkpoint, spec: ModelSpec, index: int, input_sizes: InputSizes | None = None
    ) -> "CheckpointTensors":
        return cls(checkpoint, spec, f"model.layers.{index}.", input_sizes)

    def norm(self, name: str) -> torch.Tensor:
        return as_floats(self._tensors[f"{name}.weight"]).float() + self._spec.norm_offset

    def stored(self, *names: str) -> StoredLinear:
        """Find the matrices of these modules, which share an input, without reading them."""
        parts = [self._tensors[f"{name}.weight"] for name in names]
        bias = None
        if f"{names[0]}.bias" in self._tensors:
            bias = torch.cat([as_floats(self._tensors[f"{name}.bias"]) for name in names])
        return StoredLinear(parts, bias, self._input_sizes.get(self._prefix + names[0]))

    def expert(self, number: int) -> tuple[StoredLinear, StoredLinear]:
        """Return one expert's gates and values, and its output matrix."""
        names = self._spec.names
        gate_and_up, out = expert_matrices(self._tensors, names.experts, number)
        return gate_and_up._replace(input_sizes=self._input_sizes.get(self._prefix + names.router)), out

    def embedding(self) -> torch.Tensor:
        return as_floats(self.stored_embedding())

    def stored_embedding(self) -> StoredTensor:
        return self._tensors["model.embed_tokens.weight"]

    def final_norm(self) -> torch.Tensor:
        return self.norm("model.norm")

    def head(self) -> torch.Tensor:
        return as_floats(self.stored_head())

    def stored_head(self) -> StoredTensor:
        return self.stored_embedding() if self.is_tied() else self._tensors["lm_head.weight"]

    def is_tied(self) -> bool:
        """Return whether the head is the table of embeddings.

        As in transformers, a stored head that differs from the embeddings wins over a config that ties them.
        """
        stored = self._tensors.get("lm_head.weight")
        return self._spec.tied and (stored is None or torch.equal(as_floats(stored), self.embedding()))


def expert_matrices(tensors: dict[str, StoredTensor], experts: str, number: int) -> tuple[StoredLinear, StoredLinear]:
    """Find an expert's two matrices. A checkpoint has a module for each expert, or all stacked in one."""
    if f"{experts}.gate_up_proj" in tensors:
        gate_and_up = tensors[f"{experts}.gate_up_proj"][number]
        return StoredLinear([gate_and_up]), StoredLinear([tensors[f"{experts}.down_proj"][number]])
    gate, up, out = (tensors[f"{experts}.{number}.{name}_proj.weight"] for name in ("gate", "up", "down"))
    return StoredLinear([gate, up]), StoredLinear([out])


def as_stored(tensor: StoredTensor) -> torch.Tensor | Int4Matrix:
    """Read a matrix in 4 bits if the checkpoint has it so, and otherwise as floats."""
    if isinstance(tensor, GgufTensor) and tensor.is_int4:
        return tensor.int4()
    return as_floats(tensor)


def row_slices(table: StoredTensor) -> list[StoredTensor]:
    """Cut the embeddings or the head into runs of rows. Either could take gigabytes in float32."""
    return [table[first : first + _ROWS_AT_ONCE] for first in range(0, len(table), _ROWS_AT_ONCE)]
