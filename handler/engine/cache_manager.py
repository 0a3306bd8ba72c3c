"""Which sequence holds which part of the cache, across all the kinds that a model has. No tensors here."""

from dataclasses import dataclass

from ..kernels.interface import BLOCK
from .block_pool import BlockPool
from .cache_groups import KvGroup, Reach, StateGroup, block_digest
from .sequence import Sequence


@dataclass(frozen=True)
class CacheLayout:
    """The block table is [group, sequence, index], with a group for each reach in `blocks`."""

    sequences: int
    context_length: int
    blocks: dict[Reach, int]
    max_evictable_blocks: int
    # The longest chunk. A window needs room for it beyond its own tokens.
    max_chunk: int
    state_slots: int = 0
    max_snapshots: int = 0
    snapshot_interval: int = BLOCK

    @property
    def table_width(self) -> int:
        return -(-self.context_length // BLOCK)


def most_needed(sequence: Sequence) -> tuple[int, int]:
    """The table rows and the blocks that it can come to hold, with all its beams."""
    rows = sequence.beam_search.width if sequence.beam_search else 1
    return rows, rows * -(-(sequence.prompt_length + sequence.max_tokens - 1) // BLOCK)


class CacheManager:
    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        # The entries of the block table that have changed. The table itself stays on the device.
        self._table_updates: dict[int, int] = {}
        self.groups = [
            KvGroup(reach, BlockPool(blocks, layout.max_evictable_blocks), self._table_updates)
            for reach, blocks in layout.blocks.items()
        ]
        pool = BlockPool(layout.state_slots, layout.max_snapshots)
        self.states = StateGroup(pool, layout.snapshot_interval) if layout.state_slots else None
        self._source = next((group for group in self.groups if group.reach.source), None)
        self._own = [group for group in self.groups if group is not self._source]
        self._whole = [group for group in self._own if not group.reach.limit]
        self._partial: list[KvGroup | StateGroup] = [group for group in self._own if group.reach.limit]
        self._partial += [self.states] if self.states else []
        self._free_offsets = [row * layout.table_width for row in reversed(range(layout.sequences))]
        # Where each running sequence's row starts within each group's table.
        self.table_offsets: dict[Sequence, int] = {}
        # The table rows and blocks that are promised to each encoder-decoder's sequence.
        self._reserved: dict[Sequence, tuple[int, int]] = {}
        # For the runner: the sequences whose sources are to be encoded, and the blocks to copy first.
        self.unencoded: list[Sequence] = []
        self.block_copies: dict[int, int] = {}

    def open(self, sequence: Sequence) -> bool:
        """Give it a row of the table, a state slot and the blocks of its source, or return False."""
        if not self._free_offsets or (self.states and not self.states.pool.available):
            return False
        if self._source and not self._reserve(sequence, self._source):
            return False
        self._open_rows(sequence)
        if self._source:
            self._source.extend(sequence, self._source.missing(sequence, len(sequence.source)))
            self.unencoded.append(sequence)
        if self.states:
            self.states.open(sequence)
        return True

    def _open_rows(self, sequence: Sequence) -> None:
        offset = self.table_offsets[sequence] = self._free_offsets.pop()
        for index, group in enumerate(self.groups):
            group.open(sequence, index * self._layout.sequences * self._layout.table_width + offset)

    def _reserve(self, sequence: Sequence, source: KvGroup) -> bool:
        """Beams move in step, and cannot be preempted one by one. So it starts only with room to finish."""
        rows, blocks = (
            sum(each) for each in zip(most_needed(sequence), *self._reserved.values(), strict=True)
        )
        if rows > self._layout.sequences or any(blocks > group.pool.capacity for group in self._own):
            return False
        if len(sequence.source) > source.pool.available * BLOCK:
            return False
        self._reserved[sequence] = most_needed(sequence)
        return True

    def close(self, sequence: Sequence) -> None:
        self._free_offsets.append(self.table_offsets.pop(sequence))
        self._reserved.pop(sequence, None)
        for group in self.groups:
            group.close(sequence)
        if self.states:
            self.states.close(sequence)
        sequence.computed = 0

    def fork(self, beams: list[Sequence], parents: list[Sequence]) -> None:
        """Let each beam go on from its parent's cache."""
        for beam in beams:
            if beam not in self.table_offsets:
                self._open_rows(beam)
        digests = [list(parent.digests) for parent in parents]
        for beam, own in zip(beams, digests, strict=True):
            beam.computed, beam.digests = parents[0].computed, own
        for group in self.groups:
            self.block_copies |= group.fork(beams, parents)

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for the sequence to grow to `tokens`, or change nothing and return False."""
        in_reach = min(tokens, sequence.computed + self._layout.max_chunk)
        wanted = [
            (group, missing)
            for group in self._own
            if (missing := group.missing(sequence, in_reach if group.reach.limit else tokens)) > 0
        ]
        if wanted and any(missing > group.pool.available for group, missing in wanted):
            return False
        for group, missing in wanted:
            group.extend(sequence, missing)
        return True

    def reuse_prefix(self, sequence: Sequence) -> int:
        """Skip the next tokens as far as every group has them, and return how many. The last always runs."""
        before, skippable = sequence.computed, len(sequence.tokens) - 1
        if sequence.needs_scores:
            skippable = len(sequence.prompt_logprobs or ())
        start, longest = before // BLOCK, skippable // BLOCK
        for group in self._whole:
            misses = (at for at in range(start, longest) if block_digest(sequence, at) not in group.pool)
            longest = next(misses, longest)
        if self.states and longest > start:
            self.states.held[sequence].branch = longest * BLOCK
        for stop in range(longest, start, -1):
            if all(each.has_prefix(sequence, start, stop) for each in self._partial):
                for group in self._whole:
                    group.take_prefix(sequence, start, stop)
                for each in self._partial:
                    each.take_prefix(sequence, start, stop)
                sequence.computed = stop * BLOCK
                break
        return sequence.computed - before

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Note that more of its tokens have been computed."""
        before = sequence.computed
        sequence.computed += tokens
        for group in self._own:
            group.advance(sequence, before)
        if self.states:
            self.states.advance(sequence)

    def take_table_updates(self) -> dict[int, int]:
        updates = dict(self._table_updates)
        self._table_updates.clear()
        return updates
