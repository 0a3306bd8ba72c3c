"""The kinds of cache that layers need: KV blocks, whole or in a window, and recurrent states. No tensors."""

import hashlib
from array import array
from dataclasses import dataclass, field
from itertools import chain

from ..kernels.interface import BLOCK
from .block_pool import BlockPool
from .sequence import Sequence


def block_digest(sequence: Sequence, index: int) -> bytes:
    """A cryptographic digest, because a collision would show one client another's context."""
    digests = sequence.digests
    while (known := len(digests)) <= index:
        start, stop = known * BLOCK, (known + 1) * BLOCK
        origin = (
            sequence.adapter and sequence.adapter.uid,
            sequence.cache_salt,
            sequence.rope_length,
            sequence.source,
        )
        digest = hashlib.sha256(digests[-1] if digests else repr(origin).encode())
        digest.update(array("i", sequence.tokens[start:stop]))
        for span in sequence.images_within(start, stop) if sequence.images else ():
            digest.update(repr((span.start, span.image.digest)).encode())
        digests.append(digest.digest())
    return digests[index]


@dataclass(frozen=True, order=True)
class Reach:
    """How far back a layer attends: over a sliding window, within a chunk, or, with both 0, all the way."""

    window: int = 0
    chunk: int = 0
    # Cross-attention: the blocks hold the source's keys and values, and not the sequence's own.
    source: bool = False

    @property
    def limit(self) -> int:
        return self.window or self.chunk

    def first_block(self, position: int) -> int:
        """The first block that a token at this position, or any later one, attends to."""
        if self.window:
            return max(0, position + 1 - self.window) // BLOCK
        return position // self.chunk * self.chunk // BLOCK if self.chunk else 0


@dataclass
class _Blocks:
    # Where the sequence's row starts in the flat block table.
    offset: int
    # By their index in the sequence. Those before `first` have been released.
    ids: list[int] = field(default_factory=list)
    first: int = 0


class KvGroup:
    """The blocks of all layers that have the same reach."""

    def __init__(self, reach: Reach, pool: BlockPool, table_updates: dict[int, int]) -> None:
        self.reach, self.pool, self._table_updates = reach, pool, table_updates
        self.held: dict[Sequence, _Blocks] = {}

    def open(self, sequence: Sequence, offset: int) -> None:
        self.held[sequence] = _Blocks(offset)

    def close(self, sequence: Sequence) -> None:
        blocks = self.held.pop(sequence)
        # From the end, so that a prefix outlasts what depends on it.
        for block in reversed(blocks.ids[blocks.first :]):
            self.pool.release(block)

    def missing(self, sequence: Sequence, tokens: int) -> int:
        return -(-tokens // BLOCK) - len(self.held[sequence].ids)

    def extend(self, sequence: Sequence, count: int) -> None:
        blocks = self.held[sequence]
        for _ in range(count):
            blocks.ids.append(self.pool.allocate())
            self._table_updates[blocks.offset + len(blocks.ids) - 1] = blocks.ids[-1]

    def has_prefix(self, sequence: Sequence, start: int, stop: int) -> bool:
        """Whether a sequence that has `start` full blocks could go on from the end of block `stop - 1`."""
        needed = range(max(start, self.reach.first_block(stop * BLOCK)), stop)
        return all(block_digest(sequence, index) in self.pool for index in reversed(needed))

    def take_prefix(self, sequence: Sequence, start: int, stop: int) -> None:
        blocks, first = self.held[sequence], self.reach.first_block(stop * BLOCK)
        start = max(start, first)
        # Acquired first, since releasing a block may evict another.
        cached = [self.pool.acquire(block_digest(sequence, index)) for index in range(start, stop)]
        self._release_before(blocks, first)
        for block in blocks.ids[start:stop]:
            self.pool.release(block)
        blocks.ids += [-1] * (start - len(blocks.ids))
        blocks.ids[start:stop] = cached
        self._table_updates.update(enumerate(cached, blocks.offset + start))

    def advance(self, sequence: Sequence, before: int) -> None:
        """Offer the blocks that were filled since `before` tokens, and release those out of reach."""
        blocks = self.held[sequence]
        for index in range(before // BLOCK, sequence.computed // BLOCK):
            self.pool.register(blocks.ids[index], block_digest(sequence, index))
        self._release_before(blocks, self.reach.first_block(sequence.computed))

    def fork(self, beams: list[Sequence], parents: list[Sequence]) -> dict[int, int]:
        """Give each beam its parent's blocks. Returns the blocks to copy on write, each with its original."""
        inherited, copies = [list(self.held[parent].ids) for parent in parents], {}
        for block in chain.from_iterable(inherited):
            self.pool.share(block)
        for block in chain.from_iterable(self.held[beam].ids for beam in beams):
            self.pool.release(block)
        for beam, ids in zip(beams, inherited, strict=True):
            if not self.reach.source and beam.computed % BLOCK and self.pool.is_shared(original := ids[-1]):
                ids[-1] = self.pool.allocate()
                copies[ids[-1]] = original
                self.pool.release(original)
            blocks = self.held[beam]
            changed = (each for each in enumerate(ids) if [each[1]] != blocks.ids[each[0] : each[0] + 1])
            self._table_updates.update((blocks.offset + index, block) for index, block in changed)
            blocks.ids = ids
        return copies

    def _release_before(self, blocks: _Blocks, first: int) -> None:
        for block in blocks.ids[blocks.first : first]:
            self.pool.release(block)
        blocks.first = first


@dataclass
class _States:
    own: int
    # The slot that holds the state after the computed tokens: its own, a snapshot, or -1 at the start.
    current: int = -1
    # Where its prompt leaves a prefix that others have had.
    branch: int = 0
    # The slots of the snapshots that the running step takes, by how many tokens they follow.
    snapshots: dict[int, int] = field(default_factory=dict)


class StateGroup:
    """The state slots of all recurrent layers.

    A state cannot be cut back to a prefix, so snapshots are kept where one is likely to end: every `interval`
    tokens, at a prompt's last full block, and where a prompt branched off from a cached one.
    """

    def __init__(self, pool: BlockPool, interval: int) -> None:
        self.pool, self._interval = pool, interval
        self.held: dict[Sequence, _States] = {}

    def open(self, sequence: Sequence) -> None:
        self.held[sequence] = _States(self.pool.allocate())

    def close(self, sequence: Sequence) -> None:
        states = self.held.pop(sequence)
        for slot in {states.own, states.current, *states.snapshots.values()} - {-1}:
            self.pool.release(slot)

    def has_prefix(self, sequence: Sequence, start: int, stop: int) -> bool:
        return block_digest(sequence, stop - 1) in self.pool

    def take_prefix(self, sequence: Sequence, start: int, stop: int) -> None:
        self._move_to(self.held[sequence], self.pool.acquire(block_digest(sequence, stop - 1)))

    def plan(self, sequence: Sequence, count: int) -> tuple[int, list[int]]:
        """For its next `count` tokens: the slot to read, and the slot to write after each, or -1."""
        states, start, saves = self.held[sequence], sequence.computed, [-1] * count
        saves[-1] = states.own
        likely = (states.branch, (sequence.prompt_length - 1) // BLOCK * BLOCK)
        for end in range((start // BLOCK + 1) * BLOCK, start + count + 1, BLOCK):
            wanted = end % self._interval == 0 or end in likely
            if wanted and self.pool.available and not self.has_prefix(sequence, 0, end // BLOCK):
                saves[end - start - 1] = states.snapshots[end] = self.pool.allocate()
        return states.current, saves

    def advance(self, sequence: Sequence) -> None:
        states = self.held[sequence]
        for end, slot in states.snapshots.items():
            self.pool.register(slot, block_digest(sequence, end // BLOCK - 1))
        self._move_to(states, states.snapshots.pop(sequence.computed, states.own))
        for slot in states.snapshots.values():
            self.pool.release(slot)
        states.snapshots.clear()

    def _move_to(self, states: _States, slot: int) -> None:
        if states.current not in (-1, states.own):
            self.pool.release(states.current)
        states.current = slot
