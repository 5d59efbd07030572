"""Measures what each precision costs in perplexity and in right tool calls, and what int4 gains in speed."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing
from functools import partial
from statistics import median

import numpy as np
import torch

from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.adapters.backends.local.planning import LocalModelPlan, plan_models
from agentspec.bench.calls import ToolCallBenchCase
from agentspec.bench.engine.client import logprob_after
from agentspec.bench.engine.context import EngineBenchContext
from agentspec.bench.engine.harness import EngineHarness
from agentspec.bench.engine.recordings import RecordedEpisode, tokens_of
from agentspec.bench.engine.rows import BenchResultRow, faster
from agentspec.core.backend import Backend
from agentspec.core.errors import SetupError
from agentspec.core.reply import collect
from agentspec.engine.plan import ModelLoadPlan, Precision
from agentspec.engine.runners.base import ModelRunner, SequenceChunk
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence

_TEXT_TOKENS = 1024
_CHUNK = 256
_CASES_AT_ONCE = 16
_STEP_CONTEXT = 500
_STEPS = 40

TextScorer = Callable[[list[int], int], float]
"""Gives the log probability of a text's tokens from an index on."""


def check_comparable(plan: ModelLoadPlan, measures: list[str]) -> None:
    """Refuse a measure that would compare a precision with itself, or with one that the model cannot run in."""
    if "int4-step" in measures and plan.runner == "general":
        raise SetupError(f"The measure int4-step needs a tuned runner, and {plan.why_general}.")
    for measure, other in (("int4-step", "int4"), ("calls", "float32"), ("perplexity", "float32")):
        if measure in measures and plan.precision == other:
            raise SetupError(
                f"The measure {measure} compares the model's precision with {other}, and that is {other} too. "
                "Choose another with --precision."
            )


def perplexity(context: EngineBenchContext, loader: LocalModelLoader) -> Iterator[BenchResultRow]:
    """Compare the model's own precision with float32, and int4 with float32 and with each peer."""
    texts = {
        file: [_ending_of(context, recording) for recording in recordings[: context.episodes]]
        for file, recordings in context.files.items()
    }

    def by_file(logprob: TextScorer) -> dict[str, float]:
        return {file: _perplexity_of(texts[file], logprob) for file in texts}

    def at(precision: Precision) -> dict[str, float]:
        return by_file(partial(_own_logprob, loader.runner(_planned(context, precision).plan)))

    precisions = [context.plan.precision]
    if context.plan.runner != "general" and "int4" not in precisions:
        precisions.append("int4")
    full = at("float32")
    for precision in precisions:
        rounded = at(precision)
        yield from _perplexity_rows(precision, rounded, "float32", full)
    for name, url in context.peers.items():
        yield from _perplexity_rows(precision, rounded, name, by_file(partial(_peer_logprob, context, url)))


def right_calls(context: EngineBenchContext, loader: LocalModelLoader) -> Iterator[BenchResultRow]:
    cases = context.cases
    ours, full = (
        asyncio.run(_met(loader.load(_planned(context, precision)), cases))
        for precision in (context.plan.precision, "float32")
    )
    differing = sum(one != other for one, other in zip(ours, full, strict=True))
    yield BenchResultRow(
        f"Right calls in {context.plan.precision}, of {len(cases)} cases",
        f"{sum(ours) / len(cases):.1%}",
        "float32",
        f"{sum(full) / len(cases):.1%}",
        f"{100 * (sum(ours) - sum(full)) / len(cases):+.1f} points; {differing} cases differ",
    )


def int4_step(context: EngineBenchContext, loader: LocalModelLoader) -> Iterator[BenchResultRow]:
    """Time one-token steps in int4 and in the model's own precision, in turns."""
    prompt = context.sample_tokens(min(_STEP_CONTEXT, context.plan.window // 2))
    steps = context.scaled(_STEPS)
    harnesses = []
    for plan in (_planned(context, "int4").plan, context.plan):
        harness = EngineHarness(loader.runner(plan), plan.window)
        harness.fake_prefill(prompt)
        harness.engine.add(Sequence([*prompt, 0], TokenSampler(), steps))
        harnesses.append(harness)
    rounds = [[_step_seconds(harness) for harness in harnesses] for _ in range(steps)]
    narrow, wide = map(median, zip(*rounds, strict=True))
    yield faster(f"One-token step in int4, after {len(prompt):,} tokens", narrow, context.plan.precision, wide)


def logprobs_of(runner: ModelRunner, tokens: list[int]) -> list[float]:
    """Return the log probability of each token but the first."""
    text = np.array(tokens, np.int32)
    slots = np.arange(len(tokens), dtype=np.int32)
    logprobs: list[float] = []
    for start in range(0, len(tokens) - 1, _CHUNK):
        end = min(start + _CHUNK, len(tokens) - 1)
        (logits,) = runner.forward([SequenceChunk(text[start:end], slots[:end], end - start)])
        by_token = torch.from_numpy(logits).log_softmax(-1)
        logprobs += by_token[range(end - start), tokens[start + 1 : end + 1]].tolist()
    return logprobs


def _planned(context: EngineBenchContext, precision: Precision) -> LocalModelPlan:
    settings = context.planned.settings.model_copy(update={"precision": precision, "draft_model": None})
    return plan_models({"": settings})[""]


def _ending_of(context: EngineBenchContext, recording: RecordedEpisode) -> list[int]:
    """Return the end of an episode, after the token that prompts open with. Episodes' beginnings are all alike."""
    vocabulary = context.prompt_builder.vocabulary
    text = "\n".join(message["content"] for message in recording.flat)
    count = min(context.scaled(_TEXT_TOKENS), context.plan.window // 2)
    ending = context.decode(vocabulary.encode_within(text)[-count:])
    opening = tokens_of({"messages": [{"role": "user", "content": "Hello"}]}, context.prompt_builder)[0]
    return vocabulary.encode(vocabulary.spelling(opening).decode(errors="ignore") + ending)


def _own_logprob(runner: ModelRunner, tokens: list[int], start: int) -> float:
    return sum(logprobs_of(runner, tokens)[start - 1 :])


def _peer_logprob(context: EngineBenchContext, url: str, tokens: list[int], start: int) -> float:
    spellings = list(map(context.prompt_builder.vocabulary.spelling, tokens))
    before = b"".join(spellings[:start]).decode(errors="ignore")
    return logprob_after(url, context.model, before, b"".join(spellings).decode(errors="ignore"))


def _perplexity_of(texts: list[list[int]], logprob: TextScorer) -> float:
    """Score the later three quarters of each text. The first is their context."""
    total = sum(logprob(tokens, len(tokens) // 4) for tokens in texts)
    return math.exp(-total / sum(len(tokens) - len(tokens) // 4 for tokens in texts))


def _perplexity_rows(
    precision: str, ours: dict[str, float], peer: str, theirs: dict[str, float]
) -> Iterator[BenchResultRow]:
    for file in ours:
        change = f"{ours[file] / theirs[file] - 1:+.2%}"
        yield BenchResultRow(
            f"Perplexity in {precision}, {file}", f"{ours[file]:.4f}", peer, f"{theirs[file]:.4f}", change
        )


async def _met(backend: Backend, cases: list[ToolCallBenchCase]) -> list[bool]:
    places = asyncio.Semaphore(_CASES_AT_ONCE)

    async def is_met(case: ToolCallBenchCase) -> bool:
        async with places:
            return case.is_met_by(await collect(backend.stream(case.request)))

    async with aclosing(backend):
        return await asyncio.gather(*map(is_met, cases))


def _step_seconds(harness: EngineHarness) -> float:
    time.sleep(0.002)  # the other harness's threads spin for a moment
    began = time.perf_counter()
    harness.step()
    return time.perf_counter() - began
