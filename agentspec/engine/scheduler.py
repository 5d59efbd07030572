"""Chooses what runs in the next pass: first come, first served, with prompts in chunks."""

from collections import deque
from dataclasses import dataclass

from agentspec.engine.arrays import common_length
from agentspec.engine.memory import GROWTH, KvMemory
from agentspec.engine.sequence import Sequence
from agentspec.engine.spill.restorer import Restorer

MAX_RUNNING = 32


@dataclass(frozen=True, slots=True)
class Turn:
    """A sequence's part in a pass: its next `count` pending tokens."""

    sequence: Sequence
    count: int

    @property
    def samples(self) -> bool:
        return self.count == self.sequence.pending


class Scheduler:
    def __init__(
        self, memory: KvMemory, prefill_chunk: int, restorer: Restorer | None = None, max_running: int = MAX_RUNNING
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._memory = memory
        self._prefill_chunk = prefill_chunk
        self._restorer = restorer
        self._max_running = max_running

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self._memory.capacity:
            raise ValueError(f"{sequence.max_length} tokens cannot fit in {self._memory.capacity} slots")
        if sequence.parent is None:
            self.waiting.append(sequence)
        elif sequence.parent in self.running and not self.waiting:
            self._memory.publish(sequence.parent)
            self.waiting.append(sequence)
            self._admit()
            self.waiting.clear()

    def start_again_as_long(self, sequence: Sequence) -> None:
        """Have a running sequence read all its tokens again, with the model's long rotation."""
        self.remove(sequence)
        sequence.long = True
        sequence.offered = 0
        if sequence.parent is None:
            self.waiting.appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Does nothing for a sequence that has left already."""
        if sequence in self.running:
            self.running.remove(sequence)
            self._memory.release(sequence)
            if self._restorer:
                self._restorer.end(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Turn]:
        self._make_room()
        while self._admit():
            pass
        if self.waiting and (fork := next((one for one in self.running if one.parent), None)):
            self.remove(fork)
            return self.schedule()
        ready = [sequence for sequence in self.running if not (self._restorer and sequence in self._restorer)]
        turns = [Turn(sequence, 1) for sequence in ready if sequence.pending == 1]
        # Streams wait for the whole pass, so prompts take less of it while any are open.
        budget = max(1, self._prefill_chunk // 4) if turns else self._prefill_chunk
        prefilling = [sequence for sequence in ready if sequence.pending > 1]
        # The oldest prompt is sure of half. The rest goes to the shortest, so a cached turn is not stuck behind it.
        shares = {sequence: min(sequence.pending, (budget + 1) // 2) for sequence in prefilling[:1]}
        for sequence in sorted(prefilling, key=lambda one: one.pending):
            shares[sequence] = min(sequence.pending, shares.get(sequence, 0) + budget - sum(shares.values()))
        return turns + [Turn(sequence, count) for sequence, count in shares.items() if count]

    def _make_room(self) -> None:
        """Every running sequence gets slots for its tokens. Forks give theirs up, then the youngest run again later."""
        for sequence in list(self.running):
            while sequence in self.running and not self._memory.grow(sequence, sequence.length):
                youngest = next((one for one in self.running if one.parent), self.running[-1])
                self.remove(youngest)
                if youngest.parent is None:
                    self.waiting.appendleft(youngest)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        sequence = self.waiting[0]
        self._memory.attach(sequence)
        # Room is left for the others to grow, or the newcomer would be pre-empted at once.
        if sequence.pending + GROWTH * len(self.running) > self._memory.available or self._gains_by_waiting(sequence):
            self._memory.release(sequence)
            return None
        self._memory.grow(sequence, sequence.length)
        self._memory.bring_back(sequence)
        if self._restorer and sequence.parent is None:
            self._restorer.begin(sequence, first_run=sequence.reused is None)
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence

    def _gains_by_waiting(self, sequence: Sequence) -> bool:
        """Whether more of its prompt is being computed by another sequence, and is about to be cached."""
        return self._memory.prefix_cache and any(
            other.kv_scope == sequence.kv_scope
            and other.computed < other.prompt_length
            and common_length(other.tokens, sequence.tokens[: sequence.first_output]) > sequence.computed
            for other in self.running
        )
