"""Reference counts and the prefix index for one kind of cache block. No tensors here.

Each block below the high-water mark is in exactly one state: *held* by one or more sequences, *evictable*
(unheld, and kept in case its prefix comes again), or *free*. Blocks above the mark have never been touched,
so on a CPU they cost no memory.
"""

from collections import Counter, OrderedDict


class BlockPool:
    def __init__(self, capacity: int, max_evictable: int) -> None:
        self.capacity = capacity
        self.high_water = 0
        self._max_evictable = max_evictable
        self._ref_counts: Counter[int] = Counter()
        self._free: list[int] = []
        # Least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._ref_counts)

    @property
    def available(self) -> int:
        return self.capacity - len(self._ref_counts)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_digest

    def allocate(self) -> int:
        if not self._free and self.high_water == self.capacity:
            self._evict()
        if self._free:
            block = self._free.pop()
        else:
            block = self.high_water
            self.high_water += 1
        self._ref_counts[block] = 1
        return block

    def acquire(self, digest: bytes) -> int:
        """Hold the cached block that has this digest."""
        block = self._by_digest[digest]
        self._evictable.pop(block, None)
        self._ref_counts[block] += 1
        return block

    def share(self, block: int) -> None:
        """Hold a block that is held already."""
        self._ref_counts[block] += 1

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1

    def register(self, block: int, digest: bytes) -> None:
        """Offer a block for reuse. It is not written again."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digest_of[block] = block, digest

    def release(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        del self._ref_counts[block]
        if block not in self._digest_of:
            self._free.append(block)
            return
        self._evictable[block] = None
        if len(self._evictable) > self._max_evictable:
            self._evict()

    def _evict(self) -> None:
        block, _ = self._evictable.popitem(last=False)
        del self._by_digest[self._digest_of.pop(block)]
        self._free.append(block)
