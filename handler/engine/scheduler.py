"""Which tokens run in the next step: continuous batching with chunked prefill. No tensors here."""

import time
from collections import deque
from collections.abc import Callable

from .cache_manager import CacheManager
from .sequence import Chunk, ImageSpan, Sequence, Status

# Each row that scores a prompt token holds a logit for every token of the vocabulary.
MAX_SCORED_ROWS = 256
# A step encodes about this many source tokens at most, so that running answers do not stall for long.
_MAX_SOURCE_TOKENS = 2048


class Scheduler:
    """A step has at most `max_batched_tokens` prefill rows, or `max_prefill_only_tokens` with no decode.

    The one exception is a bidirectional image, which is computed whole.
    """

    def __init__(
        self,
        cache: CacheManager,
        max_batched_tokens: int,
        max_prefill_only_tokens: int,
        image_is_ready: Callable[[Sequence, ImageSpan], bool] | None = None,
    ) -> None:
        self._cache, self._image_is_ready = cache, image_is_ready or (lambda *_: True)
        self._max_batched_tokens, self._max_prefill_only_tokens = max_batched_tokens, max_prefill_only_tokens
        self.waiting: deque[Sequence] = deque()
        # Oldest first.
        self._running: list[Sequence] = []
        self.reused_tokens = 0
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.status is Status.RUNNING:
            self._running.remove(sequence)
            self._cache.close(sequence)
        elif sequence.status is Status.WAITING:
            self.waiting.remove(sequence)
        sequence.status = Status.FINISHED

    def preempt(self, sequence: Sequence) -> None:
        """Take its cache away. It is next in line, and recomputes what is no longer cached by then."""
        self.remove(sequence)
        sequence.status = Status.WAITING
        self.waiting.appendleft(sequence)

    def fork(self, beams: list[Sequence], parents: list[Sequence]) -> None:
        """Let each beam go on from its parent. New beams run beside the first."""
        self._cache.fork(beams, parents)
        if new := [beam for beam in beams if beam.status is Status.WAITING]:
            place = self._running.index(beams[len(beams) - len(new) - 1]) + 1
            self._running[place:place] = new
            for beam in new:
                beam.status = Status.RUNNING

    def schedule(self) -> list[Chunk]:
        self._grow_running()
        self._admit()
        decodes = [Chunk(sequence, 1) for sequence in self._running if sequence.uncomputed == 1]
        prefills = [sequence for sequence in self._running if sequence.uncomputed > 1]
        budget = self._max_batched_tokens if decodes else self._max_prefill_only_tokens
        return decodes + self._prefill_chunks(prefills, budget) if prefills else decodes

    def _grow_running(self) -> None:
        """When the cache is full, the youngest are preempted."""
        index = 0
        while index < len(self._running):
            sequence = self._running[index]
            # Another sequence may have computed the same prompt since this one was admitted.
            if sequence.uncomputed > 1:
                self._count_reused(sequence, self._cache.reuse_prefix(sequence))
            while sequence.status is Status.RUNNING and not self._cache.extend(
                sequence, len(sequence.tokens)
            ):
                self.preempt(self._running[-1])
                self.preemptions += 1
            index += 1

    def _admit(self) -> None:
        encoded = 0
        while self.waiting and encoded < _MAX_SOURCE_TOKENS and self._cache.open(sequence := self.waiting[0]):
            encoded += len(sequence.source)
            reused = self._cache.reuse_prefix(sequence)
            if not self._cache.extend(sequence, len(sequence.tokens)):
                self._cache.close(sequence)
                return
            self._count_reused(sequence, reused)
            sequence.status, sequence.started_at = Status.RUNNING, sequence.started_at or time.monotonic()
            self._running.append(self.waiting.popleft())

    def _count_reused(self, sequence: Sequence, tokens: int) -> None:
        self.reused_tokens += tokens
        if len(sequence.tokens) == sequence.prompt_length:
            sequence.cached_tokens = min(sequence.cached_tokens + tokens, sequence.computed)

    def _prefill_chunks(self, sequences: list[Sequence], budget: int) -> list[Chunk]:
        # Short prompts may take half of the step out of turn, so that a long one does not hold them up.
        shortcut, short, long = budget // 2, [], []
        for sequence in sequences:
            if sequence.uncomputed <= shortcut:
                shortcut -= sequence.uncomputed
                short.append(sequence)
            else:
                long.append(sequence)
        chunks, scorable = [], MAX_SCORED_ROWS
        for sequence in short + long:
            count = share = min(sequence.uncomputed, budget, sequence.rows_before_scoring + max(0, scorable))
            if count and sequence.images:
                count = self._fit_to_images(sequence, count)
            if count:
                chunks.append(Chunk(sequence, count))
                scorable -= chunks[-1].scored_rows
            # Rows that wait for an image are spent too, so that only a few images are being made at a time.
            budget = max(0, budget - max(share, count))
        return chunks

    def _fit_to_images(self, sequence: Sequence, count: int) -> int:
        """A chunk stops before an image that is not ready, and never ends inside a bidirectional one."""
        start, stop = sequence.computed, sequence.computed + count
        for span in sequence.images_within(start, stop):
            is_cut = span.bidirectional and span.stop > stop
            if (is_cut and span.start > start) or not self._image_is_ready(sequence, span):
                return max(0, span.start - start)
            if is_cut:
                return span.stop - start
        return count
