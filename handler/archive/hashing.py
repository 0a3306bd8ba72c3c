"""Hashing that costs a copy no time, because it runs on another core."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from .manifest import PackedFile

_CHUNKS_IN_FLIGHT = 8


def hash_while(chunks: Iterable[bytes], use: Callable[[bytes], object]) -> PackedFile:
    """Hand each chunk to `use`, and return the size and hash of them all."""
    digest, size = hashlib.sha256(), 0
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as thread:
        for chunk in chunks:
            pending.append(thread.submit(digest.update, chunk))
            use(chunk)
            size += len(chunk)
            if len(pending) > _CHUNKS_IN_FLIGHT:
                pending.popleft().result()
    return PackedFile(size=size, sha256=digest.hexdigest())
