"""Marula's own cache, which several processes may share. It holds downloads and unpacked archives.

ROOT/KIND/DIGEST/           held shared by each user, and exclusively to delete it
    origin                  where the entry came from; its time is that of the last use
    work/files/             being filled, by whoever holds work/
    files/                  complete
    sizes.json              shows whether something else has damaged files/ since
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import locks
from .publish import Interrupted, disk_errors, remove, write_whole
from .source import walk

KINDS = ("gcs", "archives", "links")
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.deleted-\w+)?")


def default_cache_dir() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MARULA_CACHE_DIR") or Path(cache_home) / "marula")


@dataclass(frozen=True)
class Entry:
    path: Path
    origin: str
    size: int
    last_used: float
    complete: bool
    in_use: bool


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()

    def entry(
        self, kind: str, key: str, origin: str, fill: Callable[[Path], object], resume: bool = False
    ) -> Path:
        """The folder for `key`, which this process then holds. `kind` is one of KINDS.

        If it is missing, one caller's `fill` is given an empty folder, while the others wait. With
        `resume`, that folder may hold what an interrupted `fill` left. `origin` is for people.
        """
        home = self.root / kind / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
        with disk_errors(origin, self.root):
            locks.hold(home)
            try:
                if not _intact(home):
                    with locks.locked(home / "work"):
                        if not _intact(home):
                            _fill(home, origin, fill, resume)
            except BaseException as error:
                locks.release(home)
                if not (resume and _resumable(error)) and not _intact(home):
                    self.remove(home)
                raise
        # The cache may be read-only, as in an image.
        with suppress(OSError):
            os.utime(home / "origin")
        return home / "files"

    def entries(self) -> list[Entry]:
        homes = [home for kind in KINDS for home in sorted((self.root / kind).glob("*"))]
        found = []
        for home in homes:
            if _ENTRY_NAME.fullmatch(home.name) and home.is_dir() and not home.is_symlink():
                # Another process may be deleting it.
                with suppress(FileNotFoundError):
                    found.append(_describe(home))
        return found

    def remove(self, home: Path) -> bool:
        """Delete an entry unless it is in use or another user's. Returns whether it was deleted."""
        with suppress(OSError), locks.claim(home) as claimed:
            if claimed:
                # Under another name, what a kill leaves of it is never found again.
                remove(home.rename(home.with_suffix(f".deleted-{os.urandom(4).hex()}")))
                return True
        return False


def disk_use(folder: Path) -> int:
    """The bytes that deleting `folder` frees. Links are not followed, and holes do not count."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                total += min(status.st_size, status.st_blocks * 512)
    return total


def _resumable(error: BaseException) -> bool:
    return isinstance(error, Interrupted | KeyboardInterrupt | SystemExit)


def _intact(home: Path) -> bool:
    try:
        sizes = json.loads((home / "sizes.json").read_bytes())
        files = home / "files"
        return files.is_dir() and all((files / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _fill(home: Path, origin: str, fill: Callable[[Path], object], resume: bool) -> None:
    files, partial = home / "files", home / "work" / "files"
    remove(home / "sizes.json")
    remove(files)
    if not resume:
        remove(partial)
    partial.mkdir(exist_ok=True)
    (home / "origin").write_bytes(os.fsencode(origin))
    fill(partial)
    sizes = {}
    for name in walk(partial):
        with (partial / name).open("rb") as file:
            # After a power cut, a file can have its full size and none of its content.
            os.fsync(file)
            sizes[name] = os.fstat(file.fileno()).st_size
    write_whole(home / "sizes.json", json.dumps(sizes))
    partial.rename(files)


def _describe(home: Path) -> Entry:
    label = home / "origin"
    origin = label.read_text(encoding="utf-8", errors="replace") if label.exists() else home.name
    last_used = (label if label.exists() else home).stat().st_mtime
    complete = not home.suffix and _intact(home)
    return Entry(home, origin, disk_use(home), last_used, complete, locks.in_use(home))
