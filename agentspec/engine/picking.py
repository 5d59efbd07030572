"""What the engine wants of a pass's logits, so that a runner can answer where they are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from agentspec.engine.arrays import Floats, Ints, no_ints
from agentspec.engine.grammar import Grammar
from agentspec.engine.runners.base import ModelRunner, SequenceChunk
from agentspec.engine.sampler import SampledToken, TokenSampler


@dataclass(frozen=True, slots=True)
class SamplingRequest:
    """Of one span's output rows: the odds of given tokens in the first, and a pick from each of the rest."""

    scored: Ints
    picks: int
    sampler: TokenSampler = field(default_factory=TokenSampler)
    position: int = 0
    """Of the first pick."""
    written: Ints = field(default_factory=no_ints)
    draft: list[int] = field(default_factory=list)
    """As far as its first end token, after which no row is used."""
    grammar: Grammar | None = None
    prompted: Ints | None = None
    """The prompt's distinct tokens, if the sampler penalises them."""

    def written_before(self, row: int) -> Ints:
        return np.concatenate([self.written, np.array(self.draft[:row], np.int32)]) if row else self.written


class SamplingResult(NamedTuple):
    odds: list[float]
    """A scored token's probability, over that of the likeliest in its place."""
    picks: Iterator[SampledToken]
    """The next is valid once the last has proved to be the drafted token, and the grammar has been given it."""


Picker = Callable[[list[SequenceChunk], list[SamplingRequest]], list[SamplingResult]]
"""Runs a pass."""


def picker_of(runner: ModelRunner) -> Picker:
    """A runner may have an `answer` of its own."""
    return getattr(runner, "answer", None) or partial(answers_on_host, runner)


def answers_on_host(
    runner: ModelRunner, spans: list[SequenceChunk], asks: list[SamplingRequest]
) -> list[SamplingResult]:
    return list(map(answer_on_host, asks, runner.forward(spans)))


def answer_on_host(ask: SamplingRequest, rows: Floats) -> SamplingResult:
    odds = [float(np.exp(row[token] - row.max())) for token, row in zip(ask.scored, rows, strict=False)]
    picks = (
        ask.sampler.pick(row, ask.position + index, ask.written_before(index), ask.grammar, ask.prompted)
        for index, row in enumerate(rows[len(odds) :])
    )
    return SamplingResult(odds, picks)
