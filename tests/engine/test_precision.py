import inspect
import textwrap

import pytest

from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.engine.hub import fetch_weights, find_checkpoint
from tests.perplexity import perplexities
from tests.support.models import SMALL_MODEL


def test_int8_keeps_a_real_models_perplexity():
    checkpoint = find_checkpoint(SMALL_MODEL)
    fetch_weights(checkpoint)
    text = PromptBuilder(checkpoint).vocabulary.encode(inspect.getsource(textwrap))[:1024]
    full, packed = perplexities(checkpoint, [text])
    assert full < 30
    assert packed == pytest.approx(full, rel=0.02)
    assert packed != full
