"""Lays a model out in standard safetensors shards, by byte ranges: no tensor is ever loaded."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..errors import ModelError, UsageError
from ..storage import FolderSource
from ..storage.progress import progress
from .checks import check_source
from .configs import CONFIG, Config, source_config
from .header import DTYPE_BITS, Header, Tensor, encode_header, most_bytes
from .pieces import PlannedFile, Range
from .sets import WeightSet, read_headers, tensors_of, weight_sets

# Takes a folder and the names of pickled files in it. Returns a folder with safetensors under those names.
Convert = Callable[[Path, list[str]], Path]

DEFAULT_SHARD_SIZE = "5GB"
MAX_SHARDS = 10_000
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", re.IGNORECASE | re.ASCII)
_STEM = re.compile(r"(diffusion_pytorch_model|adapter_model|pytorch_lora_weights|pytorch_model|model)\b")
# PEFT and diffusers read an adapter from one file only.
_NEVER_SPLIT = ("adapter_model", "pytorch_lora_weights")
# Room for the header's length, its braces and its padding.
_FRAME_BYTES = 24


def parse_size(text: str) -> int:
    """`5GB` counts in powers of 1000, and `5GiB` in powers of 1024."""
    match = _SIZE.fullmatch(text.strip())
    power = " kmgt".index((match[2] or " ").lower()) if match else 0
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
    if size < 1:
        raise UsageError(f"{text!r} is no size; write it like 5GB, 1.5GiB or 500MB")
    return size


def plan_model(
    source: FolderSource, max_shard_size: int | None, convert: Convert | None = None
) -> list[PlannedFile]:
    """Every file of the model, with its weights in shards of up to `max_shard_size` bytes.

    Without a size, as for an adapter, each set of weights becomes one file.
    """
    model = source.without_included()
    check_source(model)
    sets = weight_sets(model)
    replaced = {name for each in sets for name in (each.name, *each.files)}
    planned = [
        PlannedFile(name, ranges=(Range(source.root / name, 0, size),))
        for name, size in source.files.items()
        if name not in replaced
    ]
    for weights in sets:
        # A lone file under a name of its author's choosing is the model, unless the config names it.
        alone = sum(each.folder == weights.folder for each in sets) == 1
        named = "transformers_weights" in source_config(source, posixpath.join(weights.folder, CONFIG))
        stem = _stem(weights.name, rename=alone and not named and max_shard_size is not None)
        limit = max_shard_size if _STEM.fullmatch(stem) and stem not in _NEVER_SPLIT and not named else None
        origin = _converted(source.root, weights, convert) if weights.pickled else source
        headers = read_headers(origin, weights)
        planned += _plan_set(
            origin.root, headers, posixpath.join(weights.folder, stem), limit, weights.metadata
        )
    if len({each.name for each in planned}) < len(planned):
        raise ModelError(f"{source.uri} holds two sets of weights under one name; remove one")
    return sorted(planned, key=lambda each: each.name)


def paths_of(source: FolderSource) -> set[Path]:
    """What no output may replace. The folders count too, because the files may be links that lead out."""
    files = {source.root / name for name in source.files}
    return files | {path.parent for path in files}


@contextmanager
def unchanged(paths: Iterable[Path]) -> Iterator[None]:
    """Refuse what was made from files that a trainer, say, saved over in the meantime."""

    def stamp(path: Path) -> tuple[int, int, int] | None:
        status = path.stat() if path.is_file() else None
        return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None

    before = {path: stamp(path) for path in paths}
    yield
    for path, earlier in before.items():
        if stamp(path) != earlier:
            raise ModelError(f"{path} changed while it was read. Try again when nothing is writing to it.")


def write_files(planned: list[PlannedFile], folder: Path) -> None:
    with progress(folder.name, sum(each.size for each in planned)) as advance:
        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        try:
            list(threads.map(lambda each: each.write(folder, advance), planned))
        finally:
            threads.shutdown(cancel_futures=True)


def _stem(name: str, rename: bool) -> str:
    """The name under which the libraries look for these weights, with no variant and no suffix."""
    base = posixpath.basename(name)
    if match := _STEM.match(base):
        return "model" if match[1] == "pytorch_model" else match[1]
    return "model" if rename else base.removesuffix(".index.json").rpartition(".")[0]


def _converted(root: Path, weights: WeightSet, convert: Convert | None) -> FolderSource:
    if convert is None:
        raise ModelError(f"{root / weights.name} is not in safetensors form; convert it with `marula shard`")
    converted = FolderSource(convert(root, weights.files), everything=True)
    converted.uri = str(root)
    return converted


def _plan_set(
    root: Path, headers: dict[str, Header], stem: str, limit: int | None, index_metadata: Config
) -> list[PlannedFile]:
    metadata = {key: value for header in headers.values() for key, value in header.metadata.items()}
    tensors = sorted(tensors_of(headers), key=lambda tensor: tensor.name)

    def shard(name: str, members: list[Tensor]) -> PlannedFile:
        # The widest first, as the library stores them, so that every tensor is aligned.
        members = sorted(members, key=lambda tensor: -DTYPE_BITS[tensor.dtype])
        return PlannedFile(name, encode_header(members, metadata), _ranges(root, members))

    groups = _group(tensors, limit, len(encode_header([], metadata)) + _FRAME_BYTES) if limit else [tensors]
    if len(groups) == 1:
        return [shard(f"{stem}.safetensors", tensors)]
    if len(groups) > MAX_SHARDS:
        raise UsageError(
            f"that would make {len(groups)} shards, and the limit is {MAX_SHARDS}; give a larger size"
        )
    names = [f"{stem}-{number + 1:05d}-of-{len(groups):05d}.safetensors" for number in range(len(groups))]
    index = {
        "metadata": index_metadata | {"total_size": sum(tensor.size for tensor in tensors)},
        "weight_map": {
            tensor.name: posixpath.basename(name)
            for name, members in zip(names, groups, strict=True)
            for tensor in members
        },
    }
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    return [*map(shard, names, groups), PlannedFile(f"{stem}.safetensors.index.json", text.encode())]


def _group(tensors: list[Tensor], limit: int, overhead: int) -> list[list[Tensor]]:
    """Fill each shard in turn. A tensor that is larger than a shard gets one to itself."""
    groups: list[list[Tensor]] = [[]]
    used = overhead
    for tensor in tensors:
        size = most_bytes(tensor, limit)
        if groups[-1] and used + size > limit:
            groups.append([])
            used = overhead
        groups[-1].append(tensor)
        used += size
    return groups


def _ranges(root: Path, tensors: Iterable[Tensor]) -> tuple[Range, ...]:
    """Tensors that lie side by side in the input are copied as one range."""
    ranges: list[Range] = []
    for tensor in tensors:
        path = root / tensor.file
        if ranges and (ranges[-1].path, ranges[-1].offset + ranges[-1].size) == (path, tensor.offset):
            ranges[-1] = replace(ranges[-1], size=ranges[-1].size + tensor.size)
        else:
            ranges.append(Range(path, tensor.offset, tensor.size))
    return tuple(ranges)
