"""Decoding with drafts and without. Two engines take turns step by step, so a slow spell falls on both."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from itertools import islice
from statistics import median

import numpy as np

from agentspec.adapters.backends.local.constraints import GrammarCompiler
from agentspec.adapters.backends.local.earlier_replies import ReplyHistory
from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.assembly import open_store
from agentspec.bench.engine.context import EngineBenchContext
from agentspec.bench.engine.harness import EngineHarness, ScriptedSampler
from agentspec.bench.engine.recordings import RecordedEpisode
from agentspec.bench.engine.rows import ResultRow, as_long, faster
from agentspec.config import Config
from agentspec.core.errors import SetupError
from agentspec.core.messages import Message, Text
from agentspec.core.request import Request
from agentspec.engine.costs import PassShape
from agentspec.engine.drafting.base import DraftSource
from agentspec.engine.drafting.controller import DraftController, lookups
from agentspec.engine.machine import usable_cores
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence

_PROSE = [
    "Write a story about a lighthouse keeper who finds a map.",
    "Explain to a child why the seasons change.",
    "Write a letter to a friend about moving to a new town.",
    "Describe how bread is made, from the field to the table.",
]
_STEP_CONTEXT = 4000


class _RecordingDrafter(DraftController):
    last_draft: list[int]

    def drafts(self, limits: dict[Sequence, int], shapes: dict[Sequence, PassShape]) -> dict[Sequence, list[int]]:
        drafts = super().drafts(limits, shapes)
        (self.last_draft,) = drafts.values()
        return drafts


class DecodeBenchmark:
    def __init__(self, setting: EngineBenchContext, loader: LocalModelLoader) -> None:
        self._setting = setting
        self._loader = loader
        self._on, self._off = (EngineHarness(loader.runner(setting.plan), setting.plan.window) for _ in range(2))

    def following(self) -> Iterator[ResultRow]:
        small = self._small_model()
        for file, recordings in self._setting.files.items():
            self._restart(*small)
            asyncio.run(self._follow(recordings[: self._setting.episodes]))
            on = self._on.decoding
            if on.steps:
                share = f"{on.tokens / on.steps:.2f}"
                yield ResultRow(f"Tokens a step, following {file}", share, "no drafts", "1.00", share)
                yield self._row(f"Decoding, following {file}")

    def prose(self) -> Iterator[ResultRow]:
        setting = self._setting
        self._restart(*self._small_model())
        for question in _PROSE:
            prompt = setting.prompter.prompt(Request("m", (Message("user", (Text(question),)),))).tokens
            on, off = (
                Sequence(prompt, TokenSampler(), setting.sized(160), setting.prompter.end_tokens) for _ in range(2)
            )
            self._decode(on, off)
            if not np.array_equal(on.tokens, off.tokens) and setting.plan.runner == "tuned":
                raise SetupError("Drafting changed the text. Please report this as a bug.")
        yield self._row("Fresh prose")

    def hostile(self) -> Iterator[ResultRow]:
        count = self._setting.sized(800)
        chance = random.Random(0)
        noise = [chance.randrange(self._setting.plan.checkpoint.vocabulary_size) for _ in range(count)]
        phrase = self._setting.text(40)
        prompt = self._setting.text(min(500, self._setting.plan.window // 4))
        small = self._small_model()
        count = min(count, self._setting.plan.window // 2)

        self._restart(*small)
        self._decode(*(Sequence(prompt, ScriptedSampler(token_at=noise.__getitem__), count) for _ in range(2)))
        yield self._row("Random tokens")

        drafter = self._restart(*small)

        def spiteful(at: int) -> int:
            """Repeats a phrase, except where the drafter has bet on it."""
            token = phrase[at % len(phrase)]
            return noise[at] if drafter.last_draft[:1] == [token] else token

        self._decode(*(Sequence(prompt, ScriptedSampler(token_at=one), count) for one in (spiteful, noise.__getitem__)))
        yield self._row("Text that foils each draft")

    def one_step(self) -> Iterator[ResultRow]:
        """The peer is numpy's max over as many bytes, on as many threads."""
        plan = self._setting.plan
        rig = self._off
        threads = usable_cores()
        context = min(_STEP_CONTEXT, plan.window // 2)
        rounds = self._setting.sized(40)
        self._restart()
        rig.pretend_to_read(prompt := self._setting.text(context))
        rig.engine.add(Sequence([*prompt, 0], TokenSampler(), rounds))
        parts = np.array_split(np.ones((plan.step_bytes + context * rig.runner.slot_bytes) // 8, np.int64), threads)
        steps = []
        reads = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(rounds):
                steps.append(_seconds(rig.step))
                time.sleep(0.002)  # the kernels' threads spin for a moment
                reads.append(_seconds(lambda: list(pool.map(np.max, parts))))
        step = median(steps)
        read = median(reads)
        peer = f"reading {sum(part.nbytes for part in parts) / 1e9:.2f} GB"
        yield as_long(f"One-token step after {context:,} tokens", step, peer, read)

    async def _follow(self, recordings: list[RecordedEpisode]) -> None:
        setting = self._setting
        prompter = self._setting.prompter
        size = self._setting.plan.checkpoint.vocabulary_size
        constraints = GrammarCompiler(prompter, size)
        async with (
            aclosing(open_store(Config(state_dir=str(setting.new_folder())))) as store,
            aclosing(ReplyHistory(store, prompter.vocabulary.digest, size)) as history,
        ):
            for recording in recordings:
                for request, reply in islice(recording.turns(), setting.turns):
                    prompt, wanted = prompter.with_reply(request, reply)
                    if len(prompt) + len(wanted) > setting.plan.window:
                        break
                    on, off = (
                        Sequence(prompt, ScriptedSampler(token_at=wanted.__getitem__), len(wanted), prompter.end_tokens)
                        for _ in range(2)
                    )
                    on.earlier_replies = await history.of("")
                    for sequence in (on, off):
                        constraint = constraints.of(request, prompter.prompt(request))
                        if constraint and constraint[0].allows(wanted):  # a recorded call need not fit its schema
                            sequence.grammar, sequence.fixed_text = constraint
                    self._decode(on, off)
                    history.add(on, len(wanted))

    def _small_model(self) -> list[DraftSource]:
        return self._loader.small_model(self._setting.planned)

    def _restart(self, *sources: DraftSource) -> _RecordingDrafter:
        self._on.restart(drafter := _RecordingDrafter(self._on.curve, [*lookups(), *sources]))
        self._off.restart(None)
        return drafter

    def _decode(self, on: Sequence, off: Sequence) -> None:
        self._on.read(on.tokens[:-1].tolist(), self._off)
        self._on.engine.add(on)
        self._off.engine.add(off)
        while not (self._on.engine.idle and self._off.engine.idle):
            behind = self._off.engine.idle or (not self._on.engine.idle and on.length <= off.length)
            (self._on if behind else self._off).step()

    def _row(self, measure: str) -> ResultRow:
        on = self._on.decoding
        off = self._off.decoding
        return faster(
            measure, on.seconds, "no drafts", off.seconds, (f", {on.tokens:,} tokens", f", {off.tokens:,} tokens")
        )


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
