"""The adapters from the adapter root that are loaded: a bounded set that drops the least recently used."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..errors import BadRequest, ModelError
from .version import Version

log = logging.getLogger(__name__)


@dataclass
class _Entry:
    # What the task calls it. No two versions share one, and no adapter named at start-up can have it.
    name: str
    users: int = 0
    # Later versions that did not replace it. Holding them keeps their downloads, and what is known of them.
    successor: Version | None = None
    rejected: Version | None = None


class AdapterLru:
    def __init__(self, size: int, load: Callable[[str, Path], None], unload: Callable[[str], None]) -> None:
        self._size, self._load, self._unload = size, load, unload
        self._entries: OrderedDict[Version, _Entry] = OrderedDict()
        self._serials = count(1)
        # It takes no new users, so that a busy adapter cannot keep a waiting one out for ever.
        self._draining: Version | None = None
        self._crowded = False
        # How many times an adapter could not be loaded.
        self.failures = 0

    def __len__(self) -> int:
        return len(self._entries)

    def loaded(self) -> dict[str, str]:
        """For each name under the root, what the task calls its newest version."""
        oldest_first = sorted(self._entries, key=lambda each: each.seen)
        return {version.name: self._entries[version].name for version in oldest_first}

    def begin_round(self) -> None:
        """Call this before each round of `take`. Draining stops once nobody waits for a place."""
        if not self._crowded:
            self._draining = None
        self._crowded = False

    def take(self, version: Version) -> tuple[Version, str] | None:
        """Load an adapter if need be, and hold the version that will answer until `release`.

        That is the last good one while `version` is damaged or half written. None means: ask again later.
        """
        loaded = self._loaded_for(version)
        if loaded is None or loaded is self._draining:
            return None
        entry = self._entries[loaded]
        self._entries.move_to_end(loaded)
        entry.users += 1
        return loaded, entry.name

    def release(self, version: Version) -> None:
        self._entries[version].users -= 1

    def _loaded_for(self, version: Version) -> Version | None:
        if version in self._entries:
            return version
        loaded = [each for each in self._entries if each.name == version.name]
        if not loaded:
            return version if self._add(version) else None
        good = max(loaded, key=lambda each: each.seen)
        entry = self._entries[good]
        entry.successor = version
        if version is entry.rejected or any(map(version.may_be_half_written, (good, entry.rejected or good))):
            return good
        try:
            return version if self._add(version) else good if version.stale else None
        except BadRequest:
            log.warning("The adapter %r keeps its last good version: %s", version.name, version.refusal)
            entry.rejected = version
            return good

    def _add(self, version: Version) -> bool:
        idle = [each for each, entry in self._entries.items() if not entry.users]
        if len(self._entries) >= self._size and not idle and not version.refusal:
            self._draining, self._crowded = self._draining or next(iter(self._entries)), True
            return False
        entry = _Entry(f"{version.name}@{next(self._serials)}")
        if not self._load_unchanged(entry.name, version):
            return False
        log.info("Loaded the adapter %r from the adapter root", version.name)
        # Only now, so that asking for a broken adapter costs no good one its place.
        replaced = [each for each in idle if each.name == version.name]
        for each in replaced or (idle[:1] if len(self._entries) >= self._size else []):
            self._unload(self._entries.pop(each).name)
            self._draining = None
        self._entries[version] = entry
        return True

    def _load_unchanged(self, name: str, version: Version) -> bool:
        """False, with nothing loaded, if the files changed before all of them were read."""
        if version.has_changed():
            return False
        if not version.refusal:
            try:
                self._load(name, version.folder)
            except ModelError as error:
                if version.has_changed():
                    return False
                version.refusal = str(error).replace(str(version.folder), version.name)
        if version.refusal:
            self.failures += 1
            raise BadRequest(version.refusal, "adapter")
        if version.has_changed():
            self._unload(name)
        return not version.stale
