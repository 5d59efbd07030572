"""Decides where and how a model runs and how much KV it gets, before any weight is fetched."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from agentspec.core.errors import SetupError
from agentspec.engine import machine
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.kernels import kernels_built
from agentspec.engine.runners.base import Runner
from agentspec.engine.runners.weight_cache import PackedWeights, WeightCache
from agentspec.engine.runners.weights import Track, packed_arrays

log = logging.getLogger(__name__)

Precision = Literal["auto", "int8", "float32", "bfloat16", "float16"]

_WORKING_BYTES = 500_000_000
_SMALLEST_CACHE = 256
_WINDOWS_KEPT = 4
_DEFAULT_KV_BYTES = 4_000_000_000


@dataclass(frozen=True, slots=True)
class Plan:
    checkpoint: Checkpoint
    device: torch.device
    precision: Precision
    tuned: bool
    capacity: int

    @property
    def window(self) -> int:
        return min(self.checkpoint.context_window, self.capacity)

    @property
    def kv_bytes(self) -> int:
        return self.capacity * slot_bytes(self.checkpoint, self.precision)

    @property
    def weight_bytes(self) -> int:
        return _weight_bytes(self.checkpoint, self.precision)

    @property
    def step_bytes(self) -> int:
        """The weights that every pass reads: all but the table of embeddings."""
        return self.weight_bytes - self.checkpoint.embedding_size * _number_bytes(self.precision)

    def load(self, threads: int | None = None, track: Track = iter, cache: WeightCache | None = None) -> Runner:
        checkpoint = self.checkpoint
        if not self.tuned:
            from agentspec.engine.runners.general import GeneralRunner  # slow to import

            checkpoint.check_weights()
            return GeneralRunner(checkpoint, self.capacity, self.device, getattr(torch, self.precision))
        from agentspec.engine.runners.tuned import TunedRunner  # needs the compiled kernels

        pack = partial(packed_arrays, checkpoint, self.precision == "int8", track)
        weights = (
            cache.load(checkpoint, self.precision, self.weight_bytes, pack)
            if cache
            else PackedWeights.in_memory(pack())
        )
        return TunedRunner(checkpoint, weights, self.capacity, threads=threads or machine.usable_cores())


def make_plan(
    checkpoint: Checkpoint,
    device: str = "auto",
    precision: Precision = "auto",
    kv_bytes: int | None = None,
    promised_bytes: int = 0,
) -> Plan:
    """`promised_bytes` is main memory that other models' weights and caches will take."""
    chosen = _device(device)
    tuned = chosen.type == "cpu" and precision in ("auto", "int8", "float32")
    if tuned and not kernels_built():
        log.warning(
            "The C kernels were not built, so %s runs on torch in float32, several times slower. "
            "Install a C compiler and Python's headers, then reinstall agentspec-proxy.",
            checkpoint.name,
        )
        tuned, precision = False, "float32"
    if precision == "auto":
        precision = "int8" if tuned else _half_precision(chosen)
    if precision == "int8" and not tuned:
        raise SetupError(f'precision = "int8" runs only on the CPU. Leave it out for {chosen}, or set device = "cpu".')
    free = torch.cuda.mem_get_info(chosen)[0] if chosen.type == "cuda" else machine.available_memory() - promised_bytes
    return Plan(checkpoint, chosen, precision, tuned, _capacity(checkpoint, precision, kv_bytes, free, chosen))


def _capacity(checkpoint: Checkpoint, precision: Precision, kv_bytes: int | None, free: int, device: object) -> int:
    slot = slot_bytes(checkpoint, precision)
    needed = _weight_bytes(checkpoint, precision) + _WORKING_BYTES
    spare = free - needed
    if spare < _SMALLEST_CACHE * slot:
        remedy = "Choose a smaller model" + (', or remove precision = "float32"' if precision == "float32" else "")
        raise SetupError(
            f"{checkpoint.name} needs {_gigabytes(needed + _SMALLEST_CACHE * slot)} in {precision}, "
            f"and {device} has {_gigabytes(max(free, 0))} free. {remedy}."
        )
    if kv_bytes is None:
        window = checkpoint.context_window * slot
        wanted = min(_WINDOWS_KEPT * window, max(window, _DEFAULT_KV_BYTES))
        return max(_SMALLEST_CACHE, min(wanted, spare // 2) // slot)
    if kv_bytes > spare:
        raise SetupError(
            f"kv_memory is {_gigabytes(kv_bytes)}, and {device} has {_gigabytes(spare)} free "
            f"beside the weights of {checkpoint.name}. Lower kv_memory."
        )
    if kv_bytes < _SMALLEST_CACHE * slot:
        raise SetupError(
            f"kv_memory holds only {kv_bytes // slot} tokens of {checkpoint.name}. "
            f'Raise it to "{-(-_SMALLEST_CACHE * slot // 10**6)}MB" or more.'
        )
    return kv_bytes // slot


def _weight_bytes(checkpoint: Checkpoint, precision: Precision) -> int:
    matrices = checkpoint.layer_parameters + checkpoint.embedding_size
    if precision == "int8":
        return matrices * 17 // 16 + 2 * checkpoint.embedding_size
    return (matrices + checkpoint.embedding_size) * _number_bytes(precision)


def slot_bytes(checkpoint: Checkpoint, precision: Precision) -> int:
    return 2 * checkpoint.layers * checkpoint.kv_heads * checkpoint.head_dim * _number_bytes(precision)


def _number_bytes(precision: Precision) -> int:
    return 4 if precision == "float32" else 2


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    device = torch.device(name)
    if device.type != "cpu" and (device.index or 0) >= getattr(torch, device.type).device_count():
        raise SetupError(f'torch {torch.__version__} finds no {name} device. Set device = "auto" or "cpu".')
    return device


def _half_precision(device: torch.device) -> Precision:
    too_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return "float16" if too_old else "bfloat16"
