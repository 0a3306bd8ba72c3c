"""A model on the Hugging Face Hub, fixed at one commit and kept in the Hub's own cache."""

import json
import logging
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from huggingface_hub import (
    HfApi,
    HfFileMetadata,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from ..errors import MarulaError, StorageError
from . import locks
from .hub_errors import UnknownRevision, explained, retried
from .hub_progress import relay
from .progress import Advance, progress
from .publish import disk_errors, free_space, require_free, write_whole
from .source import FolderSource, Source, check_names, keep_only
from .uris import COMMIT, parse_hub_id

log = logging.getLogger(__name__)
T = TypeVar("T")

PARALLEL_FILES = 8
TIMEOUT = 30
# With a copy at hand, a start waits only this long to hear whether the branch has moved.
TIMEOUT_WHEN_CACHED = 3


def hub_cache_dir(given: Path | None = None) -> Path:
    return Path(given or constants.HF_HUB_CACHE).expanduser().resolve()


class HubSource(Source):
    """If the Hub does not answer, a whole cached copy stands in for it, unless `online` forbids that."""

    # After `only`, the source with all the model's files. The cache's record of a whole copy is of those.
    _whole: "HubSource | None" = None

    def __init__(
        self,
        uri: str,
        token: str | None = None,
        everything: bool = False,
        cache_dir: Path | None = None,
        online: bool = False,
    ) -> None:
        self.uri, self._token = uri, token
        # Once set, the downloads in progress stop.
        self.cancelled = threading.Event()
        self.repo, self.revision = parse_hub_id(uri)
        self.cache_dir = hub_cache_dir(cache_dir)
        self.repo_folder = self.cache_dir / repo_folder_name(repo_id=self.repo, repo_type="model")
        self._ref = self.repo_folder / "refs" / self.revision
        self.commit = self._ref.read_text().strip() if self._ref.is_file() else self.revision
        cached = None if online or everything else self._use_cached()
        if not (cached and self.commit == self.revision and self._record.exists()):
            try:
                self._list(everything, cached)
            except StorageError as error:
                if not cached or isinstance(error, UnknownRevision):
                    raise
                self.commit = cached
                self._use_cached()
                if not constants.HF_HUB_OFFLINE:
                    log.warning("Using the cached copy of %s: %s", uri, error)
        self.pinned_uri = f"{self.repo}@{self.commit}"

    @property
    def snapshot(self) -> Path:
        return self.repo_folder / "snapshots" / self.commit

    @property
    def missing(self) -> list[str]:
        """The files that the cache does not hold at full length."""
        return [name for name, size in self.files.items() if not _has_size(self.snapshot / name, size)]

    def metadata(self, names: Iterable[str]) -> dict[str, HfFileMetadata]:
        """Each file's size and blob. The Hub tells only those who may download it."""

        def ask(name: str) -> HfFileMetadata:
            return get_hf_file_metadata(self._url(name), self._token, TIMEOUT, retry_on_errors=True)

        return self._each(ask, names)

    def only(self, names: Collection[str]) -> Self:
        other = super().only(names)
        other._whole, other._listed = self._whole or self, False
        return other

    def _sizes(self, names: list[str]) -> dict[str, int]:
        return {name: answer.size or 0 for name, answer in self.metadata(names).items()}

    def blobs(self) -> dict[str, Path]:
        """Where each file's bytes are or will be. Revisions of a model share the files that are equal."""
        places = {name: self.snapshot / name for name in self.files}
        for name, answer in self.metadata(self.missing).items():
            places[name] = self.repo_folder / "blobs" / str(answer.etag)
        return {name: path.resolve() for name, path in places.items()}

    def to_download(self, blobs: dict[str, Path]) -> dict[Path, int]:
        """The size of each of `blobs` that is not in the cache."""
        return {
            blob: self.files[name] for name, blob in blobs.items() if not _has_size(blob, self.files[name])
        }

    def link_cached(self) -> None:
        """Put the files that another revision has already brought into the snapshot."""
        blobs = self.blobs()
        absent = self.to_download(blobs)
        with disk_errors(self.uri, self.cache_dir), locks.locked(self.repo_folder, shared=True):
            self._write_record()
            self._download([name for name in self.missing if blobs[name] not in absent], lambda size: None)

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        if (self.snapshot / name).is_file():
            return FolderSource(self.snapshot / name).read(Path(name).name, start, length)
        if length == 0:
            return b""
        headers = build_hf_headers(token=self._token) | {"Accept-Encoding": "identity"}
        if start or length:
            headers["Range"] = f"bytes={start}-{start + length - 1 if length else ''}"
        request: dict[str, Any] = {"headers": headers, "timeout": TIMEOUT, "follow_redirects": True}
        with explained(self.uri), http_stream_backoff("GET", self._url(name), **request) as response:
            if response.status_code == 416:
                return b""
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send the file from its start.
            skip = 0 if response.status_code == 206 else start
            content = bytearray()
            for chunk in response.iter_bytes():
                content += chunk
                if length and len(content) >= skip + length:
                    break
            return bytes(content[skip:][:length])

    def fetch(self, advance: Advance | None = None) -> Path:
        """Complete the snapshot in the Hub's cache. This process then holds it."""
        if self._whole:
            self._whole.fetch(advance)
        with disk_errors(self.uri, self.cache_dir), locks.locked(self.repo_folder, shared=True):
            locks.hold(self.snapshot)
            try:
                if missing := self.missing:
                    self._fetch_missing(missing, advance)
            except BaseException:
                locks.release(self.snapshot)
                with suppress(OSError), locks.claim(self.snapshot) as unused:
                    if unused:
                        self.snapshot.rmdir()
                raise
            # The cache may be read-only. The ref moves last, so that offline it names a whole copy.
            with suppress(OSError):
                self._write_record()
                if self.revision != self.commit and not _has_text(self._ref, self.commit):
                    write_whole(self._ref, self.commit)
                os.utime(self.snapshot)
        return self.snapshot

    def download(self, folder: Path) -> None:
        # The library notes each finished file's commit under .cache, and fetches again what differs.
        keep_only(folder, [*self.files, *(f".cache/huggingface/download/{n}.metadata" for n in self.files)])
        absent = [name for name, size in self.files.items() if not _has_size(folder / name, size)]
        require_free(folder, sum(self.files[name] for name in absent), self.uri)
        missing = self.missing
        with progress(self.uri, self.size) as advance:
            for name in self.files.keys() - missing:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.snapshot / name, folder / name)
                advance(self.files[name])
            self._download(missing, advance, folder)
        keep_only(folder, self.files)

    @property
    def _record(self) -> Path:
        """Lists the model's files, so that offline a whole snapshot can be told from a part of one."""
        return self.repo_folder / ".marula" / f"{self.commit}.json"

    def _write_record(self) -> None:
        text = json.dumps({"files": self.files, "skipped": self.skipped})
        if self._listed and not _has_text(self._record, text):
            write_whole(self._record, text)

    def _use_cached(self) -> str | None:
        """Take the listing from the cache, and return the commit if the copy there is whole."""
        if not (COMMIT.fullmatch(self.commit) and self.snapshot.is_dir()):
            return None
        try:
            self._listed = self._record.exists()
            if self._listed:
                record = json.loads(self._record.read_bytes())
                self.files, self.skipped = record["files"], record["skipped"]
            else:
                # Another program downloaded it.
                local = FolderSource(self.snapshot)
                local.require_model()
                self.files, self.skipped = local.files, local.skipped
        except (MarulaError, ValueError):
            return None
        return None if self.missing else self.commit

    def _list(self, everything: bool, cached: str | None) -> None:
        ask = partial(
            HfApi(token=self._token).model_info, self.repo, revision=self.revision, files_metadata=True
        )
        with explained(self.uri):
            info = ask(timeout=TIMEOUT_WHEN_CACHED) if cached else retried(partial(ask, timeout=TIMEOUT))
        if not (info.sha and COMMIT.fullmatch(info.sha)):
            raise StorageError(f"{constants.ENDPOINT} names no commit for {self.uri}; check HF_ENDPOINT")
        self.commit = info.sha
        if cached == self.commit and self._record.exists():
            return
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        check_names(sizes, self.uri)
        chosen = self._select(sizes, everything)
        # A mirror's listing may carry no sizes.
        asked = self.metadata(name for name in chosen if sizes[name] is None)
        self.files = {name: (asked[name].size if name in asked else sizes[name]) or 0 for name in chosen}
        self._listed = True

    def _fetch_missing(self, missing: list[str], advance: Advance | None) -> None:
        needed = sum(self.files[name] for name in missing)
        if needed > free_space(self.snapshot):
            require_free(self.cache_dir, sum(self.to_download(self.blobs()).values()), self.uri)
        self._write_record()
        if advance:
            self._download(missing, advance)
        else:
            with progress(self.uri, needed) as advance:
                self._download(missing, advance)

    def _download(self, names: list[str], advance: Advance, folder: Path | None = None) -> None:
        def download(name: str) -> None:
            hf_hub_download(
                self.repo,
                name,
                revision=self.commit,
                token=self._token,
                cache_dir=self.cache_dir,
                local_dir=folder,
                # It is there, yet counts as missing: something has cut it short.
                force_download=(self.snapshot / name).exists(),
                tqdm_class=relay(advance, self.cancelled),
            )

        self._each(download, sorted(names, key=self.files.__getitem__, reverse=True))

    def _each(self, work: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
        names = list(names)
        with explained(self.uri), ThreadPoolExecutor(PARALLEL_FILES, "marula-hub") as pool:
            try:
                results = pool.map(lambda name: retried(partial(work, name)), names)
                return dict(zip(names, results, strict=True))
            except KeyboardInterrupt:
                self.cancelled.set()
                raise

    def _url(self, name: str) -> str:
        return hf_hub_url(self.repo, name, revision=self.commit)


def _has_size(path: Path, size: int) -> bool:
    """A size of 0 may also mean that the Hub gave none."""
    return path.is_file() and size in (0, path.stat().st_size)


def _has_text(path: Path, text: str) -> bool:
    return path.is_file() and path.read_text(encoding="utf-8") == text
