"""These tests run on a card if there is one, and otherwise on the CPU, under Triton's interpreter."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from agentspec.engine.gpu.capture import CudaGraphCapture
from agentspec.engine.gpu.paths import PATHS, GpuFastPathStatus
from agentspec.engine.gpu.weights import load_weights
from agentspec.engine.runners.gpu import GpuRunner

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_CARD else "cpu")
# The interpreter has no arithmetic in bfloat16.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_CARD]
needs_card = pytest.mark.skipif(not ON_CARD, reason="needs an NVIDIA card")


def kernels():
    """Each kernel's module and name."""
    from agentspec.engine.gpu import attention, fused, int4_matmul

    return [
        *((attention, name) for name in ("attend_tiles", "join_splits")),
        *((fused, name) for name in ("add_and_norm_row", "rotate_and_cache_row", "gate_row")),
        (int4_matmul, "multiply_tile"),
    ]


class Intercepted:
    """Stands for a kernel, and hands each launch to a function."""

    def __init__(self, kernel, handle):
        self.kernel, self.handle = kernel, handle

    def __getitem__(self, grid):
        return lambda *arguments, **constants: self.handle(self.kernel, grid, arguments, constants)


def intercepting(handle):
    patches = ExitStack()
    for module, name in kernels():
        patches.enter_context(patch.object(module, name, Intercepted(getattr(module, name), handle)))
    return patches


class SimulatedGraph(TorchDispatchMode):
    """As a CUDA graph does, it repeats the launches that it saw, on the same memory and with the same arguments."""

    def __init__(self, work):
        super().__init__()
        self.launches = []
        with intercepting(self.note_kernel), self:
            work()

    def note_kernel(self, kernel, grid, arguments, constants):
        self.launches.append(lambda: kernel[grid](*arguments, **constants))

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        assert all(isinstance(one, torch.Tensor) for one in tree_leaves(result)), (
            f"{operation} would wait for the device"
        )

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options or {})), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.launches.append(again)
        return result

    def __call__(self):
        with _disable_current_modes():
            for launch in self.launches:
                launch()


def new_capture():
    return CudaGraphCapture() if ON_CARD else SimulatedGraph


def verdicts(*on):
    return {name: GpuFastPathStatus(name in on, "the test says so") for name in PATHS}


def gpu_runner(checkpoint, capacity, *on, dtype=torch.float32, capture=new_capture, packing="floats"):
    weights = load_weights(checkpoint, DEVICE, dtype, packing=packing)
    return GpuRunner(weights, capacity, verdicts(*on), checkpoint.weights_digest, capture)
