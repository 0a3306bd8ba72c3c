"""The adapters from the adapter root that are loaded: a bounded set that drops the least recently used."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..errors import BadRequest, ModelError
from .root import Version

log = logging.getLogger(__name__)


@dataclass
class _Entry:
    # What the task calls it. No two versions share one, and no adapter named at start-up can have it.
    name: str
    users: int = 0


class AdapterLru:
    def __init__(self, size: int, load: Callable[[str, Path], None], unload: Callable[[str], None]) -> None:
        self._size, self._load, self._unload = size, load, unload
        self._entries: OrderedDict[Version, _Entry] = OrderedDict()
        self._serials = count(1)
        # It takes no new users, so that a busy adapter cannot keep a waiting one out for ever.
        self._draining: Version | None = None
        self._crowded = False

    def __len__(self) -> int:
        return len(self._entries)

    def begin_round(self) -> None:
        """Call this before each round of `take`. Draining stops once nobody waits for a place."""
        if not self._crowded:
            self._draining = None
        self._crowded = False

    def take(self, version: Version) -> str | None:
        """Load an adapter if need be and hold it until `release`. None means: ask in the next round."""
        if version is self._draining or (version not in self._entries and not self._add(version)):
            return None
        entry = self._entries[version]
        self._entries.move_to_end(version)
        entry.users += 1
        return entry.name

    def release(self, version: Version) -> None:
        self._entries[version].users -= 1

    def _add(self, version: Version) -> bool:
        idle = [each for each, entry in self._entries.items() if not entry.users]
        if len(self._entries) >= self._size and not idle:
            self._draining, self._crowded = self._draining or next(iter(self._entries)), True
            return False
        entry = _Entry(f"{version.name}@{next(self._serials)}")
        try:
            self._load(entry.name, version.folder)
        except ModelError as error:
            raise BadRequest(str(error).replace(str(version.folder), version.name), "adapter") from None
        log.info("Loaded the adapter %r from the adapter root", version.name)
        # Only now, so that asking for a broken adapter costs no good one its place.
        replaced = [each for each in idle if each.name == version.name]
        for each in replaced or (idle[:1] if len(self._entries) >= self._size else []):
            self._unload(self._entries.pop(each).name)
            self._draining = None
        self._entries[version] = entry
        return True
