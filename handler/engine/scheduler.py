"""Which tokens run in the next step. No tensors here."""

from collections import deque

from .blocks import BlockPool
from .sequence import Chunk, Sequence


class Scheduler:
    """A step has at most `max_batched_tokens` prefill rows, or `max_prefill_only_tokens` with no decode."""

    def __init__(self, pool: BlockPool, max_batched_tokens: int, max_prefill_only_tokens: int) -> None:
        self._pool = pool
        self._max_batched_tokens, self._max_prefill_only_tokens = max_batched_tokens, max_prefill_only_tokens
        self._waiting: deque[Sequence] = deque()
        # Those that hold blocks, oldest first.
        self._running: list[Sequence] = []
        self.reused_tokens = 0
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._running if sequence.blocks else self._waiting).remove(sequence)
        self._pool.release(sequence)

    def schedule(self) -> list[Chunk]:
        """Every answer gets its next token, and prompts fill the rest of the step."""
        self._make_room()
        self._admit()
        chunks = [Chunk(sequence, 1) for sequence in self._running if sequence.uncomputed == 1]
        prompts = [sequence for sequence in self._running if sequence.uncomputed > 1]
        budget = self._max_batched_tokens if chunks else self._max_prefill_only_tokens
        # Short prompts may take half of the step out of turn, so that a long one does not hold them up.
        shortcut, in_turn = budget // 2, []
        for sequence in prompts:
            self.reused_tokens += self._pool.reuse_prefix(sequence)
            if sequence.uncomputed <= shortcut:
                chunks.append(Chunk(sequence, sequence.uncomputed))
                shortcut, budget = shortcut - sequence.uncomputed, budget - sequence.uncomputed
            else:
                in_turn.append(sequence)
        for sequence in in_turn:
            if budget:
                chunks.append(Chunk(sequence, min(sequence.uncomputed, budget)))
                budget -= chunks[-1].count
        return chunks

    def _make_room(self) -> None:
        """When the cache is full, the youngest give way, and are computed again later."""
        index = 0
        while index < len(self._running):
            sequence = self._running[index]
            if self._pool.extend(sequence, len(sequence.tokens)):
                index += 1
                continue
            youngest = self._running.pop()
            self._pool.release(youngest)
            self._waiting.appendleft(youngest)
            self.preemptions += 1

    def _admit(self) -> None:
        while self._waiting:
            sequence = self._waiting[0]
            reused = self._pool.reuse_prefix(sequence)
            if not self._pool.extend(sequence, len(sequence.tokens)):
                self._pool.release(sequence)
                return
            self.reused_tokens += reused
            self._running.append(self._waiting.popleft())
