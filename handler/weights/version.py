"""A short name for one state of a model's or an adapter's files, the same on every machine."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from ..storage import FolderSource
from ..storage.fingerprint import extend_crc32c
from ..storage.selection import is_weights
from ..storage.shipping import is_read_by_loaders
from .header import read_header

# Reading all of a larger file again would slow the start.
_WHOLE_BYTES = 64 * 2**20
_SAMPLE_BYTES = 1024
_BLIND_SAMPLES = 1024


def version_of(folder: Path, *details: object) -> str:
    """It covers `details`, the configs and the tokenizer. Of large weights it samples every tensor."""
    source, digest = FolderSource(folder), hashlib.sha256(repr(details).encode())
    for name, size in sorted(source.files.items()):
        if is_weights(name) or is_read_by_loaders(name):
            digest.update(repr((name, size)).encode())
            for part in _contents(source.root / name, size):
                digest.update(part)
    return digest.hexdigest()[:12]


def _contents(path: Path, size: int) -> Iterator[bytes]:
    if size <= _WHOLE_BYTES:
        yield extend_crc32c(0, path, 0, size).to_bytes(4)
        return
    with path.open("rb", buffering=0) as file:

        def read(start: int, end: int) -> bytes:
            file.seek(start)
            return file.read(end - start)

        if path.suffix == ".safetensors":
            tensors = read_header(read, path.name, size).tensors
            starts = [
                each.offset + max(each.size - _SAMPLE_BYTES, 0) * half // 2
                for each in tensors
                for half in range(3)
            ]
        else:
            starts = [size * part // _BLIND_SAMPLES for part in range(_BLIND_SAMPLES)]
        for start in starts:
            yield read(start, start + _SAMPLE_BYTES)
