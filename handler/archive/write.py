"""Writes planned files as a .mar or as its unpacked folder, hashing each on the way."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .. import __version__
from ..errors import UsageError
from ..storage.progress import progress
from ..weights.pieces import PlannedFile
from .hashing import hash_while
from .layout import MANIFEST, MAX_FILES, TORCHSERVE_MANIFEST
from .manifest import Locations, Manifest, PackedSettings, parse_manifest

_Create = Callable[[str, int], IO[bytes]]
_UNIX, _PLAIN_FILE = 3, 0o100644


def write_archive(
    target: Path, planned: list[PlannedFile], settings: PackedSettings, source: Locations, unpacked: bool
) -> Manifest:
    """The same input gives the same bytes: nothing here depends on the time or the machine."""
    if len(planned) > MAX_FILES:
        raise UsageError(f"the archive would hold {len(planned)} files, and the limit is {MAX_FILES}")
    files = {}
    with (
        (_into_folder if unpacked else _into_zip)(target) as create,
        progress(target.name, sum(each.size for each in planned)) as advance,
    ):
        for each in planned:
            with create(each.name, each.size) as file:
                files[each.name] = hash_while(each.chunks(), lambda chunk: advance(file.write(chunk)))
        # torch-model-archiver writes its own, with the time in it.
        del files[TORCHSERVE_MANIFEST]
        release = f"marula {__version__}"
        text = Manifest.model_construct(
            packed_by=release, settings=settings, source=source, files=files
        ).encode()
        with create(MANIFEST, len(text)) as file:
            file.write(text)
    # What could not be opened later is refused now.
    return parse_manifest(text, target.name)


@contextmanager
def _into_zip(target: Path) -> Iterator[_Create]:
    def create(name: str, size: int) -> IO[bytes]:
        entry = zipfile.ZipInfo(name)
        # zipfile decides by this size whether the entry needs zip64.
        entry.file_size, entry.create_system, entry.external_attr = size, _UNIX, _PLAIN_FILE << 16
        return archive.open(entry, "w")

    with zipfile.ZipFile(target, "x") as archive:
        yield create


@contextmanager
def _into_folder(target: Path) -> Iterator[_Create]:
    def create(name: str, size: int) -> IO[bytes]:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        return (target / name).open("xb")

    yield create
