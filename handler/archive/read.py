"""Opens an archive without trusting it: only listed files are unpacked, and nothing in it is run."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..errors import ModelError
from ..storage import Fetcher
from ..storage.progress import abridge, format_size, progress
from ..storage.publish import require_free
from ..storage.uris import local_path
from ..weights.pieces import CHUNK_BYTES
from .hashing import hash_while
from .layout import (
    EXPANSION_ALLOWANCE,
    MANIFEST,
    MAX_EXPANSION,
    TORCHSERVE_MANIFEST,
)
from .manifest import Manifest, check_manifest_size, parse_manifest, read_manifest

# zipfile reports damage in all of these ways.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)
_UNLISTED = (MANIFEST, TORCHSERVE_MANIFEST)


def open_archive(uri: str, fetcher: Fetcher) -> Path:
    """The folder of an archive. A .mar is unpacked into the cache, once, and its hashes are checked."""
    path = local_path(uri)
    if path and path.is_dir():
        return path
    file = fetcher.file(uri)
    try:
        with open_mar(file, uri) as mar:
            # The manifest holds every hash, so it names the content.
            return fetcher.cache.entry("archives", mar.manifest.encode().decode(), uri, mar.unpack)
    finally:
        fetcher.release(file)


def archive_settings(folder: Path) -> dict[str, Any]:
    """What an unpacked archive gives to `load_settings`. It is empty for one with no model."""
    if not (folder / MANIFEST).is_file():
        return {}
    manifest = read_manifest(folder)
    check_sizes(folder, manifest)
    return manifest.settings_at(str(folder.absolute()))


def check_sizes(folder: Path, manifest: Manifest) -> None:
    for name, listed in manifest.files.items():
        if not ((folder / name).is_file() and (folder / name).stat().st_size == listed.size):
            raise ModelError(
                f"{name} is missing from {folder} or has changed; pack or copy the archive again"
            )


class Mar:
    """A .mar whose entries agree with its manifest."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, size = name, file.seek(0, os.SEEK_END)
        with _damage_explained(name, (*_DAMAGE, OSError)):
            self._zip = zipfile.ZipFile(file)
        entries = [entry for entry in self._zip.infolist() if not entry.filename.endswith("/")]
        self.sizes = {entry.filename: entry.file_size for entry in entries}
        if MANIFEST not in self.sizes:
            raise ModelError(
                f"{name} has no {MANIFEST}, so `marula pack` did not make it; pack the model itself"
            )
        if len(self.sizes) < len(entries):
            raise ModelError(f"{name} holds two files under one name; pack it again")
        for entry in entries:
            # zipfile cannot bound what the other methods expand to, and TorchServe cannot read them.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ModelError(
                    f"{entry.filename!r} in {name} is neither stored nor deflated; pack it again"
                )
            if not 0 <= entry.header_offset < size:
                raise ModelError(f"{name} is damaged: {entry.filename!r} lies outside it; copy it again")
        if (expanded := sum(self.sizes.values())) > max(MAX_EXPANSION * size, EXPANSION_ALLOWANCE):
            raise ModelError(
                f"{name} would expand from {format_size(size)} to {format_size(expanded)}, and the limit is "
                f"{MAX_EXPANSION} times its size. Pack it without compression."
            )
        check_manifest_size(self.sizes[MANIFEST], name)
        self.manifest = parse_manifest(self.read(MANIFEST, 0, self.sizes[MANIFEST]), name)
        listed = {path: each.size for path, each in self.manifest.files.items()}
        held = {path: size for path, size in self.sizes.items() if path not in _UNLISTED}
        if odd := sorted({repr(path) for path, _ in held.items() ^ listed.items()}):
            raise ModelError(f"{name} does not agree with its manifest about {abridge(odd)}; pack it again")

    def read(self, path: str, start: int, length: int) -> bytes:
        with _damage_explained(self.name), self._zip.open(path) as entry:
            entry.seek(start)
            return entry.read(length)

    def unpack(self, folder: Path) -> None:
        """Fill the empty `folder` with plain files, whatever kinds and modes the entries claim."""
        require_free(folder, sum(self.sizes.values()), self.name)
        with progress(self.name, sum(self.sizes.values())) as advance:
            for path in self.sizes:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / path).open("xb") as file:
                    self._copy(path, lambda chunk: advance(file.write(chunk)))

    def _copy(self, path: str, write: Callable[[bytes], object]) -> None:
        with _damage_explained(self.name), self._zip.open(path) as entry:
            found = hash_while(iter(partial(entry.read, CHUNK_BYTES), b""), write)
        if path not in _UNLISTED and found != self.manifest.files[path]:
            raise ModelError(
                f"{path} in {self.name} does not match its SHA-256; copy or pack the archive again"
            )


@contextmanager
def open_mar(path: Path, name: str) -> Iterator[Mar]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from None
    with file:
        yield Mar(file, name)


@contextmanager
def _damage_explained(name: str, damage: tuple[type[Exception], ...] = _DAMAGE) -> Iterator[None]:
    try:
        yield
    except damage as error:
        raise ModelError(
            f"{name} is cut short, damaged or no .mar ({error!s:.200}); copy or pack it again"
        ) from None
