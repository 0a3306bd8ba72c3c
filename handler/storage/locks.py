"""Locks on folders. They need no lock file and no write access, and they end with their process.

Whoever uses a folder holds it shared, and whoever deletes it holds it exclusively.
"""

import fcntl
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_held: dict[Path, list[int]] = defaultdict(list)
_held_lock = threading.Lock()


def _lock(folder: Path, operation: int, create: bool = True) -> int:
    while True:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            if create:
                continue
            raise
        try:
            fcntl.flock(descriptor, operation)
            # The folder may have been deleted while this waited for it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(folder)):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


@contextmanager
def locked(folder: Path, shared: bool = False) -> Iterator[None]:
    """Make `folder` if need be, and wait for its lock."""
    descriptor = _lock(folder, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    try:
        yield
    finally:
        os.close(descriptor)


@contextmanager
def claim(folder: Path, create: bool = False) -> Iterator[bool]:
    """Lock `folder` exclusively if it exists and nobody holds it. Yields whether that worked."""
    try:
        descriptor = _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB, create)
    except OSError as error:
        if create and not isinstance(error, BlockingIOError):
            raise
        descriptor = None
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def in_use(folder: Path) -> bool:
    with claim(folder) as claimed:
        return not claimed and folder.exists()


def hold(folder: Path, ours: bool = True) -> None:
    """Keep `folder` from being cleaned until `release` or the process's end.

    One that is not `ours` is neither made nor waited for, since any program may have locked it.
    """
    descriptor = _lock(folder, fcntl.LOCK_SH if ours else fcntl.LOCK_SH | fcntl.LOCK_NB, create=ours)
    with _held_lock:
        _held[folder].append(descriptor)


def release(path: Path) -> None:
    """Undo one `hold` of the folder that is or contains `path`, if there is one."""
    with _held_lock:
        folder = next((each for each in (path, *path.parents) if each in _held), None)
        if folder:
            os.close(_held[folder].pop())
            if not _held[folder]:
                del _held[folder]
