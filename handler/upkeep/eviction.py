"""Chooses what leaves a cache. Nothing here touches a disk."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any


class Kind(StrEnum):
    REVISION = "hub"
    LEFTOVERS = "hub, unfinished"
    DAMAGED = "hub, damaged"
    ENTRY = "marula"
    PARTIAL_ENTRY = "marula, unfinished"


@dataclass(frozen=True)
class Item:
    """Something that can be deleted on its own."""

    name: str
    kind: Kind
    path: Path
    # The size of each real file that it keeps on the disk. Other items may share them.
    blobs: Mapping[Path, int]
    last_used: float = 0
    refs: tuple[str, ...] = ()
    # Why it must stay.
    protection: str | None = None

    @property
    def size(self) -> int:
        return sum(self.blobs.values())

    @property
    def unfinished(self) -> bool:
        return self.kind in (Kind.LEFTOVERS, Kind.PARTIAL_ENTRY)


def total_size(items: Iterable[Item]) -> int:
    """Shared files count once."""
    return sum({blob: size for item in items for blob, size in item.blobs.items()}.values())


def freed_by(leaving: Collection[Item], items: Collection[Item], kept: Collection[Path] = ()) -> int:
    """A file goes only with the last item that has it, and never if it is in `kept`."""
    gone = {item.path for item in leaving}
    staying = {blob for item in items if item.path not in gone for blob in item.blobs}.union(kept)
    return sum({b: size for item in leaving for b, size in item.blobs.items() if b not in staying}.values())


def choose(
    items: Collection[Item], need: int, order: Callable[[Item, int], Any], kept: Collection[Path] = ()
) -> list[Item]:
    """Unprotected items, in order, until `need` bytes are freed or none is left.

    `order` is given an item and those of its bytes that could be freed at all.
    """
    fixed = {blob for item in items if item.protection for blob in item.blobs}.union(kept)
    loose = {item.path: {b: size for b, size in item.blobs.items() if b not in fixed} for item in items}
    users = Counter(blob for blobs in loose.values() for blob in blobs)
    candidates = [item for item in items if not item.protection]
    candidates.sort(key=lambda item: (order(item, sum(loose[item.path].values())), item.path))
    chosen, freed = [], 0
    for item in candidates:
        if freed >= need:
            break
        users.subtract(loose[item.path].keys())
        freed += sum(size for blob, size in loose[item.path].items() if not users[blob])
        chosen.append(item)
    # An item may turn out to free little or nothing, because its files are shared with one that stays.
    needed = []
    for item in reversed(chosen):
        share = sum(size for blob, size in loose[item.path].items() if not users[blob])
        if share == 0 or (share < sum(loose[item.path].values()) and freed - share >= need):
            users.update(loose[item.path].keys())
            freed -= share
        else:
            needed.append(item)
    return needed[::-1]
