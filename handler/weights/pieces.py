"""Output files that are described before they are written: some new bytes, then ranges of other files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import StorageError
from ..storage.progress import Advance

# Small enough to be still in the CPU's cache when it is hashed and written.
CHUNK_BYTES = 2**20
_KERNEL_COPY_BYTES = 2**26


@dataclass(frozen=True, slots=True)
class Range:
    path: Path
    offset: int
    size: int

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset)
            left = self.size
            while left:
                if not (chunk := file.read(min(left, CHUNK_BYTES))):
                    raise StorageError(f"{self.path} shrank while it was read. Is it still being written?")
                left -= len(chunk)
                yield chunk


@dataclass(frozen=True)
class PlannedFile:
    name: str
    head: bytes = b""
    ranges: tuple[Range, ...] = ()

    @property
    def size(self) -> int:
        return len(self.head) + sum(each.size for each in self.ranges)

    def chunks(self) -> Iterator[bytes]:
        yield self.head
        for each in self.ranges:
            yield from each.chunks()

    def write(self, folder: Path, advance: Advance) -> None:
        path = folder / self.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            advance(file.write(self.head))
            for each in self.ranges:
                file.flush()
                done = _copy_in_kernel(each, file.fileno(), advance)
                for chunk in Range(each.path, each.offset + done, each.size - done).chunks():
                    advance(file.write(chunk))


def _copy_in_kernel(part: Range, target: int, advance: Advance) -> int:
    """How many bytes the kernel copied by itself. Only Linux can, and not between all file systems."""
    done = 0
    with part.path.open("rb", buffering=0) as file, suppress(AttributeError, OSError):
        while count := os.copy_file_range(
            file.fileno(), target, min(part.size - done, _KERNEL_COPY_BYTES), part.offset + done
        ):
            done += count
            advance(count)
    return done
