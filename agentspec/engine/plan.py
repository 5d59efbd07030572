"""Decides where and how models run and how much KV each gets, before any weight is fetched."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from agentspec.core.errors import SetupError
from agentspec.engine import devices
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.footprint import ModelFootprint, footprint_of
from agentspec.engine.gguf.checkpoint import GgufCheckpoint
from agentspec.engine.gguf.sizes import PackedSizes, packed_sizes
from agentspec.engine.gpu.geometry import ModelDimensions, unsupported_trait
from agentspec.engine.gpu.paths import PATHS, GpuFastPathStatus, check_paths
from agentspec.engine.kernels import kernels_built
from agentspec.engine.runners.base import SMALLEST_CACHE

log = logging.getLogger(__name__)

Precision = Literal["auto", "int4", "int8", "float32", "bfloat16", "float16"]
RunnerKind = Literal["tuned", "gpu", "general"]

_STEP_BYTES = 4
"""The scale that each key and each value in int16 has beside it."""
_WORKING_BYTES = 500_000_000
_GPU_WORKING_BYTES = 1_500_000_000
_WINDOWS_KEPT = 4
_GPU_WINDOWS_KEPT = 8
_DEFAULT_KV_BYTES = 4_000_000_000
_MOST_CPU_SHARE = 0.9
_SHORT_CONTEXT = 8192
"""On a CPU, KV takes more than half of the spare memory only to hold this many tokens."""
_LEAST_STATE_BYTES = 250_000_000
_MOST_STATE_BYTES = 4_000_000_000
_KV_SHARE = 0.5
"""KV's share of the memory left beside the weights. The rest is for fragmentation, and for other programs."""
_MOST_GPU_SHARE = 0.85
_AGENT_CONTEXT = 32_768
"""On a card, KV takes more than its share only to hold this many tokens, which a coding agent needs."""
_LEAST_AUTO_CONTEXT = 4096
"""A card with room for fewer tokens would refuse most prompts of an agent, so "auto" passes it over."""


class _PlacementError(SetupError):
    """A model cannot run on the device that was chosen for it, and might on another."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}. {remedy}.")
        self.problem = problem


@dataclass(frozen=True, slots=True)
class ModelLoadOptions:
    """How the user asked for a model to be loaded."""

    checkpoint: Checkpoint
    device: str = "auto"
    precision: Precision = "auto"
    kv_bytes: int | None = None
    kv_tokens: int | None = None
    fast_paths: Collection[str] = tuple(PATHS)


@dataclass(frozen=True, slots=True)
class ModelLoadPlan:
    """How a model will be loaded: its device, precision, runner and number of KV slots."""

    checkpoint: Checkpoint
    footprint: ModelFootprint
    device: torch.device
    device_reason: str
    precision: Precision
    runner: RunnerKind
    why_general: str
    """What keeps the model from the tuned runners, if anything does."""
    fast_paths: Collection[str]
    capacity: int = 0
    mixed: bool = False
    """A GGUF's 4-bit matrices stay in int4, and its others are in int8, or in 16 bits on a card."""

    @property
    def packing(self) -> str:
        """Name the form in which a tuned runner packs the weights."""
        return "mixed" if self.mixed else self.precision

    @property
    def window(self) -> int:
        return min(self.checkpoint.context_window, self.capacity)

    @property
    def slot_bytes(self) -> int:
        size = self.footprint.kv * self._number_bytes
        if self.runner == "tuned" and self.precision != "float32":
            size += _STEP_BYTES * self.footprint.kv // self.checkpoint.required_spec.head_dim
        return size

    @property
    def kv_bytes(self) -> int:
        return self.capacity * self.slot_bytes

    @property
    def weight_bytes(self) -> int:
        if self._gguf_sizes:
            return self._gguf_sizes.whole
        sizes = self.footprint
        # In int8 the general runner keeps its table of embeddings beside the packed head.
        stored_once = sizes.tied and not (self.runner == "general" and self.precision == "int8")
        in_tables = sizes.tables
        if not stored_once:
            in_tables += sizes.embedding
        table_bytes = in_tables * (4 if self.precision == "float32" else 2)
        if self.runner == "tuned" and self.precision == "int4":
            table_bytes = in_tables * 17 // 16
        return self._matrix_bytes(sizes.matrices) + table_bytes + sizes.others * self._number_bytes

    @property
    def step_bytes(self) -> int:
        """Return the size of the weights that a pass of one token reads."""
        if self._gguf_sizes:
            return self._gguf_sizes.step
        return self._matrix_bytes(self.footprint.step_matrices)

    @property
    def state_bytes(self) -> int:
        """Return the budget for a recurrent model's saved states. A larger model has larger ones."""
        if not self.footprint.recurrent:
            return 0
        return min(max(self.weight_bytes, _LEAST_STATE_BYTES), _MOST_STATE_BYTES)

    @property
    def needed_bytes(self) -> int:
        """Return the memory that the model needs beside its KV."""
        working = _GPU_WORKING_BYTES if self.device.type == "cuda" else _WORKING_BYTES
        unpacked = self.footprint.stacked if self.precision == "int8" else 0
        return self.weight_bytes + 4 * self.footprint.angles + self.state_bytes + unpacked + working

    @property
    def gpu_dtype(self) -> torch.dtype:
        """Return the type of the GPU runner's activations and KV, and of its weights that are not in 4 bits."""
        name = _half_precision(self.device) if self.precision == "int4" else self.precision
        dtype: torch.dtype = getattr(torch, name)
        return dtype

    @property
    def geometry(self) -> ModelDimensions:
        return ModelDimensions.of(self.checkpoint.required_spec)

    @property
    def _gguf_sizes(self) -> PackedSizes | None:
        """Return the sizes of the weights, if they depend on the types of a GGUF's tensors."""
        is_packed = self.runner != "general" and self.precision in ("int4", "int8")
        if isinstance(self.checkpoint, GgufCheckpoint) and is_packed:
            return packed_sizes(self.checkpoint, self.packing, on_gpu=self.runner == "gpu")
        return None

    @property
    def _number_bytes(self) -> int:
        """Return the size of a number in the KV, and of a weight that is not in int8."""
        if self.precision == "int8":
            return 2 if self.runner == "tuned" else 4
        return 4 if self.precision == "float32" else 2

    def _matrix_bytes(self, numbers: int) -> int:
        """Return the size of this many numbers of matrices, the head's among them."""
        if self.precision == "int4":
            head = self.footprint.embedding
            head_bytes = head * 2 if self.runner == "gpu" else head * 17 // 16
            return (numbers - head) * 9 // 16 + head_bytes
        if self.precision == "int8":
            return numbers * 17 // 16
        return numbers * self._number_bytes

    def check_paths(self) -> dict[str, GpuFastPathStatus]:
        activations = str(self.gpu_dtype).removeprefix("torch.")
        return check_paths(self.geometry, self.device, activations, self.fast_paths, int4=self.precision == "int4")


def make_plan(
    checkpoint: Checkpoint, device: str = "auto", precision: Precision = "auto", kv_bytes: int | None = None
) -> ModelLoadPlan:
    return make_plans([ModelLoadOptions(checkpoint, device, precision, kv_bytes)])[0]


def make_plans(all_options: Sequence[ModelLoadOptions]) -> list[ModelLoadPlan]:
    """Plan several models, sizing together those that share a memory.

    A model whose device is "auto" goes to the CPU if the GPU cannot take it beside those before it.
    """
    by_name = {name: devices.choose_device(name) for name in {options.device for options in all_options}}
    choices = [by_name[options.device] for options in all_options]
    on_gpu = [at for at, choice in enumerate(choices) if choice.device.type != "cpu"]
    admitted = [at for at in on_gpu if all_options[at].device != "auto"]
    problems = []
    for at in [at for at in on_gpu if at not in admitted]:
        problem = _why_not_on_gpu([(all_options[index], choices[index]) for index in [*admitted, at]])
        if problem:
            choices[at] = devices.DeviceChoice(torch.device("cpu"), problem)
            problems.append(problem)
        else:
            admitted.append(at)
    try:
        plans = _sized(list(zip(all_options, choices, strict=True)))
    except SetupError as error:
        if problems:
            raise SetupError(f"{error} The GPU was passed over: {'; '.join(problems)}.") from None
        raise
    for problem in problems:
        log.warning("Going on with the CPU: %s", problem)
    return plans


def _why_not_on_gpu(models: Sequence[tuple[ModelLoadOptions, devices.DeviceChoice]]) -> str | None:
    """Say why the last of these models cannot join the others on its GPU, or return None if it can."""
    try:
        plan = _sized(models)[-1]
    except _PlacementError as error:
        return error.problem
    options, _ = models[-1]
    is_cramped = plan.capacity < min(plan.checkpoint.context_window, _LEAST_AUTO_CONTEXT)
    if is_cramped and plan.device.type == "cuda" and _kv_budget(options, plan) is None:
        return f"{plan.device} has room for only {plan.capacity:,} tokens beside the weights of {plan.checkpoint.name}"
    return None


def _sized(models: Sequence[tuple[ModelLoadOptions, devices.DeviceChoice]]) -> list[ModelLoadPlan]:
    """Plan models on these devices. Those with a KV budget of their own come first, and the rest share what is left."""
    all_options = [options for options, _ in models]
    plans = [_placed(options, choice) for options, choice in models]
    budgets = [_kv_budget(options, plan) for options, plan in zip(all_options, plans, strict=True)]
    free = {memory: devices.free_memory(memory) for memory in set(map(_memory_of, plans))}
    # By window, so that what a short one cannot use goes to the longer.
    for at in sorted(range(len(plans)), key=lambda at: (budgets[at] is None, plans[at].checkpoint.context_window)):
        memory = _memory_of(plans[at])
        beside = [index for index, plan in enumerate(plans) if index != at and _memory_of(plan) == memory]
        others = [plans[index] for index in beside]
        shared = sum(plans[index].kv_bytes for index in beside if budgets[index] is None)
        plans[at] = replace(plans[at], capacity=_capacity(plans[at], budgets[at], free[memory], others, shared))
    return plans


def _kv_budget(options: ModelLoadOptions, plan: ModelLoadPlan) -> int | None:
    """Return the bytes of KV that the user asked for, if any."""
    if options.kv_tokens:
        return options.kv_tokens * plan.slot_bytes
    return options.kv_bytes


def _placed(options: ModelLoadOptions, choice: devices.DeviceChoice) -> ModelLoadPlan:
    """Choose a model's precision and runner on this device. The plan has no KV slots yet."""
    device = choice.device
    precision = _precision(options, device)
    why_general = _why_general(options.checkpoint, device, precision)
    runner: RunnerKind = "gpu" if device.type == "cuda" else "tuned"
    if why_general:
        runner = "general"
        if precision == "int4":
            raise _PlacementError(
                f"{options.checkpoint.name} cannot run in int4, because {why_general}", "Leave precision out"
            )
    footprint = footprint_of(options.checkpoint)
    plan = ModelLoadPlan(
        options.checkpoint, footprint, device, choice.why, precision, runner, why_general, options.fast_paths
    )
    has_int4 = isinstance(options.checkpoint, GgufCheckpoint) and options.checkpoint.has_int4
    if has_int4 and options.precision == "auto" and runner != "general":
        return replace(plan, precision="int4", mixed=True)
    return plan


def _precision(options: ModelLoadOptions, device: torch.device) -> Precision:
    if device.type != "cpu":
        if options.precision == "int8":
            raise _PlacementError(
                'precision = "int8" runs only on the CPU', f'Leave it out for {device}, or set device = "cpu"'
            )
        if options.precision == "auto":
            return _half_precision(device)
    elif options.precision in ("auto", "int8", "float32") and not kernels_built():
        log.warning(
            "The C kernels were not built, so %s runs on torch in float32, several times slower. "
            "Install a C compiler and Python's headers, then reinstall agentspec-proxy with --no-cache-dir.",
            options.checkpoint.name,
        )
        return "float32"
    return "int8" if options.precision == "auto" else options.precision


def _half_precision(device: torch.device) -> Precision:
    return "bfloat16" if devices.has_bfloat16(device) else "float16"


def _why_general(checkpoint: Checkpoint, device: torch.device, precision: Precision) -> str:
    """Say why no tuned runner can take the model, or give an empty string if one can."""
    if checkpoint.spec is None:
        return f"no tuned runner has {checkpoint.unspecified}"
    if device.type == "cuda":
        trait = unsupported_trait(checkpoint.spec)
        if trait:
            return f"the GPU runner does not take a model with {trait}"
        return ""
    if device.type != "cpu" or precision not in ("int4", "int8", "float32"):
        return f"there are no kernels for {precision} on {device}"
    if not kernels_built():
        return "the C kernels were not built"
    return ""


def _memory_of(plan: ModelLoadPlan) -> torch.device:
    return plan.device if plan.device.type == "cuda" else torch.device("cpu")


def _capacity(plan: ModelLoadPlan, kv_bytes: int | None, free: int, others: list[ModelLoadPlan], shared: int) -> int:
    """Choose the number of KV slots, or raise `SetupError` if the model does not fit.

    `shared` is the KV memory that has gone to those of the `others` that have no budget of their own.
    """
    name = plan.checkpoint.name
    slot = plan.slot_bytes
    on_card = plan.device.type == "cuda"
    taken = sum(other.needed_bytes + (other.kv_bytes or SMALLEST_CACHE * other.slot_bytes) for other in others)
    spare = free - taken - plan.needed_bytes
    if spare < SMALLEST_CACHE * slot:
        beside = ""
        if others:
            beside = f", of which other models need {_gigabytes(taken)}"
        remedy = ""
        if plan.precision == "float32":
            remedy += ', or remove precision = "float32"'
        elif plan.precision != "int4" and plan.runner != "general":
            remedy += ', or set precision = "int4"'
        if on_card:
            remedy += ', or set device = "cpu", or run it on vLLM or SGLang as an upstream of kind "openai"'
        raise _PlacementError(
            f"{name} needs {_gigabytes(plan.needed_bytes + SMALLEST_CACHE * slot)} in {plan.precision}, "
            f"and {plan.device} has {_gigabytes(max(free, 0))} free{beside}",
            f"Choose a smaller model{remedy}",
        )
    if kv_bytes is None:
        window = plan.checkpoint.context_window
        # The models that are still without a budget get room for as many tokens each.
        token_bytes = slot + sum(other.slot_bytes for other in others if not other.capacity)

        def affordable(share: float) -> int:
            return int(share * (spare + shared) - shared) // token_bytes

        least = SMALLEST_CACHE
        if on_card:
            wanted = _GPU_WINDOWS_KEPT * window
            least = max(least, min(window, _AGENT_CONTEXT, affordable(_MOST_GPU_SHARE)))
        else:
            wanted = min(_WINDOWS_KEPT * window, max(window, _DEFAULT_KV_BYTES // slot))
            least = max(least, min(window, _SHORT_CONTEXT, affordable(_MOST_CPU_SHARE)))
        return max(least, min(wanted, affordable(_KV_SHARE)))
    if kv_bytes > spare:
        and_others = " and the other models" if others else ""
        raise _PlacementError(
            f"kv_memory is {_gigabytes(kv_bytes)}, and {plan.device} has {_gigabytes(spare)} free "
            f"beside the weights of {name}{and_others}",
            "Lower kv_memory",
        )
    if kv_bytes < SMALLEST_CACHE * slot:
        raise SetupError(
            f"kv_memory holds only {kv_bytes // slot} tokens of {name}. "
            f'Raise it to "{-(-SMALLEST_CACHE * slot // 10**6)}MB" or more.'
        )
    return kv_bytes // slot


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"
