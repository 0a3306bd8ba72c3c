"""A model's files wherever they are: their names and sizes, and parts of them, with no download."""

import copy
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from ..errors import ModelError, StorageError
from . import remedies, selection
from .progress import abridge, progress
from .publish import remove, require_free


class Absent(StorageError):
    """The place can be reached, and what was asked for is not there."""


class Source(ABC):
    uri: str
    # The size of each file of the model, by its relative name: one set of weights, config and tokenizer.
    files: dict[str, int]
    # What else is there. A local folder that was not entered ends in a slash.
    skipped: list[str]
    # These two name the same bytes later on: a Hub id with its commit, and a bucket's generations by name.
    pinned_uri: str
    generations: Mapping[str, int] = {}
    # Those of `files` that are no part of the model, and that the user asked to ship with it.
    included: frozenset[str] = frozenset()

    @abstractmethod
    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """A file's bytes from `start`: at most `length`, or all that are left."""

    @abstractmethod
    def download(self, folder: Path) -> None:
        """Make `folder` hold `files` and nothing else, going on from an earlier call that broke off."""

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def all_names(self) -> list[str]:
        """Every file that is there, whether it is the model's or not."""
        return [*self.files, *self.skipped]

    def only(self, names: Collection[str]) -> Self:
        """The same place with these of `all_names` as its files."""
        other = copy.copy(self)
        sizes = self.files | self._sizes([name for name in names if name not in self.files])
        other.files = {name: sizes[name] for name in sorted(names)}
        other.skipped = sorted({*self.files, *self.skipped}.difference(names))
        return other

    def without_included(self) -> Self:
        return self.only(self.files.keys() - self.included)

    def _sizes(self, names: list[str]) -> dict[str, int]:
        """Those of files that were skipped."""
        return {}

    def summary(self) -> str:
        """Which weights were chosen, and which were left."""
        weights = [name for name in self.files if selection.is_weights(name)]
        left = [name for name in self.skipped if selection.is_weights(name)]
        text = f"{len(self.files)} files" + (f", with the weights {abridge(weights)}" if weights else "")
        return text + (f" and not {abridge(left)}" if left else "")

    def require_model(self) -> None:
        """Refuse, before any download, a place that has no weights or has models only further down."""
        if refusal := remedies.other_format(self):
            raise ModelError(refusal)
        weights = [name for name in self.files if selection.is_weights(name)]
        adapter_parts = all(name.count("/") == 1 and "/adapter_model." in name for name in weights)
        at_top = selection.PIPELINE_CONFIG in self.files or any("/" not in name for name in weights)
        if weights and (at_top or adapter_parts):
            return
        remedy = remedies.folders_inside(self) or "Marula reads safetensors, .bin and .pt files."
        raise ModelError(f"{self.uri} holds no model weights at its top level. {remedy}")

    def _select(self, names: Collection[str], everything: bool) -> list[str]:
        """Set `skipped`, and return the other names."""
        chosen = sorted(names) if everything else selection.choose(names, self.read)
        self.skipped = sorted(set(names).difference(chosen))
        return chosen


def check_names(names: Collection[str], uri: str) -> None:
    """Refuse names from elsewhere that would not each be a file inside the folder."""
    folders = {name[:end] for name in names for end, letter in enumerate(name) if letter == "/"}
    for name in names:
        if "\\" in name or "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise StorageError(f"{uri} holds {name!r}, which is no path inside the folder; rename it")
        if name in folders:
            raise StorageError(f"{uri} holds {name!r} both as a file and as a folder; rename one")


def walk(root: Path, enter: Callable[[str], bool] = lambda name: True) -> Iterator[str]:
    """The relative name of each file, through links. A folder that `enter` refuses ends in a slash."""

    def visit(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in above:
            return
        with os.scandir(folder) as listing:
            entries = list(listing)
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name
            elif enter(entry.name):
                yield from visit(entry.path, f"{prefix}{entry.name}/", (*above, real))
            else:
                yield f"{prefix}{entry.name}/"

    return visit(str(root), "", ())


def keep_only(folder: Path, names: Collection[str]) -> None:
    """Clear a half-filled folder of what an earlier download, perhaps of another model, put there."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in set(walk(folder)).difference(names):
        remove(folder / name)
    for path, _, _ in os.walk(folder, topdown=False):
        if path != str(folder) and not os.listdir(path):
            os.rmdir(path)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot read {error.filename}: {error.strerror}") from error


class FolderSource(Source):
    """A local folder, or a single file. Each file is at `root / name`."""

    def __init__(self, path: Path, everything: bool = False) -> None:
        self.uri = str(path)
        self.pinned_uri = str(path.absolute())
        single = path.is_file()
        self.root = path.parent if single else path
        with _explained():
            enter = (lambda name: True) if everything else selection.is_model_folder
            chosen = self._select([path.name] if single else list(walk(path, enter)), everything or single)
            self.files = self._sizes(chosen)

    def all_names(self) -> list[str]:
        names = [name for name in super().all_names() if not name.endswith("/")]
        with _explained():
            for folder in (name for name in self.skipped if name.endswith("/")):
                names += [folder + name for name in walk(self.root / folder)]
        return names

    def _sizes(self, names: list[str]) -> dict[str, int]:
        with _explained():
            return {name: (self.root / name).stat().st_size for name in names}

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        try:
            with (self.root / name).open("rb") as file:
                left = max(os.fstat(file.fileno()).st_size - start, 0)
                file.seek(start)
                return file.read(left if length is None else min(length, left))
        except OSError as error:
            raise StorageError(f"cannot read {self.root / name}: {error.strerror}") from error

    def download(self, folder: Path) -> None:
        keep_only(folder, ())
        require_free(folder, self.size, self.uri)
        with progress(self.uri, self.size) as advance:
            for name, size in self.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.root / name, folder / name)
                advance(size)
