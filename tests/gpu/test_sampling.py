"""Picks on the device are the host's."""

import json

import numpy as np
import pytest
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from agentspec.engine.arrays import no_ints
from agentspec.engine.engine import Engine
from agentspec.engine.gpu.sampling import DeviceSampling
from agentspec.engine.grammar import GrammarMatcher
from agentspec.engine.picking import SamplingRequest, sample_on_host
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from tests.gpu.support import DEVICE, gpu_runner
from tests.support.models import Scripted, finish, prompt, written

SIZE, END = 203, 202


class Bytes:
    eos_token_id, bos_token_id, special_token_ids = END, None, ()
    tokens = (*(bytes([byte]) for byte in range(END)), b"\xffend")

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


def grammar(*patterns):
    tokenizer = LLTokenizer(TokenizerWrapper(Bytes()))
    return GrammarMatcher(*([LLMatcher(tokenizer, LLMatcher.grammar_from_regex(pattern))] for pattern in patterns))


def random_ask(chance):
    def one_of(*choices):
        return choices[chance.integers(len(choices))]

    sampler = TokenSampler(
        temperature=one_of(0, 1e-6, 0.3, 1, 2),
        top_p=one_of(1, 1, 0.9, 0),
        top_k=one_of(0, 0, 1, 20, 5000),
        seed=int(chance.integers(-9, 99)),
        presence_penalty=one_of(0, 1.5),
        frequency_penalty=one_of(0, -0.5),
        logit_bias=one_of({}, {3: 5, 4: -np.inf}),
        banned_first=one_of((), tuple(range(100))),
        logprobs=one_of(None, 0, 5),
        min_p=one_of(0, 0, 0.1, 1),
        repetition_penalty=one_of(1, 1, 0.5, 3),
    )
    picks, scored, so_far = one_of(0, 1, 6, 32), one_of(0, 0, 3), one_of(0, 20)
    tokens = chance.integers(0, 9, 60).astype(np.int32)
    prompted = np.arange(5, SIZE, 2, dtype=np.int32)
    return SamplingRequest(
        tokens[:scored], picks, sampler, 7, tokens[:so_far], tokens[20 : 19 + picks].tolist(), None, prompted
    )


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_requests_gets_the_hosts_answers(seed):
    chance = np.random.default_rng(seed)
    asks = [random_ask(chance) for _ in range(chance.choice([1, 3, 20]))]
    rows = [3 * chance.standard_normal((len(ask.scored) + ask.picks, SIZE), np.float32) for ask in asks]
    answers = DeviceSampling(torch.from_numpy(np.concatenate(rows)).to(DEVICE), asks).answers()
    for got, wanted in zip(answers, map(sample_on_host, asks, rows), strict=True):
        assert got.odds == pytest.approx(wanted.odds, rel=1e-4)
        for pick, right in zip(got.picks, wanted.picks, strict=True):
            assert (pick.token, pick.logprob) == (right.token, pytest.approx(right.logprob, abs=1e-4))
            assert dict(pick.alternatives) == pytest.approx(dict(right.alternatives), abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_drafted_reply_under_a_grammar_is_the_hosts(tiny, temperature):
    sampler = TokenSampler(temperature, seed=4, frequency_penalty=0.3, min_p=0.05, repetition_penalty=1.3)

    def sequence():
        made = Sequence(prompt(0, 9), sampler, 60, [END])
        made.grammar = grammar(r'\{"a": "[a-z]{20}", "b": [1-9]\}', r'\{"a": "[a-m]{4}"x')
        return made

    finish(Engine(gpu_runner(tiny[1], 256)), plain := sequence())
    drafts = [token if at % 6 else ord("z") for at, token in enumerate([*written(plain), 1, 1], 1)]
    drafter = Scripted(lambda one: drafts[len(written(one)) :])
    progress = finish(Engine(gpu_runner(tiny[1], 256, "sampling"), drafter), fast := sequence())

    assert written(fast) == written(plain)
    assert list(json.loads(bytes(written(fast)[:-1]))) == ["a", "b"]
    assert sum(step.accepted for step in progress) > 20


def test_a_row_of_nan_or_a_broken_grammar_fails_its_own_request_alone():
    broken = grammar("a")
    with pytest.raises(ValueError, match="cannot be followed"):
        broken.advance(0)
    logits = torch.eye(4, SIZE, device=DEVICE)
    logits[:2] = torch.nan
    samplers, grammars = (
        [TokenSampler(1), TokenSampler(1, top_p=0.5), TokenSampler(), TokenSampler()],
        [None, grammar("a"), broken, None],
    )
    asks = [
        SamplingRequest(no_ints(), 1, sampler, grammar=own) for sampler, own in zip(samplers, grammars, strict=True)
    ]
    *failed, sound = DeviceSampling(logits, asks).answers()
    for answer, error in zip(failed, [FloatingPointError, FloatingPointError, ValueError], strict=True):
        with pytest.raises(error):
            next(answer.picks)
    assert next(sound.picks).token == 3


def test_nothing_is_read_from_the_device_before_the_answers():
    """A tensor on the meta device has no values, so any read of one raises."""
    chance = np.random.default_rng(0)
    asks = [
        *(random_ask(chance) for _ in range(20)),
        SamplingRequest(no_ints(), 2, TokenSampler(1), draft=[97], grammar=grammar("a+")),
    ]
    picking = DeviceSampling(torch.empty(sum(len(ask.scored) + ask.picks for ask in asks), SIZE, device="meta"), asks)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        picking.answers()
