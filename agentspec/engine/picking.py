"""Describes what the engine wants from a pass's logits, so that a runner can sample on the device that holds them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from agentspec.engine.arrays import Floats, Ints, no_ints
from agentspec.engine.grammar import GrammarMatcher
from agentspec.engine.runners.base import ModelRunner, SequenceChunk
from agentspec.engine.sampler import SampledToken, TokenSampler


@dataclass(frozen=True, slots=True)
class SamplingRequest:
    """What to do with one chunk's output rows: score given tokens in the first, and sample from the rest."""

    scored: Ints
    picks: int
    sampler: TokenSampler = field(default_factory=TokenSampler)
    position: int = 0
    """The position of the first pick in the sequence."""
    written: Ints = field(default_factory=no_ints)
    draft: list[int] = field(default_factory=list)
    """The draft up to its first end token, after which no row is used."""
    grammar: GrammarMatcher | None = None
    prompted: Ints | None = None
    """The prompt's distinct tokens, if the sampler penalises them."""

    def written_before(self, row: int) -> Ints:
        """Return the reply as it stands before this row, if the draft is accepted that far."""
        if not row:
            return self.written
        return np.concatenate([self.written, np.array(self.draft[:row], np.int32)])


class SamplingResult(NamedTuple):
    odds: list[float]
    """A scored token's probability, over that of the likeliest in its place."""
    picks: Iterator[SampledToken]
    """A pick is valid only once the one before has proved to be the drafted token, and the grammar has taken that."""


Picker = Callable[[list[SequenceChunk], list[SamplingRequest]], list[SamplingResult]]
"""Runs a pass, and samples from its logits."""


def picker_of(runner: ModelRunner) -> Picker:
    """Return the runner's own `answer` method if it has one, or else a picker that samples on the host."""
    return getattr(runner, "answer", None) or partial(answers_on_host, runner)


def answers_on_host(
    runner: ModelRunner, chunks: list[SequenceChunk], requests: list[SamplingRequest]
) -> list[SamplingResult]:
    return list(map(sample_on_host, requests, runner.forward(chunks)))


def sample_on_host(request: SamplingRequest, rows: Floats) -> SamplingResult:
    odds = [float(np.exp(row[token] - row.max())) for token, row in zip(request.scored, rows, strict=False)]
    picks = (
        request.sampler.pick(
            row, request.position + index, request.written_before(index), request.grammar, request.prompted
        )
        for index, row in enumerate(rows[len(odds) :])
    )
    return SamplingResult(odds, picks)
