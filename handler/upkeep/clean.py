"""Shows and trims the Hub's cache and Marula's own as one."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError
from ..storage import Cache
from . import eviction, hub_cache
from .eviction import Item, Kind

_OWN = (Kind.ENTRY, Kind.PARTIAL_ENTRY)


def scan(hub_dir: Path, cache: Cache) -> list[Item]:
    own = [
        Item(
            entry.origin,
            Kind.ENTRY if entry.complete else Kind.PARTIAL_ENTRY,
            entry.path,
            {entry.path: entry.size},
            entry.last_used,
            protection=hub_cache.IN_USE if entry.in_use else None,
        )
        for entry in cache.entries()
    ]
    return hub_cache.scan(hub_dir) + own


def plan(
    items: Collection[Item],
    names: Collection[str] = (),
    everything: bool = False,
    unused_since: float | None = None,
    max_size: int | None = None,
) -> list[Item]:
    """Unfinished downloads, and what the options add. With `names`, only what has one of them can go."""
    for name in names:
        if not any(_is_named(item, name) for item in items):
            raise UsageError(f"{name} is not cached; `marula cache list` shows what is")
    if names:
        items = [
            item if any(_is_named(item, name) for name in names) else replace(item, protection="not named")
            for item in items
        ]
        everything |= unused_since is None and max_size is None

    def is_due(item: Item) -> bool:
        return everything or item.unfinished or (unused_since is not None and item.last_used < unused_since)

    leaving = [item for item in items if not item.protection and is_due(item)]
    if max_size is not None:
        staying = [item for item in items if item.protection or not is_due(item)]
        excess = eviction.total_size(staying) - max_size
        leaving += eviction.choose(staying, excess, lambda item, size: item.last_used)
    return leaving


def apply(items: Collection[Item], hub_dir: Path, cache: Cache) -> list[Item]:
    """Delete those items that are still unused, and return them."""
    own = [item for item in items if item.kind in _OWN and cache.remove(item.path)]
    return hub_cache.remove(hub_dir, [item for item in items if item.kind not in _OWN]) + own


def _is_named(item: Item, name: str) -> bool:
    if item.kind in _OWN:
        return item.name == name.rstrip("/")
    repo, _, commit = item.name.partition("@")
    wanted, _, revision = name.partition("@")
    abbreviated = len(revision) >= 7 and commit.startswith(revision)
    return repo == wanted and ("@" not in name or revision in item.refs or abbreviated)
