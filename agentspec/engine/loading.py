"""Makes the runner that a plan names, and checks it against transformers before it is used."""

import torch

from agentspec.core.errors import SetupError
from agentspec.engine import machine, trust
from agentspec.engine.arrays import Floats
from agentspec.engine.gpu.weights import load_weights
from agentspec.engine.plan import ModelLoadPlan
from agentspec.engine.runners.base import ModelRunner
from agentspec.engine.runners.gpu import GpuRunner
from agentspec.engine.weights.cache import REFERENCE, PackedWeights, WeightCache
from agentspec.engine.weights.packed import Named, Track, packed_arrays
from agentspec.engine.weights.source import InputSizes


def load_runner(
    plan: ModelLoadPlan, threads: int | None = None, track: Track = iter, cache: WeightCache | None = None
) -> ModelRunner:
    threads = threads or machine.usable_cores()
    try:
        if plan.runner == "tuned":
            return _load_tuned(plan, threads, track, cache)
        if plan.runner == "gpu":
            return _load_gpu(plan, track)
        with trust.refusing(plan.checkpoint):
            return _load_general(plan, threads)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{plan.device} ran out of memory while loading {plan.checkpoint.name}. "
            "Stop what else is using it, or set a lower kv_memory."
        ) from None


def _load_tuned(plan: ModelLoadPlan, threads: int, track: Track, cache: WeightCache | None) -> ModelRunner:
    from agentspec.engine.runners.tuned import TunedCpuRunner  # needs the compiled kernels

    checkpoint = plan.checkpoint

    def pack() -> Named:
        # First, because it also names any tensor that is missing or misshapen.
        yield REFERENCE, _reference_logits(plan)
        yield from packed_arrays(checkpoint, plan.packing, track, _input_sizes(plan))
        machine.release_freed_memory()

    if cache:
        weights = cache.load(checkpoint, plan.packing, plan.weight_bytes, pack)
    else:
        weights = PackedWeights.in_memory(pack())
    runner = TunedCpuRunner(checkpoint, weights, plan.capacity, threads=threads)
    trust.check_runner(checkpoint, runner, weights.arrays[REFERENCE], trust.allowed_error(plan.packing))
    return runner


def _load_gpu(plan: ModelLoadPlan, track: Track) -> ModelRunner:
    checkpoint = plan.checkpoint
    paths = plan.check_paths()
    expected = _reference_logits(plan)
    weights = load_weights(
        checkpoint, plan.device, plan.gpu_dtype, track, packing=plan.packing, input_sizes=_input_sizes(plan)
    )
    runner = GpuRunner(weights, plan.capacity, paths, checkpoint.weights_digest)
    trust.check_runner(checkpoint, runner, expected, trust.allowed_error(plan.packing))
    return runner


def _reference_logits(plan: ModelLoadPlan) -> Floats:
    from agentspec.engine.reference import logits_from_disk  # slow to import

    with trust.refusing(plan.checkpoint):
        return trust.sampled(logits_from_disk(plan.checkpoint, trust.probe_tokens(plan.checkpoint), plan.device))


def _input_sizes(plan: ModelLoadPlan) -> InputSizes | None:
    if plan.packing != "int4":
        return None
    from agentspec.engine.reference import measure_input_sizes  # slow to import

    with trust.refusing(plan.checkpoint):
        return measure_input_sizes(plan.checkpoint, plan.device)


def _load_general(plan: ModelLoadPlan, threads: int) -> ModelRunner:
    # Slow to import.
    from agentspec.engine.general.int8 import fine_activations, pack_in_place
    from agentspec.engine.general.loading import load_model
    from agentspec.engine.reference import plain_logits
    from agentspec.engine.runners.general import TransformersRunner
    from agentspec.engine.runners.recurrent import RecurrentTransformersRunner

    checkpoint = plan.checkpoint
    int8 = plan.precision == "int8"
    dtype = "auto" if int8 else getattr(torch, plan.precision)
    model = load_model(checkpoint, dtype).to(plan.device)
    tokens = trust.probe_tokens(checkpoint)
    expected = trust.sampled(plain_logits(model, tokens, plan.device))
    allowed = trust.allowed_error(plan.precision)
    if int8:
        from agentspec.engine.kernels.cpu import CpuKernels  # needs the compiled kernels

        pack_in_place(model, CpuKernels(threads, epsilon=0))
        trust.check_rounding(checkpoint, trust.sampled(plain_logits(model, tokens)), expected)
        # With the rounding on both sides, the cache can be held to the strict limit.
        with fine_activations(model):
            expected = trust.sampled(plain_logits(model, tokens))
        allowed = trust.allowed_error("float32")
    runner: ModelRunner
    if plan.footprint.recurrent:
        runner = RecurrentTransformersRunner(
            checkpoint, model, plan.precision, plan.capacity, plan.kv_bytes, plan.state_bytes
        )
        ignored = runner.ignored_state()
        if ignored:
            raise ValueError(f"it does not go on from its {ignored} when it is given several tokens")
    else:
        runner = TransformersRunner(checkpoint, model, plan.precision, plan.capacity, plan.kv_bytes)
    with fine_activations(model):
        trust.check_runner(checkpoint, runner, expected, allowed)
    return runner
