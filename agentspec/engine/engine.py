"""The step loop: schedule, draft, run one ragged pass, verify."""

import logging
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from agentspec.engine.costs import ForwardPassCostModel, ForwardPassShape
from agentspec.engine.drafting.base import TokenDrafter
from agentspec.engine.idle import IdlePrefill
from agentspec.engine.memory import KvSlotAllocator
from agentspec.engine.picking import Picker, picker_of
from agentspec.engine.runners.base import ModelRunner, RecurrentModelRunner, SequenceChunk
from agentspec.engine.sampler import SampledToken
from agentspec.engine.scheduler import MAX_RUNNING, ScheduledSequence, Scheduler
from agentspec.engine.sequence import Ending, Sequence
from agentspec.engine.spill.blocks import KvBlobCache
from agentspec.engine.spill.host import HostKvBlocks, HostKvCache
from agentspec.engine.spill.restorer import KvRestorer
from agentspec.engine.spill.writer import KvSpillWriter

log = logging.getLogger(__name__)

_MAX_DRAFT = 31


@dataclass(frozen=True, slots=True)
class StepOutput:
    """What one step added to a sequence."""

    sequence: Sequence
    picks: list[SampledToken]
    drafted: int
    accepted: int
    """The first this many picks were drafted."""
    ending: Ending | None


@dataclass(frozen=True, slots=True)
class StepFailure:
    sequence: Sequence
    error: Exception


class ForkDroppedError(Exception):
    """A fork was refused or pre-empted, because there was no spare room for it."""


class Engine:
    """Generates tokens for many sequences, one forward pass a step. It is synchronous, and not thread-safe."""

    def __init__(
        self,
        runner: ModelRunner,
        drafter: TokenDrafter | None = None,
        *,
        prefix_cache: bool = True,
        curve: ForwardPassCostModel | None = None,
        blob_stores: Collection[KvBlobCache] = (),
        host_blocks: HostKvBlocks | None = None,
        picker: Picker | None = None,
    ) -> None:
        """Set up the engine. Each pass is recorded in `curve`, and KV is saved to `blob_stores`."""
        self._runner = runner
        self._picker = picker or picker_of(runner)
        self._drafter = drafter
        self._host_cache = None
        if host_blocks and prefix_cache:
            self._host_cache = HostKvCache(host_blocks)
        self._prefix_cache = prefix_cache
        self.curve = curve or ForwardPassCostModel()
        self._short_window: int = getattr(runner, "short_window", None) or sys.maxsize
        self._recurrent = runner if isinstance(runner, RecurrentModelRunner) else None
        self._writer = None
        self._restorer = None
        # Stored KV would be of no use without the recurrent state that goes with it.
        if prefix_cache and blob_stores and not self._recurrent:
            self._writer = KvSpillWriter(runner, list(blob_stores))
            self._restorer = KvRestorer(runner, self.curve, list(blob_stores))
        self.reset()

    def reset(self) -> None:
        """Forget every sequence, and all KV in memory."""
        if self._writer and self._restorer:
            self._writer.flush(0)
            self._restorer.end_all()
        self.memory = KvSlotAllocator(
            self._runner.capacity,
            prefix_cache=self._prefix_cache,
            writer=self._writer,
            host=self._host_cache,
            recurrent=self._recurrent,
        )
        max_running = MAX_RUNNING
        if self._recurrent:
            max_running = min(MAX_RUNNING, self._recurrent.max_sequences)
        self.scheduler = Scheduler(self.memory, self._runner.prefill_chunk, self._restorer, max_running)
        self.idle_work = IdlePrefill(
            self.memory, self._picker, self.curve, self._runner.prefill_chunk, self._short_window
        )

    def close(self) -> None:
        """Save the KV that has not reached the blob stores yet, and stop the threads that write and read them."""
        if self._writer and self._restorer:
            for sequence in list(self.scheduler.running):
                self.scheduler.remove(sequence)
            self._writer.close()
            self._restorer.close()

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting or self.scheduler.dropped_forks)

    def add(self, sequence: Sequence) -> None:
        sequence.long = sequence.length > self._short_window
        self.scheduler.add(sequence)
        self._update_writer()

    def cancel(self, sequence: Sequence) -> None:
        self.idle_work.remove(sequence)
        self.scheduler.remove(sequence)
        self._update_writer()

    def step(self) -> list[StepOutput | StepFailure]:
        """Run one forward pass, and return what it added to each sequence or why the sequence failed."""
        if self._restorer:
            self._restorer.advance()
        batch = self.scheduler.schedule()
        results = self._run(batch) if batch else []
        results += [StepFailure(fork, ForkDroppedError()) for fork in self.scheduler.dropped_forks]
        self.scheduler.dropped_forks.clear()
        self._update_writer()
        if self._restorer and not (batch or results):
            self._restorer.await_any()
        return results

    def _run(self, batch: list[ScheduledSequence]) -> list[StepOutput | StepFailure]:
        for scheduled in batch:
            if scheduled.sequence.started_at is None:
                scheduled.sequence.started_at = time.time()
        drafts = self._drafts(batch)
        try:
            chunks = [_chunk_of(scheduled, drafts.get(scheduled.sequence, [])) for scheduled in batch]
            requests = [
                scheduled.sequence.sampling_request(chunk.outputs, drafts.get(scheduled.sequence, []))
                for scheduled, chunk in zip(batch, chunks, strict=True)
            ]
            with self.curve.timing(chunks):
                samples = self._picker(chunks, requests)
        except Exception as error:
            return [self._fail(scheduled.sequence, error) for scheduled in batch]

        results: list[StepOutput | StepFailure] = []
        for scheduled, sample in zip(batch, samples, strict=True):
            sequence = scheduled.sequence
            sequence.computed += scheduled.count
            sequence.record_odds(sample.odds)
            if sequence.pending:
                continue
            if scheduled.count > 1 or sequence.length == sequence.prompt_length:
                self.memory.publish(sequence)
            try:
                output = self._verify(sequence, drafts.get(sequence, []), sample.picks)
                results.append(output)
                if self._drafter and sequence in drafts:
                    self._drafter.learn(sequence, [pick.token for pick in output.picks])
            except Exception as error:
                results.append(self._fail(sequence, error))
        return results

    def _drafts(self, batch: list[ScheduledSequence]) -> dict[Sequence, list[int]]:
        """Get a draft for each sequence that samples in this pass, cut to the KV slots that it can have."""
        sampling = [scheduled.sequence for scheduled in batch if scheduled.samples]
        if self._drafter is None or not sampling:
            return {}
        limits = {sequence: self._draft_limit(sequence) for sequence in sampling}
        shapes = {
            scheduled.sequence: ForwardPassShape(scheduled.count, scheduled.sequence.computed, scheduled.samples)
            for scheduled in batch
        }
        try:
            drafts = self._drafter.drafts(limits, shapes)
        except Exception:
            log.exception("Drafting failed, so this step has no drafts")
            return {}
        for sequence, draft in drafts.items():
            self.memory.grow(sequence, sequence.length + len(draft))
            del draft[len(sequence.slots) - sequence.length :]
        return drafts

    def _draft_limit(self, sequence: Sequence) -> int:
        limit = min(_MAX_DRAFT, sequence.max_length - sequence.length - 1)
        if sequence.long:
            return limit
        return min(limit, self._short_window - sequence.length)

    def _verify(self, sequence: Sequence, draft: list[int], by_row: Iterator[SampledToken]) -> StepOutput:
        """Take each row's pick in turn, for as long as the next row was computed on the token just picked."""
        picks: list[SampledToken] = []
        accepted = 0
        ending = None
        for pick, drafted_token in zip(by_row, [*draft, None], strict=True):
            picks.append(pick)
            ending = sequence.append(pick.token)
            if pick.token != drafted_token:
                break
            accepted += 1
            sequence.computed += 1
            if ending:
                break
        if ending:
            self.scheduler.remove(sequence)
        elif sequence.length > self._short_window and not sequence.long:
            self.scheduler.start_again_as_long(sequence)
        return StepOutput(sequence, picks, len(draft), accepted, ending)

    def _fail(self, sequence: Sequence, error: Exception) -> StepFailure:
        log.error("A step of the local engine failed", exc_info=error)
        self.scheduler.remove(sequence)
        return StepFailure(sequence, error)

    def _update_writer(self) -> None:
        if self._writer:
            self._writer.set_engine_state(busy=not self.idle)


def _chunk_of(scheduled: ScheduledSequence, draft: list[int]) -> SequenceChunk:
    """Build a sequence's input to the pass: its scheduled tokens, and then its draft."""
    sequence = scheduled.sequence
    end = sequence.computed + scheduled.count
    tokens = sequence.with_draft(draft)[sequence.computed : end + len(draft)].copy()
    slots = sequence.slots[: end + len(draft)]
    outputs = max(0, end - sequence.first_output) + len(draft)
    return SequenceChunk(tokens, slots, outputs, sequence.kv_scope, sequence.boundaries, sequence.long, id(sequence))
