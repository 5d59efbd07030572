"""Tests each fast path against the torch reference, on random numbers in a model's own sizes."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from agentspec.engine.arrays import no_ints
from agentspec.engine.gpu import reference
from agentspec.engine.gpu.capture import CudaGraphCapture
from agentspec.engine.gpu.fixed_passes import CudaGraphPasses
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.gpu.int4_matrix import GpuInt4Matrix, multiply_on_torch
from agentspec.engine.gpu.layout import BUCKETS
from agentspec.engine.gpu.model import GpuModel
from agentspec.engine.gpu.pinned import PinnedKvBlocks
from agentspec.engine.gpu.reference import FastPathMismatchError, compare
from agentspec.engine.gpu.sampling import DeviceSampling
from agentspec.engine.gpu.transfer import using, wait_for
from agentspec.engine.gpu.weights import random_weights
from agentspec.engine.picking import SamplingRequest, sample_on_host
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.spill.blocks import BLOCK

MARK = "trial "
_CAPACITY = 1024
# Rows and context of each sequence: a step, a ragged verification, and a prompt too large for a bucket.
_PASSES = [[(1, 700)], [(19, 400), (1, 5), (3, 0)], [(BUCKETS[-1] + 9, 30), (2, 70)]]
_INT4_ROWS = 70


@dataclass(frozen=True, slots=True)
class GpuSelfTestConfig:
    geometry: ModelDimensions
    device: str
    precision: str
    problems: dict[str, str | None]
    """The problem, or None, of each path that is decided already."""
    int4: bool = False


class _GpuFastPathSelfTests:
    def __init__(self, config: GpuSelfTestConfig) -> None:
        self._geometry = config.geometry
        self._device = torch.device(config.device)
        self.problems = dict(config.problems)
        small = replace(config.geometry, windows=(None,), vocabulary=256)
        self._weights = random_weights(
            small, _CAPACITY, self._device, getattr(torch, config.precision), int4=config.int4
        )
        self._model = GpuModel(self._weights, _CAPACITY, triton_attention=False, fused=False)
        self._generator = torch.Generator(self._device).manual_seed(0)
        self._model.pool.normal_(generator=self._generator)

    def attention(self) -> None:
        from agentspec.engine.gpu.attention import attend

        keys, values = self._model.pool[0]
        for sizes in _PASSES:
            batch = self._model.batch(_chunks(sizes))
            # Large queries let single keys decide, so that one too many or too few shows.
            qkv = 3 * self._random(batch.launch.rows, len(self._weights.layers[0].qkv.weight))
            for window in (None, 37):
                wanted = reference.attend(qkv.float(), keys.float(), values.float(), batch, window)
                compare(attend(qkv, keys, values, batch, window), wanted)

    def fused(self) -> None:
        from agentspec.engine.gpu import fused

        layer = self._weights.layers[0]
        batch = self._model.batch(_chunks([(5, 400), (1, 5)]))
        rows = batch.launch.rows
        width = self._geometry.width
        qkv = self._random(rows, len(layer.qkv.weight))
        both = self._random(rows, len(layer.gated.weight))
        residual = self._random(rows, width).float()
        change = self._random(rows, width)
        results = []
        for kernels in (fused, reference):
            own_qkv = qkv.clone()
            own_residual = residual.clone()
            pool = self._model.pool[0].clone()
            kernels.rotate_and_cache(own_qkv, pool[0], pool[1], batch, layer.rotation)
            normed = kernels.add_and_norm(own_residual, change, layer.mlp_norm, self._geometry.epsilon)
            results.append([own_qkv, pool[:, :-1], own_residual, normed, kernels.gate(both)])
        for got, wanted in zip(*results, strict=True):
            compare(got, wanted)

    def int4(self) -> None:
        from agentspec.engine.gpu.int4_matmul import multiply

        layer = self._weights.layers[0]
        for linear in (layer.qkv, layer.attention_out, layer.gated, layer.mlp_out):
            plain = cast(GpuInt4Matrix, linear.weight)
            x = self._random(_INT4_ROWS, plain.inputs)
            for matrix in (plain, replace(plain, offsets=plain.scales.flip(2))):
                wanted = multiply_on_torch(x.float(), matrix)
                compare(multiply(x, matrix), wanted)
                compare(multiply(x[:1], matrix), wanted[:1])

    def graphs(self) -> None:
        if self.problems["attention"]:
            raise FastPathMismatchError("they need Triton attention")
        if self._device.type != "cuda":
            raise FastPathMismatchError("they need an NVIDIA card")
        model = GpuModel(
            self._weights,
            _CAPACITY,
            triton_attention=True,
            fused=not self.problems["fused"],
            triton_int4=not self.problems["int4"],
        )
        model.pool.normal_(generator=self._generator)
        CudaGraphPasses(model, CudaGraphCapture())

    def sampling(self) -> None:
        samplers = [
            TokenSampler(logprobs=3),
            TokenSampler(1, seed=1),
            TokenSampler(0.7, top_p=0.9, seed=2, logit_bias={1: 30}),
            TokenSampler(1, top_k=20, seed=3, frequency_penalty=2, banned_first=(0,)),
        ]
        requests = [SamplingRequest(np.array([2], np.int32), 3, sampler, 9, no_ints(), [4, 5]) for sampler in samplers]
        # Widely spread, so that no draw falls within rounding of the border between two tokens.
        logits = 8 * torch.randn(
            4 * len(requests), self._geometry.vocabulary, device=self._device, generator=self._generator
        )
        for got, request, rows in zip(
            DeviceSampling(logits, requests).answers(), requests, logits.split(4), strict=True
        ):
            wanted = sample_on_host(request, rows.cpu().numpy())
            for pick, right in zip(got.picks, wanted.picks, strict=True):
                if pick.token != right.token or abs((pick.logprob or 0) - (right.logprob or 0)) > 1e-3:
                    raise FastPathMismatchError("it picks other tokens than the host does")
            if not np.allclose(got.odds, wanted.odds, rtol=1e-3, atol=1e-30):
                raise FastPathMismatchError("it scores tokens otherwise than the host does")

    def host_cache(self) -> None:
        pool = self._model.pool
        slots = np.arange(2 * BLOCK, dtype=np.int32)
        blocks = PinnedKvBlocks(pool, 2 * BLOCK * pool[:, :, 0].nbytes)
        wanted = pool[:, :, :BLOCK].clone()
        blocks.save(0, slots[:BLOCK])
        pool.zero_()
        blocks.load(0, slots[BLOCK:], 0)
        compare(pool[:, :, BLOCK : 2 * BLOCK], wanted)

    def _random(self, *shape: int) -> torch.Tensor:
        return self._weights.embedding.new_empty(shape).normal_(generator=self._generator)


def _chunks(sizes: list[tuple[int, int]]) -> list[SequenceChunk]:
    ends = np.cumsum([rows + context for rows, context in sizes])
    slots = np.split(np.random.default_rng(0).permutation(_CAPACITY).astype(np.int32), ends)
    return [SequenceChunk(np.zeros(rows, np.int32), own, 0) for (rows, _), own in zip(sizes, slots, strict=False)]


def run(config: GpuSelfTestConfig, begin: Callable[[str], object] = str) -> Iterator[tuple[str, str | None]]:
    """Test each undecided path, and yield its name and its problem.

    It stops at an error, after which the device cannot be trusted.
    """
    device = torch.device(config.device)
    with using(device):
        tests = _GpuFastPathSelfTests(config)
        for test in (tests.attention, tests.fused, tests.int4, tests.graphs, tests.sampling, tests.host_cache):
            name = test.__name__
            if name in tests.problems:
                continue
            begin(name)
            try:
                test()
                wait_for(device)
                tests.problems[name] = None
            except (FastPathMismatchError, ImportError) as error:
                tests.problems[name] = problem_in(error)
            except Exception as error:
                yield name, problem_in(error)
                return
            yield name, tests.problems[name]


def problem_in(error: Exception) -> str:
    if isinstance(error, FastPathMismatchError):
        return str(error)
    # Triton's compiler gives its reason last, after the source.
    text = " ".join(str(error).split())
    if len(text) > 400:
        text = f"{text[:150]} ... {text[-250:]}"
    return f"{type(error).__name__}: {text}"


def _report(*fields: object) -> None:
    print(f"\n{MARK}{json.dumps(fields)}", flush=True)


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    given["geometry"] = ModelDimensions(**given["geometry"])
    for result in run(GpuSelfTestConfig(**given), _report):
        _report(*result)
