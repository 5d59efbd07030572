"""The C kernels, from Python. The extension reads these tuples by position."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.kernels import _native
from agentspec.engine.kernels.packing import PackedLinear


class PackedAttention(NamedTuple):
    keys: NDArray[Any]
    values: NDArray[Any]
    rotation: Floats | None
    """[position, rotated dimensions]: cosines, then sines."""
    query_norm: Floats | None = None
    key_norm: Floats | None = None
    window: int = 0
    scale: float = 0
    """With 0, one over the root of head_dim."""
    soft_cap: float = 0
    steps: Floats | None = None
    """What 1 stands for in each key and value, if they are int16."""


class PackedExpertRouter(NamedTuple):
    scores: PackedLinear
    used: int
    renormalise: bool


class PackedLayer(NamedTuple):
    qkv: PackedLinear
    attention: PackedAttention
    attention_out: PackedLinear
    gated: PackedLinear
    mlp_out: PackedLinear
    attention_out_norm: Floats | None = None
    mlp_out_norm: Floats | None = None
    router: PackedExpertRouter | None = None
    """With one, `gated` and `mlp_out` hold every expert's weights."""


class CpuKernels:
    """Calls the C kernels on a pool of threads, which end when it is dropped.

    The `spans` argument of its methods holds (rows, length, outputs) for each sequence.
    """

    def __init__(self, threads: int, epsilon: float, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or _native.instruction_sets()[0]
        self._context = _native.open_context(self.instruction_set, threads, epsilon)

    def stack(self, layers: Iterable[PackedLayer], width: int) -> Callable[[Floats, Ints, Ints], None]:
        """Return a function of (hidden, spans, slots) that runs all layers in one call.

        It leaves the outputs' states in the first rows of `hidden`.
        """
        return partial(_native.run_stack, self._context, _native.open_stack(self._context, tuple(layers), width))

    def project(self, x: Floats, by: PackedLinear) -> Floats:
        out = np.empty((len(x), by.outputs), np.float32)
        _native.linear(self._context, by, x, out, False)
        return out

    def project_onto(self, residual: Floats, x: Floats, by: PackedLinear) -> None:
        _native.linear(self._context, by, x, residual, True)

    def attend(self, qkv: Floats, layer: PackedAttention, spans: Ints, slots: Ints) -> Floats:
        """Cache these rows' keys and values, and attend."""
        kv_heads, _, head_dim, _ = layer.keys.shape
        out = np.empty((len(qkv), qkv.shape[1] - 2 * kv_heads * head_dim), np.float32)
        _native.attention(self._context, layer, qkv, spans, slots, out)
        return out


def instruction_sets() -> list[str]:
    """Name the kernels that this CPU can run, the fastest first."""
    return list(_native.instruction_sets())
