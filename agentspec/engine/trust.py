"""The check at load: a short prompt, in pieces and through the cache, must agree with transformers' forward pass."""

import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch

from agentspec.core.errors import DeviceLostError, SetupError
from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import ELSEWHERE, Checkpoint
from agentspec.engine.runners.base import ModelRunner, SequenceChunk

log = logging.getLogger(__name__)

_PIECES = ("a prompt", "the rest of a prompt", "single tokens", "the tokens after a rejected draft")
_ENDS = (0, 9, 16, 19, 24)
_COLUMNS = 1024
_MAX_ROUNDING_ERROR = 0.7
"""Half of the error between logits that have nothing to do with each other."""
_SCOPE = "the check at load"


def allowed_error(precision: str) -> float:
    """Return the limit for `check_runner`. In float32 only the order of sums differs; int8 costs under 0.1."""
    if precision == "int4":
        return _MAX_ROUNDING_ERROR
    return 0.01 if precision == "float32" else 0.3


def probe_tokens(checkpoint: Checkpoint) -> Ints:
    """Make a prompt of common tokens that repeats itself, so that what comes next depends on what came before."""
    size = checkpoint.vocabulary_size
    phrase = np.random.default_rng(0).integers(min(300, size // 2), min(2000, size), 7)
    return np.resize(phrase, _ENDS[-1]).astype(np.int32)


def sampled(logits: Floats) -> Floats:
    """Keep the logits of about a thousand tokens, spread over the vocabulary. They are what is compared."""
    return np.ascontiguousarray(logits[:, :: max(1, logits.shape[1] // _COLUMNS)])


def check_runner(checkpoint: Checkpoint, runner: ModelRunner, expected: Floats, allowed: float) -> None:
    """Refuse the model unless the runner's `sampled` logits for `probe_tokens` are these. It writes the first slots."""
    with refusing(checkpoint):
        actual = sampled(_in_pieces(runner, probe_tokens(checkpoint)))
    errors = _relative_errors(checkpoint, actual, expected)
    for piece, (start, end) in zip(_PIECES, pairwise(_ENDS), strict=True):
        # The median, since rounding may send one token to another expert.
        error = float(np.median(errors[start:end]))
        if not error <= allowed:
            raise SetupError(
                f"{checkpoint.name} ({checkpoint.config.model_type}) is refused, because the local engine disagrees "
                f"with transformers' own forward pass: its logits for {piece} are off by {error:.0%}. {ELSEWHERE}"
            )


def check_rounding(checkpoint: Checkpoint, rounded: Floats, original: Floats) -> None:
    """Refuse a model whose logits, in transformers' own forward pass, do not survive int8 weights."""
    error = float(np.median(_relative_errors(checkpoint, rounded, original)))
    if not error <= _MAX_ROUNDING_ERROR:
        raise SetupError(
            f"{checkpoint.name} ({checkpoint.config.model_type}) is refused in int8, because that puts its logits "
            f'off by {error:.0%}. Set precision = "float32".'
        )


def _relative_errors(checkpoint: Checkpoint, actual: Floats, expected: Floats) -> Floats:
    """Return each row's error, as a share of the spread of its logits. A shift of them all changes no probability."""
    if not np.isfinite(expected).all():
        raise SetupError(
            f"{checkpoint.name} gives logits that are not numbers, in transformers too. "
            'Its weights may be damaged, or it may need precision = "float32".'
        )
    errors: Floats = (actual - expected).std(axis=1) / np.maximum(expected.std(axis=1), 1e-6)
    log.debug("%s differs from transformers by %.2g", checkpoint.name, np.median(errors))
    return errors


@contextmanager
def refusing(checkpoint: Checkpoint) -> Iterator[None]:
    """Turn a failure inside the model's code into a refusal that names the model."""
    try:
        yield
    except (SetupError, DeviceLostError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SetupError(
            f"{checkpoint.name} ({checkpoint.config.model_type}) is refused, because it does not run on the local "
            f"engine ({cause_of(error)}). {ELSEWHERE}"
        ) from error


def cause_of(error: Exception) -> str:
    """Put one of transformers' errors on one line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300).rstrip(".")


def _in_pieces(runner: ModelRunner, tokens: Ints) -> Floats:
    """Run the tokens as the engine might: in chunks, then one by one, then past a draft that is rejected.

    Another sequence runs in between, which shows up a model that keeps state of its own.
    """
    slots = np.arange(len(tokens), dtype=np.int32)
    others = tokens[::-1].copy()

    def run(text: Ints, own_slots: Ints, start: int, end: int) -> Floats:
        return runner.forward([SequenceChunk(text[start:end], own_slots[:end], end - start, _SCOPE)])[0]

    _, first_chunk, prompt, steps, length = _ENDS
    logits = [run(tokens, slots, 0, first_chunk)]
    run(others, slots + length, 0, 3)
    logits.append(run(tokens, slots, first_chunk, prompt))
    logits += [run(tokens, slots, at, at + 1) for at in range(prompt, steps - 1)]
    drafted = np.concatenate([tokens[:steps], others[:3] // 2])
    logits.append(run(drafted, slots, steps - 1, len(drafted))[:1])
    logits.append(run(tokens, slots, steps, length))
    return np.concatenate(logits)
