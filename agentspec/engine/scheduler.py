"""Chooses what runs in the next pass: first come, first served, with prompts in chunks."""

from collections import deque
from dataclasses import dataclass

from agentspec.engine.arrays import common_length
from agentspec.engine.memory import GROWTH, KvSlotAllocator
from agentspec.engine.sequence import Sequence
from agentspec.engine.spill.restorer import KvRestorer

MAX_RUNNING = 32


@dataclass(frozen=True, slots=True)
class ScheduledSequence:
    """A sequence's part in a pass: its next `count` pending tokens."""

    sequence: Sequence
    count: int

    @property
    def samples(self) -> bool:
        """Return whether the pass reaches the sequence's end, and so samples a token."""
        return self.count == self.sequence.pending


class Scheduler:
    def __init__(
        self,
        memory: KvSlotAllocator,
        prefill_chunk: int,
        restorer: KvRestorer | None = None,
        max_running: int = MAX_RUNNING,
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.dropped_forks: list[Sequence] = []
        """The forks that were refused or gave up their room, until the engine has reported them."""
        self._awaited: dict[Sequence, int] = {}
        """For a prompt whose beginning another waits for, how many more of its tokens that takes."""
        self._memory = memory
        self._prefill_chunk = prefill_chunk
        self._restorer = restorer
        self._max_running = max_running

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self._memory.capacity:
            raise ValueError(f"{sequence.max_length} tokens cannot fit in {self._memory.capacity} slots")
        if sequence.parent is None:
            self.waiting.append(sequence)
        elif not self._start_fork(sequence, sequence.parent):
            self.dropped_forks.append(sequence)

    def start_again_as_long(self, sequence: Sequence) -> None:
        """Have a running sequence read all its tokens again, with the model's long rotation."""
        self._preempt(sequence)
        sequence.long = True
        sequence.offered = 0

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out and release its slots. Do nothing for one that has left already."""
        if sequence in self.running:
            self.running.remove(sequence)
            self._memory.release(sequence)
            if self._restorer:
                self._restorer.end(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.dropped_forks:
            self.dropped_forks.remove(sequence)

    def schedule(self) -> list[ScheduledSequence]:
        """Choose the sequences of the next pass, and how many tokens each computes."""
        self._make_room()
        is_full = not self._admit_waiting()
        if is_full:
            fork = self._oldest_fork()
            if fork:
                self._preempt(fork)
                return self.schedule()
        ready = [sequence for sequence in self.running if not (self._restorer and sequence in self._restorer)]
        decoding = [ScheduledSequence(sequence, 1) for sequence in ready if sequence.pending == 1]
        prefilling = [sequence for sequence in ready if sequence.pending > 1]
        budget = self._prefill_budget(len(decoding), len(prefilling) + len(self.waiting))
        # The oldest prompt is sure of half. The rest goes to the shortest, so a cached turn is not stuck behind it.
        shares = {sequence: min(sequence.pending, (budget + 1) // 2) for sequence in prefilling[:1]}
        for sequence in sorted(prefilling, key=lambda prompt: self._awaited.get(prompt, prompt.pending)):
            shares[sequence] = min(sequence.pending, shares.get(sequence, 0) + budget - sum(shares.values()))
        return decoding + [ScheduledSequence(sequence, count) for sequence, count in shares.items() if count]

    def _prefill_budget(self, streams: int, prompts: int) -> int:
        """Return the rows that prompts may take in a pass.

        Streams wait for the whole pass, so prompts take less of it while any are open. But every pass has a fixed
        cost, so a backlog of prompts is cleared in fewer and larger ones.
        """
        if not streams:
            return self._prefill_chunk
        if prompts > 1:
            return max(1, self._prefill_chunk // 2)
        return max(1, self._prefill_chunk // 4)

    def _make_room(self) -> None:
        """Give every running sequence slots for its tokens.

        If there are too few, forks give theirs up first. Then the youngest sequences do, and run again later.
        """
        for sequence in list(self.running):
            while sequence in self.running and not self._memory.grow(sequence, sequence.length):
                self._preempt(self._oldest_fork() or self.running[-1])

    def _oldest_fork(self) -> Sequence | None:
        return next((sequence for sequence in self.running if sequence.parent), None)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        if sequence.parent is None:
            self.waiting.appendleft(sequence)
        else:
            self.dropped_forks.append(sequence)

    def _start_fork(self, fork: Sequence, parent: Sequence) -> bool:
        if parent not in self.running or self.waiting:
            return False
        self._memory.publish(parent)
        return self._start(fork)

    def _admit_waiting(self) -> bool:
        """Start sequences in their order of arrival, and return whether there was room for all that could start."""
        self._awaited = {}
        for sequence in list(self.waiting):
            if len(self.running) >= self._max_running:
                return False
            if self._waits_for_shared_prefix(sequence):
                continue
            if not self._start(sequence):
                return False
            self.waiting.remove(sequence)
        return True

    def _start(self, sequence: Sequence) -> bool:
        if len(self.running) >= self._max_running:
            return False
        self._memory.attach(sequence)
        # Room is left for the others to grow, or the newcomer would be pre-empted at once.
        if sequence.pending + GROWTH * len(self.running) > self._memory.available:
            self._memory.release(sequence)
            return False
        self._memory.grow(sequence, sequence.length)
        self._memory.restore_from_host(sequence)
        if self._restorer and sequence.parent is None:
            self._restorer.begin(sequence, first_run=sequence.reused is None)
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.running.append(sequence)
        return True

    def _waits_for_shared_prefix(self, sequence: Sequence) -> bool:
        """Return whether another sequence has yet to compute tokens that this one begins with.

        The wait ends as soon as those tokens are computed.
        """
        if not self._memory.prefix_cache:
            return False
        for other in self.running:
            if other.kv_scope != sequence.kv_scope or other.computed >= other.prompt_length:
                continue
            shared = common_length(other.tokens, sequence.tokens[: sequence.first_output])
            missing = shared - other.computed
            if missing > 0:
                self._awaited[other] = min(missing, self._awaited.get(other, missing))
                return True
            if shared and not (self._restorer and other in self._restorer):
                self._memory.publish(other)
        return False
