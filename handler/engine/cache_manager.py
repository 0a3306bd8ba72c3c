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
        self._whole = [group for group in self.groups if not group.reach.limit]
        self._partial = [group for group in self.groups if group.reach.limit]
        self._free_offsets = [row * layout.table_width for row in reversed(range(layout.sequences))]
        # Where each running sequence's row starts within each group's table.
        self.table_offsets: dict[Sequence, int] = {}

    def open(self, sequence: Sequence) -> bool:
        """Give it a row of the table and a state slot, or return False."""
        if not self._free_offsets or (self.states and not self.states.pool.available):
            return False
        offset = self.table_offsets[sequence] = self._free_offsets.pop()
        for index, group in enumerate(self.groups):
            group.open(sequence, index * self._layout.sequences * self._layout.table_width + offset)
        if self.states:
            self.states.open(sequence)
        return True

    def close(self, sequence: Sequence) -> None:
        self._free_offsets.append(self.table_offsets.pop(sequence))
        for group in (*self.groups, *filter(None, [self.states])):
            group.close(sequence)
        sequence.computed = 0

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for the sequence to grow to `tokens`, or change nothing and return False."""
        in_reach = min(tokens, sequence.computed + self._layout.max_chunk)
        wanted = [
            (group, missing)
            for group in self.groups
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
        others = [*self._partial, *filter(None, [self.states])]
        if self.states and longest > start:
            self.states.held[sequence].branch = longest * BLOCK
        for stop in range(longest, start, -1):
            if all(each.has_prefix(sequence, start, stop) for each in others):
                for each in (*self._whole, *others):
                    each.take_prefix(sequence, start, stop)
                sequence.computed = stop * BLOCK
                break
        return sequence.computed - before

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Note that more of its tokens have been computed."""
        before = sequence.computed
        sequence.computed += tokens
        for group in self.groups:
            group.advance(sequence, before)
        if self.states:
            self.states.advance(sequence)

    def take_table_updates(self) -> dict[int, int]:
        updates = dict(self._table_updates)
        self._table_updates.clear()
        return updates
