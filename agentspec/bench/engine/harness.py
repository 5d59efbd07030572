"""An engine in this process, for what cannot be timed over HTTP."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.costs import measure_cost_model
from agentspec.engine.drafting.base import TokenDrafter
from agentspec.engine.engine import Engine, StepFailure, StepOutput
from agentspec.engine.grammar import GrammarMatcher
from agentspec.engine.picking import Picker, SamplingRequest, SamplingResult, picker_of
from agentspec.engine.runners.base import ModelRunner, SequenceChunk
from agentspec.engine.sampler import SampledToken, TokenSampler
from agentspec.engine.sequence import Sequence
from agentspec.engine.spill.blocks import BLOCK


@dataclass(frozen=True, slots=True)
class ScriptedSampler(TokenSampler):
    """In an EngineHarness, does a greedy sampler's work and then writes the token that `token_at` gives."""

    token_at: Callable[[int], int] = field(default=int)

    def pick(
        self,
        logits: Floats,
        position: int,
        written: Ints,
        grammar: GrammarMatcher | None = None,
        prompted: Ints | None = None,
    ) -> SampledToken:
        """Pick greedily and ignore the grammar, which follows the script and would refuse many of the model's picks."""
        return SampledToken(int(logits.argmax()))


def _pick_scripted(
    picker: Picker, chunks: list[SequenceChunk], requests: list[SamplingRequest]
) -> list[SamplingResult]:
    """Run the picker, and replace the picks of each ScriptedSampler with its script."""

    def scripted(request: SamplingRequest, picks: Iterator[SampledToken]) -> Iterator[SampledToken]:
        for position, pick in enumerate(picks, len(request.written)):
            if isinstance(request.sampler, ScriptedSampler):
                yield SampledToken(request.sampler.token_at(position))
            else:
                yield pick

    return [
        SamplingResult(odds, scripted(request, picks))
        for request, (odds, picks) in zip(requests, picker(chunks, requests), strict=True)
    ]


@dataclass(slots=True)
class DecodeTotals:
    seconds: float = 0
    steps: int = 0
    tokens: int = 0


class EngineHarness:
    def __init__(self, runner: ModelRunner, window: int) -> None:
        self.runner = runner
        self.curve = measure_cost_model(runner, window)
        self.restart(None)

    def restart(self, drafter: TokenDrafter | None) -> None:
        picker = partial(_pick_scripted, picker_of(self.runner))
        self.engine = Engine(self.runner, drafter, curve=self.curve, picker=picker)
        self.decoding = DecodeTotals()

    def step(self) -> list[StepOutput]:
        began = time.perf_counter()
        results = self.engine.step()
        self.decoding.seconds += time.perf_counter() - began
        self.decoding.steps += 1
        progress = []
        for result in results:
            if isinstance(result, StepFailure):
                raise result.error
            self.decoding.tokens += len(result.picks)
            progress.append(result)
        return progress

    def prefill(self, tokens: list[int], twin: "EngineHarness | None" = None) -> None:
        """Put these tokens in the prefix cache, untimed, both here and in the twin."""
        reader = Engine(self.runner, curve=self.curve)
        reader.memory = self.engine.memory
        reader.scheduler = self.engine.scheduler
        reader.add(Sequence(tokens, TokenSampler(), 1))
        while not reader.idle:
            reader.step()
        if twin is None:
            return
        source = self._allocate(tokens)
        copy = twin._allocate(tokens)
        for start in range(copy.computed, len(tokens), BLOCK):
            run = slice(start, min(start + BLOCK, len(tokens)))
            twin.runner.write_kv(copy.slots[run], self.runner.read_kv(source.slots[run]), 0)
        self._cache(source)
        twin._cache(copy)

    def fake_prefill(self, tokens: list[int]) -> None:
        """Put these tokens in the prefix cache, with KV that is only fit for timing: one block's, repeated."""
        sequence = self._allocate(tokens)
        self.runner.forward([SequenceChunk(sequence.tokens[:BLOCK], sequence.slots[: min(BLOCK, len(tokens))], 0)])
        block = self.runner.read_kv(sequence.slots[:BLOCK])
        for start in range(BLOCK, len(tokens), BLOCK):
            self.runner.write_kv(sequence.slots[start : min(start + BLOCK, len(tokens))], block, 0)
        self._cache(sequence)

    def forward_seconds(self, context: int, rows: int) -> float:
        """Time the bare forward passes for these rows, after a context whose slots have been filled."""
        slots = np.arange(context + rows, dtype=np.int32)
        tokens = np.zeros(rows, np.int32)
        began = time.perf_counter()
        for start in range(0, rows, self.runner.prefill_chunk):
            end = min(rows, start + self.runner.prefill_chunk)
            self.runner.forward([SequenceChunk(tokens[start:end], slots[: context + end], int(end == rows))])
        return time.perf_counter() - began

    def _allocate(self, tokens: list[int]) -> Sequence:
        sequence = Sequence([*tokens, 0], TokenSampler(), 1)
        self.engine.memory.attach(sequence)
        self.engine.memory.grow(sequence, len(tokens))
        return sequence

    def _cache(self, sequence: Sequence) -> None:
        sequence.computed = sequence.length - 1
        self.engine.memory.release(sequence)
