"""A checkpoint's tensors, found by the part that they play in its spec."""

from typing import NamedTuple

import torch

from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.models.spec import ModelSpec


class LinearTensors(NamedTuple):
    weight: torch.Tensor
    """[outputs, inputs]"""
    bias: torch.Tensor | None = None


class CheckpointTensors:
    """The tensors under one prefix. They are mapped from disk, and leave memory when this is dropped."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, prefix: str = "") -> None:
        self._tensors = checkpoint.weights(prefix)
        self._spec = spec

    @classmethod
    def of_layer(cls, checkpoint: Checkpoint, spec: ModelSpec, index: int) -> "CheckpointTensors":
        return cls(checkpoint, spec, f"model.layers.{index}.")

    def norm(self, name: str) -> torch.Tensor:
        return self._tensors[f"{name}.weight"].float() + self._spec.norm_offset

    def matrix(self, *names: str) -> LinearTensors:
        """Join the outputs of these modules, which share an input."""
        weight = torch.cat([self._tensors[f"{name}.weight"] for name in names])
        if f"{names[0]}.bias" not in self._tensors:
            return LinearTensors(weight)
        return LinearTensors(weight, torch.cat([self._tensors[f"{name}.bias"] for name in names]))

    def expert(self, number: int) -> tuple[LinearTensors, LinearTensors]:
        """Return one expert's gates and values joined, and its output matrix."""
        gate_and_up, out = expert_matrices(self._tensors, self._spec.names.experts, number)
        return LinearTensors(gate_and_up), LinearTensors(out)

    def embedding(self) -> torch.Tensor:
        return self._tensors["model.embed_tokens.weight"]

    def final_norm(self) -> torch.Tensor:
        return self.norm("model.norm")

    def head(self) -> torch.Tensor:
        return self.embedding() if self.is_tied() else self._tensors["lm_head.weight"]

    def is_tied(self) -> bool:
        """Return whether the head is the table of embeddings.

        As in transformers, a stored head that differs from the embeddings wins over a config that ties them.
        """
        stored = self._tensors.get("lm_head.weight")
        return self._spec.tied and (stored is None or torch.equal(stored, self.embedding()))


def expert_matrices(tensors: dict[str, torch.Tensor], experts: str, number: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Find an expert's two matrices. A checkpoint has a module for each expert, or all stacked in one."""
    if f"{experts}.gate_up_proj" in tensors:
        return tensors[f"{experts}.gate_up_proj"][number], tensors[f"{experts}.down_proj"][number]
    gate, up, out = (tensors[f"{experts}.{number}.{name}_proj.weight"] for name in ("gate", "up", "down"))
    return torch.cat([gate, up]), out
