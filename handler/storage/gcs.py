"""A prefix or one object in a bucket, fixed at the generations that it had when it was listed."""

import gzip
import posixpath
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self

from google.cloud.storage import Blob

from ..errors import StorageError
from .bucket import TIMEOUT, explained, list_folder, locate, open_stream, retry, uri_of
from .download import download, is_gzipped
from .replacing import UNFINISHED
from .source import Absent, Source, check_names


class GcsSource(Source):
    """`pins` asks for those files at those generations. With `single`, `uri` must name an object."""

    def __init__(
        self, uri: str, pins: Mapping[str, int] | None = None, everything: bool = False, single: bool = False
    ) -> None:
        self.uri = self.pinned_uri = uri
        self._bucket, path = locate(uri)
        self._prefix = f"{path.rstrip('/')}/".lstrip("/") if path else ""
        with explained(uri):
            # An object is asked for first, since that needs no right to list the bucket.
            blob = self._get(path) if path and not path.endswith("/") else None
            name = posixpath.basename(path)
            # Some tools mark a folder with an empty object of its name.
            single = single or bool(blob and blob.size) or (list(pins or ()) == [name] and "." in name)
            if single:
                self._prefix = path.removesuffix(name)
                self._objects = {name: blob} if blob else {}
            else:
                self._objects = list_folder(self._bucket, self._prefix)
            if pins:
                self._objects = {name: self._pinned(name, generation) for name, generation in pins.items()}
        if not self._objects:
            raise Absent(f"{uri} holds no {'object' if single else 'files'}; check the path and its case")
        if UNFINISHED in self._objects and not everything:
            raise StorageError(
                f"a push to {uri} has not finished, so its files may be of two versions. "
                "Wait for it, or run `marula push` again."
            )
        check_names(self._objects, uri)
        chosen = self._select(self._objects, everything or single or bool(pins))
        self.files = self._sizes(chosen)
        self.generations = {name: self._objects[name].generation for name in chosen}

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        if name not in self._objects:
            raise Absent(f"{self.uri} holds no {name}")
        blob = self._objects[name]
        stop = blob.size if length is None else min(start + length, blob.size)

        def attempt() -> bytes:
            if is_gzipped(blob):
                with open_stream(blob) as stream, gzip.open(stream) as file:
                    file.read(start)
                    return file.read(-1 if length is None else length)
            if start >= stop:
                return b""
            with open_stream(blob, start, stop) as stream:
                return stream.read()

        with explained(uri_of(blob)):
            return retry()(attempt)()

    def download(self, folder: Path) -> None:
        download({name: self._objects[name] for name in self.files}, folder, self.uri)

    def blob(self, name: str) -> Blob:
        return self._objects[name]

    def only(self, names: Collection[str]) -> Self:
        other = super().only(names)
        other.generations = {name: self._objects[name].generation for name in other.files}
        return other

    def _sizes(self, names: list[str]) -> dict[str, int]:
        return {name: self._objects[name].size for name in names}

    def _get(self, path: str, generation: int | None = None) -> Blob | None:
        return self._bucket.get_blob(path, generation=generation, retry=retry(), timeout=TIMEOUT)

    def _pinned(self, name: str, generation: int) -> Blob:
        blob = self._objects.get(name)
        if not (blob and blob.generation == generation):
            # A bucket with versioning still has it.
            blob = self._get(self._prefix + name, generation)
        if not (blob and blob.generation == generation):
            raise StorageError(
                f"{name} in {self.uri} was replaced or deleted after the archive was packed "
                f"(generation {generation}). Pack it again, or restore that generation."
            )
        return blob
