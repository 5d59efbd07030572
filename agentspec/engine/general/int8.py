"""Puts a transformers model's linear layers and experts on the C kernels, in int8."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from agentspec.engine.kernels.packing import pack, unpack_rows
from agentspec.engine.weights.int4 import GROUP

if TYPE_CHECKING:
    from agentspec.engine.kernels.cpu import CpuKernels

# A rounded score would send tokens to other experts.
_ROUTERS = ("gate", "router")


class Int8Linear(nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, kernels: "CpuKernels") -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.detach().float()
        self._packed = pack(weight.detach(), self.bias, int8=True)
        self._kernels = kernels

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features).float().contiguous()
        if len(rows) == 0:
            return x.new_empty(*x.shape[:-1], self.out_features)
        projected = self._kernels.project(rows.numpy(), self._packed)
        return torch.from_numpy(projected).view(*x.shape[:-1], self.out_features)

    def refine_all(self, refines_all: bool) -> None:
        self._packed = self._packed._replace(refines_all=refines_all)

    @cached_property
    def weight(self) -> torch.Tensor:
        """Return the matrix in float32, for the few models that read it and do not call the layer."""
        return torch.from_numpy(unpack_rows(self._packed, np.arange(self.out_features, dtype=np.int32)))


class Int8Experts(nn.Module):
    """Replaces a module that follows transformers' interface for experts."""

    def __init__(self, experts: Any, kernels: "CpuKernels") -> None:
        super().__init__()
        up_name = "gate_up_proj" if experts.has_gate else "up_proj"
        self._ups = nn.ModuleList(_take_matrices(experts, up_name, kernels))
        self._downs = nn.ModuleList(_take_matrices(experts, "down_proj", kernels))
        self._activate = experts._apply_gate if experts.has_gate else experts.act_fn

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        mixed = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, ranks = torch.where(top_k_index == expert)
            inner = self._activate(self._ups[expert](hidden_states[rows]))
            mixed.index_add_(0, rows, self._downs[expert](inner) * top_k_weights[rows, ranks, None])
        return mixed


def packable_linears(model: nn.Module) -> dict[str, nn.Linear]:
    """Find the linear layers that are large enough to pack, leaving out the experts' routers."""
    found = {}
    for name, module in model.named_modules():
        is_router = any(part in _ROUTERS for part in name.split("."))
        if type(module) is nn.Linear and min(module.weight.shape) >= GROUP and not is_router:
            found[name] = module
    return found


def packable_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Find the experts' modules that have two matrices for each expert, and no weights but their biases beside."""
    found = {}
    for name, module in model.named_modules():
        parameters = {key.removesuffix("_bias") for key, _ in module.named_parameters()}
        if hasattr(module, "is_transposed") and parameters in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}):
            found[name] = module
    return {name: module for name, module in found.items() if not getattr(module, "has_post_expert_norm", False)}


def pack_in_place(model: nn.Module, kernels: "CpuKernels") -> None:
    """Pack what can be packed. The rest becomes float32, but for tables of embeddings, of which little is read."""
    for name in list(packable_experts(model)):
        model.set_submodule(name, Int8Experts(model.get_submodule(name), kernels))
    for name in list(packable_linears(model)):
        linear: Any = model.get_submodule(name)
        model.set_submodule(name, Int8Linear(linear.weight, linear.bias, kernels))
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda module, inputs, rows: rows.float())
            continue
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(parameter.float(), requires_grad=False))


@contextmanager
def fine_activations(model: nn.Module) -> Iterator[None]:
    """Round a packed model's activations to 16 bits for a while, so that a last digit's change stays as small."""
    linears = [module for module in model.modules() if isinstance(module, Int8Linear)]
    for linear in linears:
        linear.refine_all(True)
    try:
        yield
    finally:
        for linear in linears:
            linear.refine_all(False)


def _take_matrices(experts: Any, name: str, kernels: "CpuKernels") -> list[Int8Linear]:
    """Pack each expert's matrix of this name, and take the originals out of the module."""
    weights = getattr(experts, name)
    delattr(experts, name)
    if experts.is_transposed:
        weights = weights.transpose(1, 2)
    biases = getattr(experts, f"{name}_bias") if experts.has_bias else [None] * len(weights)
    return [Int8Linear(weight.contiguous(), bias, kernels) for weight, bias in zip(weights, biases, strict=True)]
