import inspect
import textwrap

import numpy as np
import pytest
import torch

from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.bench.engine.precision import logprobs_of
from agentspec.engine.hub import fetch_weights, find_checkpoint
from agentspec.engine.reference import logits_from_disk
from tests.support.models import SMALL_MODEL, tuned_runner


def test_int8_keeps_a_real_models_perplexity_and_int4_most_of_it():
    checkpoint = find_checkpoint(SMALL_MODEL)
    fetch_weights(checkpoint)
    text = PromptBuilder(checkpoint).vocabulary.encode(inspect.getsource(textwrap))[:768]
    logits = torch.from_numpy(logits_from_disk(checkpoint, np.int32(text[:-1])))
    full = float(torch.nn.functional.cross_entropy(logits, torch.tensor(text[1:])).exp())
    int8, int4 = (
        np.exp(-np.mean(logprobs_of(tuned_runner(checkpoint, len(text), precision=precision), text)))
        for precision in ("int8", "int4")
    )
    assert full < 30
    assert int8 == pytest.approx(full, rel=0.02)
    assert full * 1.02 < int4 < full * 1.35
