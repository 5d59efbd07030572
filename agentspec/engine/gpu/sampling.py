"""The sampler's work on the device, for all rows of a pass, so that no logits go to the host.

Each row is picked as if the draft before it were accepted, since otherwise it is never used. The host works out
penalties and grammar masks while the device is still running the pass.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.gpu.transfer import upload, wait_for
from agentspec.engine.picking import SamplingRequest, SamplingResult
from agentspec.engine.sampler import NOT_FINITE, SampledToken, TokenSampler

_ROWS_AT_ONCE = 128
"""Sorting a row takes about 40 bytes for each token of the vocabulary."""


class _TokenSamplingInputs(NamedTuple):
    at: int
    sampler: TokenSampler
    uniforms: tuple[float, float]
    repeats: Ints | None
    adjustments: tuple[Ints, Floats] | None
    allowed: NDArray[np.bool_] | None


class DeviceSampling:
    """Samples all rows of a pass on the device. Creating it only launches the work, and `answers` waits for it."""

    def __init__(self, logits: torch.Tensor, requests: list[SamplingRequest]) -> None:
        self._requests = requests
        self._device = logits.device
        self._alternatives = min(
            logits.shape[1], max((request.sampler.logprobs or 0 for request in requests), default=0)
        )
        self._rows: list[list[_TokenSamplingInputs] | ValueError] = []
        self._results: list[torch.Tensor] = []
        at = 0
        for request in requests:
            if len(request.scored):
                self._results.append(_odds(logits[at : at + len(request.scored)], request.scored))
            try:
                self._rows.append(_rows(request, at + len(request.scored)))
            except ValueError as error:  # its grammar failed, which is no reason for the others to
                self._rows.append(error)
            at += len(request.scored) + request.picks
        rows = [row for own in self._rows if isinstance(own, list) for row in own]
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            self._results.append(_picked(logits, rows[first : first + _ROWS_AT_ONCE], self._alternatives).flatten())

    def answers(self) -> list[SamplingResult]:
        if self._results:
            numbers = torch.cat(self._results).cpu().numpy()
        else:
            wait_for(self._device)
            numbers = np.empty(0)
        *odds, rest = np.split(numbers, np.cumsum([len(request.scored) for request in self._requests]))
        counts = [len(own) if isinstance(own, list) else 0 for own in self._rows]
        picked = np.split(rest.reshape(-1, 3 + 2 * self._alternatives), np.cumsum(counts)[:-1])
        return [
            SamplingResult(own_odds.tolist(), _picks(request.sampler, rows, lines))
            for request, rows, own_odds, lines in zip(self._requests, self._rows, odds, picked, strict=True)
        ]


def _rows(request: SamplingRequest, first: int) -> list[_TokenSamplingInputs]:
    sampler = request.sampler
    masks = []
    if request.grammar and request.picks:
        masks = request.grammar.along(request.draft)
    return [
        _TokenSamplingInputs(
            first + index,
            sampler,
            (0, 0) if sampler.greedy else sampler.uniforms(request.position + index),
            sampler.repeats(request.written_before(index), request.prompted),
            sampler.adjustments(request.written_before(index)),
            masks[index] if index < len(masks) else None,
        )
        for index in range(request.picks)
    ]


def _picks(
    sampler: TokenSampler, rows: list[_TokenSamplingInputs] | ValueError, lines: NDArray[np.float64]
) -> Iterator[SampledToken]:
    if isinstance(rows, ValueError):
        raise rows
    for token, best, logprob, *others in lines.tolist():
        if not np.isfinite(best):
            raise FloatingPointError(NOT_FINITE)
        if sampler.logprobs is None:
            yield SampledToken(int(token))
        else:
            alternatives = zip(map(int, others[: len(others) // 2]), others[len(others) // 2 :], strict=True)
            yield SampledToken(int(token), logprob, tuple(alternatives)[: sampler.logprobs])


def _odds(logits: torch.Tensor, tokens: Ints) -> torch.Tensor:
    own = logits.gather(1, upload(tokens.astype(np.int64), logits.device)[:, None])[:, 0]
    return (own.double() - logits.amax(1)).exp()


def _picked(all_logits: torch.Tensor, rows: list[_TokenSamplingInputs], alternatives: int) -> torch.Tensor:
    """Return for each row: the token, the best score, the token's logprob, the likeliest tokens, and their logprobs."""
    device = all_logits.device
    logits = all_logits.index_select(0, upload(np.array([row.at for row in rows]), device)).float()
    scores = _adjusted(_with_repeats_penalised(logits, rows), rows)
    token, best = _choose(scores, rows, attempt=0)
    constrained = [index for index, row in enumerate(rows) if row.allowed is not None]
    if constrained:
        allowed = upload(np.stack([row.allowed for row in rows if row.allowed is not None]), device)
        at = upload(np.array(constrained), device)
        fitting = scores.index_select(0, at).masked_fill(~allowed, -torch.inf)
        second, second_best = _choose(fitting, [rows[index] for index in constrained], attempt=1)
        first = token.index_select(0, at)
        first_best = best.index_select(0, at)
        keeps_first = allowed.gather(1, first) | ~first_best.isfinite()
        token = token.index_copy(0, at, torch.where(keeps_first, first, second))
        best = best.index_copy(0, at, torch.where(keeps_first, first_best, second_best))
    columns = [token, best]
    if any(row.sampler.logprobs is not None for row in rows):
        logprobs = logits.log_softmax(1)
        columns += [logprobs.gather(1, token), *reversed(logprobs.topk(alternatives))]
    else:
        columns.append(best.new_zeros(len(rows), 1 + 2 * alternatives))
    return torch.cat([column.double() for column in columns], 1)


def _with_repeats_penalised(logits: torch.Tensor, rows: list[_TokenSamplingInputs]) -> torch.Tensor:
    places = [
        row.repeats.astype(np.int64) + index * logits.shape[1]
        for index, row in enumerate(rows)
        if row.repeats is not None
    ]
    if not places:
        return logits
    repeated = torch.zeros(logits.numel(), dtype=torch.bool, device=logits.device)
    repeated.index_fill_(0, upload(np.concatenate(places), logits.device), True)
    penalties = upload(np.array([[row.sampler.repetition_penalty] for row in rows], np.float32), logits.device)
    penalised = torch.where(logits > 0, logits / penalties, logits * penalties)
    return torch.where(repeated.view_as(logits), penalised, logits)


def _adjusted(logits: torch.Tensor, rows: list[_TokenSamplingInputs]) -> torch.Tensor:
    adjusted = {index: row.adjustments for index, row in enumerate(rows) if row.adjustments}
    if not adjusted:
        return logits
    places = np.concatenate([tokens.astype(np.int64) + at * logits.shape[1] for at, (tokens, _) in adjusted.items()])
    changes = np.concatenate([changes for _, changes in adjusted.values()])
    return logits.flatten().index_add(0, upload(places, logits.device), upload(changes, logits.device)).view_as(logits)


def _choose(scores: torch.Tensor, rows: list[_TokenSamplingInputs], attempt: int) -> tuple[torch.Tensor, torch.Tensor]:
    best, token = scores.max(1, keepdim=True)
    drawing = [row.sampler for row in rows if not row.sampler.greedy]
    if not drawing:
        return token, best
    size = scores.shape[1]
    settings = []
    for _, sampler, uniforms, *_ in rows:
        kept = min(sampler.top_k or size, size)
        settings.append(
            (sampler.greedy, sampler.truncates, sampler.temperature or 1, sampler.top_p, kept, uniforms[attempt])
        )
    greedy, truncates, temperature, top_p, top_k, uniform = upload(np.array(settings, float), scores.device).split(1, 1)
    weights = ((scores - best) / temperature.float()).exp()
    if any(sampler.min_p for sampler in drawing):
        min_p = upload(np.array([[row.sampler.min_p] for row in rows], np.float32), scores.device)
        weights = weights.masked_fill(weights < min_p, 0)
    if not all(sampler.truncates for sampler in drawing):
        cumulative = weights.cumsum(1, dtype=torch.float64)
        token = torch.where(greedy > 0, token, _first_above(cumulative, uniform * cumulative[:, -1:]))
    if any(sampler.truncates for sampler in drawing):
        ranked, order = weights.sort(dim=1, descending=True, stable=True)
        cumulative = ranked.cumsum(1, dtype=torch.float64)
        wanted = top_p * cumulative.gather(1, top_k.long() - 1)
        last = torch.searchsorted(cumulative, wanted).clamp(max=size - 1)
        drawn = order.gather(1, _first_above(cumulative, uniform * cumulative.gather(1, last)))
        token = torch.where((greedy == 0) & (truncates > 0), drawn, token)
    return token, best


def _first_above(cumulative: torch.Tensor, point: torch.Tensor) -> torch.Tensor:
    """Return each row's first index whose value is above `point`.

    It is in range even for a row of NaN: an index out of range would take down the whole device.
    """
    return torch.searchsorted(cumulative, point, right=True).clamp(max=cumulative.shape[1] - 1)
