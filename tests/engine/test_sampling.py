from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from agentspec.engine.arrays import no_ints
from agentspec.engine.engine import Engine
from agentspec.engine.picking import SamplingRequest, sample_on_host
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from tests.support.models import controller, finish, written

CHANCES = np.array([0.1, 0.5, 0.15, 0.25])
LOGITS = np.log(CHANCES).astype(np.float32) + 7


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1, "top_p": 0.7}, CHANCES * [0, 1, 0, 1]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, CHANCES * [0, 1, 1, 1]),
        ({"temperature": 1, "min_p": 0.4}, CHANCES * [0, 1, 0, 1]),
        ({"temperature": 2, "min_p": 0.5}, CHANCES**0.5 * [0, 1, 1, 1]),
        ({"temperature": 1, "min_p": 0.4, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"temperature": 2, "min_p": 1, "top_k": 3}, [0, 1, 0, 0]),
        ({"temperature": 1, "logit_bias": {1: -100}}, CHANCES * [1, 0, 1, 1]),
    ],
)
def test_picks_follow_the_distribution(options, weights):
    picks = [TokenSampler(seed=-5, **options).pick(LOGITS, position, no_ints()).token for position in range(4000)]
    np.testing.assert_allclose(np.bincount(picks, minlength=4) / 4000, weights / np.sum(weights), atol=0.025)


def test_a_wide_nucleus_is_not_cut_short():
    logits = np.linspace(0.001, 0, 2000, dtype=np.float32)
    picks = [TokenSampler(1, top_p=0.5).pick(logits, position, no_ints()).token for position in range(300)]
    assert 900 < max(picks) <= 1000


def test_penalties_count_the_reply_so_far():
    twice = np.array([1, 1], np.int32)
    assert TokenSampler(presence_penalty=0.5).pick(LOGITS, 0, twice).token == 1
    assert TokenSampler(frequency_penalty=0.5).pick(LOGITS, 0, twice).token == 3


@pytest.mark.parametrize("penalty", [0.7, 1.3, 2])
@pytest.mark.parametrize("offset", [-9, 0, 9])
def test_the_repetition_penalty_is_that_of_transformers(penalty, offset):
    chance = np.random.default_rng(0)
    for _ in range(50):
        logits = chance.standard_normal(12, np.float32) + offset
        tokens = chance.integers(0, 12, 10).astype(np.int32)
        wanted = RepetitionPenaltyLogitsProcessor(float(penalty))(
            torch.tensor(tokens[None], dtype=torch.long), torch.tensor(logits[None])
        )
        pick = TokenSampler(repetition_penalty=penalty).pick(logits, 0, tokens[5:], prompted=tokens[:5])
        assert pick.token == wanted.argmax()


def test_logprobs_are_the_models_own():
    pick = TokenSampler(temperature=0.01, logprobs=2).pick(LOGITS, 0, no_ints())
    assert (pick.token, pick.logprob) == (1, pytest.approx(np.log(0.5)))
    assert dict(pick.alternatives) == pytest.approx({1: np.log(0.5), 3: np.log(0.25)})


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(FloatingPointError):
        TokenSampler().pick(np.array([0, np.nan], np.float32), 0, no_ints())


@pytest.mark.parametrize("options", [{}, {"banned_first": (1,)}, {"logit_bias": {3: 9}}, {"presence_penalty": 9}])
@pytest.mark.parametrize("draft", [[], [1, 1, 1], [1, 2, 1]])
def test_the_picks_for_a_draft_are_those_of_each_row_alone(options, draft):
    request = SamplingRequest(no_ints(), len(draft) + 1, TokenSampler(**options), draft=draft)
    alone = [request.sampler.pick(LOGITS, row, request.written_before(row)) for row in range(request.picks)]
    assert list(sample_on_host(request, np.tile(LOGITS, (request.picks, 1))).picks) == alone


def test_a_drafted_token_whose_logit_is_not_a_number_is_an_error():
    rows = np.array([[0, np.nan], [0, 1]], np.float32)
    with pytest.raises(FloatingPointError):
        next(sample_on_host(SamplingRequest(no_ints(), 2, draft=[1]), rows).picks)


class MarkovRunner:
    capacity, prefill_chunk = 4000, 1000
    transitions = np.array([[0.3, 0.7], [0.6, 0.4]])

    def forward(self, spans):
        return [np.log(self.transitions[span.tokens[len(span.tokens) - span.outputs :]], dtype="f") for span in spans]


def test_drafting_keeps_the_distribution_of_whole_replies():
    sequences = [Sequence([0, 1] * 4, TokenSampler(1, seed=seed), 3) for seed in range(3000)]
    progress = finish(Engine(MarkovRunner(), controller(row=0.001)), *sequences)
    assert sum(step.accepted for step in progress) > 2000
    counts = Counter(tuple(written(sequence)) for sequence in sequences)
    for reply in product([0, 1], repeat=3):
        chance = MarkovRunner.transitions[[1, *reply[:2]], reply].prod()
        assert counts[reply] / 3000 == pytest.approx(chance, abs=0.025)
