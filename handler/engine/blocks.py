"""Who holds which block of the KV cache. No tensors here.

Each block below the high-water mark is in exactly one state: *held* by one or more sequences, *idle* (full,
unheld, and kept in case its prefix comes again), or *spare*. Blocks above the mark have never been touched,
so on a CPU they cost no memory.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict

from ..kernels.interface import BLOCK
from .sequence import Sequence


class BlockPool:
    def __init__(self, capacity: int, max_idle: int) -> None:
        self.capacity = capacity
        self.high_water = 0
        self._max_idle = max_idle
        self._holders: Counter[int] = Counter()
        self._spare: list[int] = []
        # Least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        """Give the sequence room for `tokens` tokens, or change nothing and return False."""
        missing = -(-tokens // BLOCK) - len(sequence.blocks)
        if missing > self.capacity - self.held:
            return False
        for _ in range(missing):
            sequence.blocks.append(self._take())
        return True

    def reuse_prefix(self, sequence: Sequence) -> int:
        """Skip the next tokens as far as they are cached, and return how many. The last always runs."""
        before = sequence.computed
        for index in range(before // BLOCK, (len(sequence.tokens) - 1) // BLOCK):
            block = self._by_digest.get(_digest(sequence, index))
            if block is None:
                break
            self._idle.pop(block, None)
            self._holders[block] += 1
            for own in sequence.blocks[index : index + 1]:
                self._drop(own)
            sequence.blocks[index : index + 1] = [block]
            sequence.computed = (index + 1) * BLOCK
        return sequence.computed - before

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Note that more tokens have been computed, and offer the blocks that they fill for reuse."""
        first = sequence.computed // BLOCK
        sequence.computed += tokens
        for index in range(first, sequence.computed // BLOCK):
            digest = _digest(sequence, index)
            if digest not in self._by_digest:
                self._by_digest[digest] = sequence.blocks[index]
                self._digest_of[sequence.blocks[index]] = digest

    def release(self, sequence: Sequence) -> None:
        # From the end, so that a prefix outlasts what depends on it.
        while sequence.blocks:
            self._drop(sequence.blocks.pop())
        sequence.computed = 0

    def _take(self) -> int:
        if not self._spare and self.high_water == self.capacity:
            self._evict()
        if self._spare:
            block = self._spare.pop()
        else:
            block = self.high_water
            self.high_water += 1
        self._holders[block] = 1
        return block

    def _drop(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if block not in self._digest_of:
            self._spare.append(block)
            return
        self._idle[block] = None
        if len(self._idle) > self._max_idle:
            self._evict()

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digest_of.pop(block)]
        self._spare.append(block)


def _digest(sequence: Sequence, index: int) -> bytes:
    """A cryptographic digest, because a collision would show one client another's context."""
    digests = sequence.digests
    while (known := len(digests)) <= index:
        before = (
            digests[-1]
            if digests
            else repr((sequence.adapter and sequence.adapter.uid, sequence.cache_salt)).encode()
        )
        tokens = array("i", sequence.tokens[known * BLOCK : (known + 1) * BLOCK])
        digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
    return digests[index]
