"""One state of the files of an adapter under the root, and whether their writer has finished."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..storage.selection import is_weights

# By file name: something that changes whenever the file does.
Stamps = Mapping[str, object]

_SHAPES_ANSWERS = re.compile(r"(config|token|vocab|merges|template)[^/]*\.(json|txt|jinja)$|\.(model|spm)$")


def shapes_answers(name: str) -> bool:
    """A log or a README may change at any time, and makes no new version."""
    return is_weights(name) or _SHAPES_ANSWERS.search(name) is not None


@dataclass(eq=False)
class Version:
    """A download is deleted when nothing refers to its Version any more."""

    name: str
    stamps: Stamps
    folder: Path
    # How many more seconds the files must stay unchanged before a part of them counts as the whole change.
    settles_in: float = 0
    # Whether some files are much older than others.
    uneven: bool = False
    # The stamps as they are now, for files that can change in place.
    restamp: Callable[[], Stamps | None] | None = None
    # Why it cannot be loaded, once that is known.
    refusal: str | None = None
    # Set when its files are found to have changed.
    stale: bool = False
    seen: float = field(default_factory=time.monotonic)

    def may_be_half_written(self, over: "Version") -> bool:
        """Whether it lacks or still has a file of an earlier version, and changed only a moment ago."""
        partly = any(self.stamps.get(name, stamp) == stamp for name, stamp in over.stamps.items())
        return (partly or self.uneven) and time.monotonic() - self.seen < self.settles_in

    def has_changed(self) -> bool:
        self.stale = self.stale or (self.restamp is not None and self.restamp() != self.stamps)
        return self.stale
