"""`agentspec bench gpu`: the GPU runner, by default on random weights, so that it needs no network."""

import gc
import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from agentspec.bench.engine.harness import EngineHarness, ScriptedSampler
from agentspec.bench.engine.rows import BenchResultRow, as_long, faster, report
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json
from agentspec.engine import devices
from agentspec.engine.arrays import no_ints
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.drafting.controller import DraftController, lookups
from agentspec.engine.gpu.transfer import wait_for
from agentspec.engine.gpu.weights import random_weights
from agentspec.engine.hub import fetch_weights, find_checkpoint
from agentspec.engine.loading import load_runner
from agentspec.engine.picking import SamplingRequest, picker_of
from agentspec.engine.plan import ModelLoadPlan, Precision, make_plan
from agentspec.engine.runners.base import ModelRunner, SequenceChunk
from agentspec.engine.runners.gpu import GpuRunner
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence

SHAPE_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
_READ_BYTES = 1 << 30
"""Far more than a card's caches hold."""
_WORD = re.compile(r" ?[^\W\d_]+|\d{1,3}| ?(?:[^\w\s]|_)+\n*|\s+")

TokenizedTurn = tuple[list[int], list[int]]


@dataclass(frozen=True, slots=True)
class GpuBenchSizes:
    context: int = 4000
    rounds: int = 60
    compared_tokens: int = 1024
    turns: int | None = None


def measure_gpu(
    files: dict[str, list[list[Json]]], model: str | None, turns: int | None = None, precision: Precision = "auto"
) -> None:
    """Run the GPU measures and print their table.

    `files` holds the messages of each file's episodes, with tools and calls written into their text.
    """
    device, why = devices.choose_device("auto")
    if device.type != "cuda":
        raise SetupError(f"This benchmark needs an NVIDIA card, and {why}. For a CPU, use `agentspec bench engine`.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPE_8B))
        checkpoint = find_checkpoint(model) if model else Checkpoint.open("a model of 8B shape", Path(folder))
        plan = make_plan(checkpoint, str(device), precision)
        if model:
            fetch_weights(checkpoint)
        title = f"{model or 'Random weights of 8B shape'}, {plan.precision} on {devices.described(device)}"
        report(title, measured(plan, files, GpuBenchSizes(turns=turns), trained=bool(model)))


def measured(
    plan: ModelLoadPlan, files: dict[str, list[list[Json]]], sizes: GpuBenchSizes, *, trained: bool
) -> Iterator[BenchResultRow]:
    plan = replace(plan, capacity=min(plan.capacity, 2 * min(plan.window, 16_384)))
    encode = _encoder(plan.checkpoint)
    read_seconds = _read_seconds(plan)
    turns = {
        name: [turn for messages in episodes for turn in islice(_turns(messages, encode, plan.window), sizes.turns)]
        for name, episodes in files.items()
    }
    turns = {name: file_turns for name, file_turns in turns.items() if file_turns}
    # One after the other, since a card may not hold both.
    peers = _generate_seconds(plan, turns) if turns else {}
    gc.collect()
    torch.cuda.empty_cache()

    runner = load_runner(plan) if trained else _random_runner(plan)
    harness = EngineHarness(runner, plan.window)
    yield BenchResultRow("Paths", runner.description, "", "", "")
    yield from _steps(harness, plan, sizes, read_seconds)
    for name, file_turns in turns.items():
        yield from _following(harness, name, file_turns, peers[name])
    if not turns:
        yield BenchResultRow("Following recorded replies", "needs episodes that fit the context window", "", "", "")
    prompt = next(iter(turns.values()))[0][0] if turns else encode("Once upon a time")
    yield from _flips(runner, prompt[-plan.window // 2 :], min(sizes.compared_tokens, plan.window // 2))


def _random_runner(plan: ModelLoadPlan) -> ModelRunner:
    paths = plan.check_paths()
    checkpoint = plan.checkpoint
    weights = random_weights(
        plan.geometry, checkpoint.context_window, plan.device, plan.gpu_dtype, int4=plan.precision == "int4"
    )
    return GpuRunner(weights, plan.capacity, paths, lambda: "random")


def _encoder(checkpoint: Checkpoint) -> Callable[[str], list[int]]:
    """Return a function that encodes text.

    Without a tokenizer, each word, short number and run of punctuation is a token.
    """
    path = checkpoint.folder / "tokenizer.json"
    if path.exists():
        tokenizer = Tokenizer.from_file(str(path))
        return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)
    known: dict[str, int] = {}
    return lambda text: [
        known.setdefault(word, len(known)) % checkpoint.vocabulary_size for word in _WORD.findall(text)
    ]


def _turns(messages: list[Json], encode: Callable[[str], list[int]], window: int) -> Iterator[TokenizedTurn]:
    history: list[int] = []
    for message in messages:
        history = history + encode(f"<{message['role']}>\n")
        content = encode(f"{message['content']}</>\n")
        if len(history) + len(content) > window:
            return
        if message["role"] == "assistant" and len(content) > 1:
            yield history, content
        history = history + content


def _read_seconds(plan: ModelLoadPlan) -> float:
    """Return the time to read the weights of one step, at the best rate at which torch sums a buffer."""
    buffer = torch.ones(min(_READ_BYTES, plan.step_bytes) // 4, device=plan.device)
    times = []
    for _ in range(5):
        wait_for(plan.device)
        began = time.perf_counter()
        for _ in range(20):
            buffer.sum()
        wait_for(plan.device)
        times.append((time.perf_counter() - began) / 20)
    return min(times) * plan.step_bytes / buffer.nbytes


def _steps(
    harness: EngineHarness, plan: ModelLoadPlan, sizes: GpuBenchSizes, read_seconds: float
) -> Iterator[BenchResultRow]:
    context = min(sizes.context, plan.window // 2)
    picker = picker_of(harness.runner)
    prompt = [position % plan.checkpoint.vocabulary_size for position in range(context)]
    harness.fake_prefill(prompt)
    harness.engine.add(Sequence([*prompt, 0], TokenSampler(), sizes.rounds))

    def seconds(work: Callable[[], object]) -> float:
        stamps = [time.perf_counter()]
        for _ in range(sizes.rounds):
            work()
            stamps.append(time.perf_counter())
        return float(median(np.diff(stamps)))

    def verifying(rows: int) -> float:
        chunks = [SequenceChunk(np.zeros(rows, np.int32), np.arange(context + rows, dtype=np.int32), rows)]
        return seconds(lambda: picker(chunks, [SamplingRequest(no_ints(), rows)]))

    weights = f"reading {plan.step_bytes / 1e9:.1f} GB of weights"
    yield as_long(f"One-token step after {context:,} tokens", seconds(harness.step), weights, read_seconds)
    one_row = verifying(1)
    for rows in (8, 32):
        yield as_long(f"A pass of {rows} rows there", verifying(rows), "a pass of 1 row", one_row)


def _following(harness: EngineHarness, name: str, turns: list[TokenizedTurn], peer: float) -> Iterator[BenchResultRow]:
    """Time the decoding of recorded replies.

    Both sides are given each reply's first token with its prompt, which is not timed.
    """
    harness.restart(DraftController(harness.curve, lookups()))
    earlier = no_ints()
    for prompt, reply in turns:
        harness.prefill(prompt)
        sequence = Sequence(prompt + reply[:1], ScriptedSampler(token_at=reply[1:].__getitem__), len(reply) - 1)
        harness.engine.add(sequence)
        sequence.earlier_replies = earlier
        while not harness.engine.idle:
            harness.step()
        earlier = np.concatenate([earlier, np.array(reply, np.int32)])
    ours = harness.decoding
    note = f", {ours.tokens:,} tokens, {ours.tokens / ours.steps:.2f} a step"
    yield faster(f"Decoding, following {name}", ours.seconds, "transformers' generate", peer, (note, ""))


def _generate_seconds(plan: ModelLoadPlan, files: dict[str, list[TokenizedTurn]]) -> dict[str, float]:
    """Time transformers' generate on each file's turns.

    It always runs on random weights: with the picks forced, their values change nothing. Beside int4 it runs in
    16 bits.
    """
    with plan.device:
        model: Any = AutoModelForCausalLM.from_config(plan.checkpoint.config, dtype=plan.gpu_dtype)
    model.eval().generation_config.update(eos_token_id=None, pad_token_id=0)

    def follow(prompt: list[int], reply: list[int]) -> float:
        began = 0.0

        def force(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            nonlocal began
            if tokens.shape[1] == len(prompt):
                wait_for(plan.device)
                began = time.perf_counter()
            scores[:, reply[tokens.shape[1] - len(prompt)]].fill_(torch.inf)
            return scores

        given = torch.tensor([prompt], device=plan.device)
        mask = torch.ones_like(given)
        model.generate(given, attention_mask=mask, max_new_tokens=len(reply), do_sample=False, logits_processor=[force])
        wait_for(plan.device)
        return time.perf_counter() - began

    follow([0] * 8, [0] * 8)
    return {name: sum(follow(*turn) for turn in turns) for name, turns in files.items()}


def _flips(runner: ModelRunner, prompt: list[int], count: int) -> Iterator[BenchResultRow]:
    """Count the picks that change when tokens are verified in blocks.

    The model writes greedily, a token a pass. Then the same tokens are verified in blocks, from the same prompt.
    """
    tokens = list(prompt)
    picker = picker_of(runner)

    def picks(start: int, end: int, outputs: int) -> list[int]:
        chunk = SequenceChunk(np.array(tokens[start:end], np.int32), np.arange(end, dtype=np.int32), outputs)
        return [pick.token for pick in picker([chunk], [SamplingRequest(no_ints(), outputs)])[0].picks]

    last = len(prompt) - 1
    for start in range(0, last, runner.prefill_chunk):
        picks(start, min(last, start + runner.prefill_chunk), 0)
    for position in range(last, last + count):
        tokens += picks(position, position + 1, 1)
    for rows in (4, 32):
        bounds = [(start, min(start + rows, last + count)) for start in range(last, last + count, rows)]
        together = [token for start, end in bounds for token in picks(start, end, end - start)]
        flipped = sum(in_block != alone for in_block, alone in zip(together, tokens[len(prompt) :], strict=True))
        yield BenchResultRow(
            f"Picks that flip in blocks of {rows}",
            f"{flipped} of {count:,}",
            "one at a time",
            "",
            f"{flipped / count:.2%}",
        )
