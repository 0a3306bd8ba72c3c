"""Writing output so that it appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import StorageError, UsageError
from .locks import claim
from .progress import format_size


class Interrupted(StorageError):
    """A transfer broke off. What it has written is sound, and the next try goes on from there."""


def free_space(path: Path) -> int:
    """The bytes left on the disk that holds `path`, or would hold it."""
    return shutil.disk_usage(next(each for each in (path, *path.absolute().parents) if each.exists())).free


def require_free(path: Path, size: int, what: object) -> None:
    """Refuse unless the disk of `path` has room for `size` bytes of `what`."""
    if size > (free := free_space(path)):
        raise StorageError(
            f"{what} needs {format_size(size)}, but the disk of {path} has {format_size(free)} free. "
            "Free some space (see `marula cache list`), or use a folder on another disk."
        )


@contextmanager
def disk_errors(what: object, folder: Path) -> Iterator[None]:
    """Explain a failure to store `what` in `folder`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(
                f"the disk of {folder} filled up while storing {what}. "
                "Free some space (see `marula cache list`), or use a folder on another disk."
            ) from error
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror or error
        raise StorageError(f"cannot store {what} in {folder}: {cause}") from error


def check_target(target: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse output that would replace something without `force`, or would swallow one of `inputs`."""
    real = target.resolve()
    if not real.exists():
        return
    for precious in (*inputs, Path.cwd(), Path.home()):
        if precious.resolve().is_relative_to(real):
            raise UsageError(f"writing {target} would replace {precious}; name a new file or folder")
    if real.is_mount() or (real / ".git").exists():
        raise UsageError(f"{target} is a mount point or a git repository; name a new folder inside it")
    if not (real.is_dir() or real.is_file()):
        raise UsageError(f"{target} is neither a file nor a folder; name a new one")
    if not force and not (real.is_dir() and not any(real.iterdir())):
        raise UsageError(f"{target} exists. Choose another name, or replace it with --force.")


@contextmanager
def publish(
    target: Path, force: bool = False, size: int = 0, inputs: Iterable[Path] = (), resume: bool = False
) -> Iterator[Path]:
    """Yield a path beside `target` at which to make a file or a folder, then rename that to `target`.

    `size` bytes must be free. Until the end, existing output is untouched. The next run removes what a
    killed one left, or with `resume` finds it at the same path.
    """
    inputs = list(inputs)
    check_target(target, force, inputs)
    real = target.resolve()
    staging = real.with_name(f".{real.name}.partial")
    with disk_errors(target.name, real.parent), claim(staging, create=True) as claimed:
        if not claimed:
            raise UsageError(f"another process is writing {target}; wait for it, or choose another name")
        new, old = staging / real.name, staging / f"{real.name}.old"
        keep = False
        try:
            remove(old)
            if not resume:
                remove(new)
            require_free(staging, size, target)
            yield new
            check_target(target, force, inputs)
            if real.is_dir() and not new.is_dir():
                raise UsageError(f"{target} is a folder; name a file")
            if real.exists() and new.is_dir():
                real.rename(old)
            new.replace(real)
        except (Interrupted, KeyboardInterrupt):
            keep = resume
            raise
        finally:
            if old.exists() and not real.exists():
                old.rename(real)
            if not keep:
                remove(staging)


def remove(path: Path) -> None:
    """Delete a file, a link or a folder, if it is there. No link is followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    """Replace a small file, so that a reader sees the old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
