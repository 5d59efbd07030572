"""Describes what the engine wants from a pass's logits, so that a runner can sample on the device that holds them."""

import math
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
    picking = _largest_of_rows if request.sampler.takes_largest else _sampled_from_rows
    return SamplingResult(odds, picking(request, rows[len(odds) :]))


def _sampled_from_rows(request: SamplingRequest, rows: Floats) -> Iterator[SampledToken]:
    for index, row in enumerate(rows):
        yield _pick(request, index, row)


def _largest_of_rows(request: SamplingRequest, rows: Floats) -> Iterator[SampledToken]:
    """Yield the sampler's picks, but take in bulk those that are simply a row's largest logit and the drafted token."""
    tokens = rows.argmax(1).tolist()
    plain = 0
    for token, drafted in zip(tokens, request.draft, strict=False):
        if token != drafted or not math.isfinite(rows.item(plain, token)):
            break
        plain += 1
    if plain and request.grammar and not request.grammar.allows(tokens[:plain]):
        plain = 0
    if plain and not len(request.written) and tokens[0] in request.sampler.banned_first:
        plain = 0
    yield from map(SampledToken, tokens[:plain])
    for index in range(plain, len(rows)):
        yield _pick(request, index, rows[index])


def _pick(request: SamplingRequest, index: int, row: Floats) -> SampledToken:
    written = request.written_before(index)
    return request.sampler.pick(row, request.position + index, written, request.grammar, request.prompted)
