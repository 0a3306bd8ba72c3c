"""Makes the Hub's cache hold a list of models, evicting others only as far as that takes."""

import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..errors import MarulaError, StorageError, UsageError
from ..storage import locks
from ..storage.hub import HubSource
from ..storage.progress import progress
from ..storage.publish import Interrupted
from ..storage.uris import parse_hub_id
from ..weights.configs import ADAPTER_CONFIG, CONFIG, source_config
from ..weights.sources import base_at
from . import eviction, hub_cache
from .eviction import Item, Kind

log = logging.getLogger(__name__)

MAX_LIST_BYTES = 1_000_000
MARGIN_PERCENT = 5
_PARALLEL_MODELS = 4


@dataclass(frozen=True)
class Wanted:
    """A listed model. `blobs` has the size of each real file that it needs, there or not."""

    snapshot: Path
    revision: str
    blobs: Mapping[Path, int]
    missing: frozenset[Path]


@dataclass(frozen=True)
class SyncPlan:
    required: int
    cached: int
    missing: int
    other: int
    free: int
    evictions: list[Item]
    frees: int
    # The bytes that would still be lacking with every eviction. Unless it is 0, nothing is evicted.
    shortfall: int


def read_list(path: Path) -> list[str]:
    """The Hub ids in a text file, each once."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_LIST_BYTES + 1)
        if len(raw) > MAX_LIST_BYTES:
            raise UsageError(f"{path} is no list of models: it has more than {MAX_LIST_BYTES} bytes")
        lines = raw.decode("utf-8-sig").splitlines()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it with the encoding UTF-8") from None
    uris: dict[tuple[str, str], str] = {}
    for number, line in enumerate(lines, 1):
        if uri := re.sub(r"(^|\s)#.*", "", line).strip():
            try:
                uris.setdefault(parse_hub_id(uri), uri)
            except UsageError:
                raise UsageError(
                    f"{path}, line {number}: {uri[:80]!r} is no Hub id; write one org/name[@revision] a line"
                ) from None
    if not uris:
        raise UsageError(f"{path} lists no models. To empty the cache, use `marula cache clean --all`.")
    return list(uris.values())


def resolve(uris: Sequence[str], cache_dir: Path) -> dict[HubSource, Wanted]:
    """Ask the Hub what each model needs, and each adapter's base. It fails unless all can be downloaded."""
    models: dict[HubSource, Wanted] = {}
    faults: list[str] = []

    def add(uri: str, listed: bool = True) -> str | None:
        try:
            source = HubSource(uri, cache_dir=cache_dir, online=True)
            source.require_model()
            blobs = source.blobs()
            sizes = {blob: source.files[name] for name, blob in blobs.items()}
            models[source] = Wanted(
                source.snapshot, source.revision, sizes, frozenset(source.to_download(blobs))
            )
            return _base_of(source)
        except MarulaError as error:
            evictable = os.path.exists(cache_dir / f"models--{uri.partition('@')[0].replace('/', '--')}")
            if listed or evictable or isinstance(error, Interrupted):
                faults.append(str(error))
            else:
                # It may be a folder on the machine that trained the adapter.
                log.warning("A listed adapter's base is left out: %s", error)
            return None

    with ThreadPoolExecutor(2 * _PARALLEL_MODELS) as pool:
        bases = set(filter(None, pool.map(add, uris)))
        repos = {source.repo for source in models}
        list(pool.map(lambda uri: add(uri, listed=False), [b for b in bases if b.split("@")[0] not in repos]))
    if faults:
        lines = ["nothing was changed, since the list cannot be resolved:", *sorted(faults)]
        raise StorageError("\n".join(lines))
    return dict(sorted(models.items(), key=lambda pair: pair[0].uri))


def _base_of(source: HubSource) -> str | None:
    config = {} if CONFIG in source.files else source_config(source, ADAPTER_CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    look_at = partial(HubSource, cache_dir=source.cache_dir, online=True)
    return base_at(str(base), revision, look_at) if base else None


def plan(
    wanted: Collection[Wanted],
    items: Collection[Item],
    used: int,
    free: int,
    reserve: int,
    max_size: int | None,
) -> SyncPlan:
    """`used` is what the whole cache takes of the disk, and `free` is what is left there."""
    blobs = {blob: size for model in wanted for blob, size in model.blobs.items()}
    required = sum(blobs.values())
    missing = sum(blobs[blob] for blob in frozenset().union(*(model.missing for model in wanted)))
    need = missing + -(-missing * MARGIN_PERCENT // 100) + reserve - free
    if max_size is not None:
        need = max(need, used + missing - max_size)
    # A damaged repository is one item, whose path is the repository's own.
    listed = {path for model in wanted for path in (model.snapshot, model.snapshot.parents[1])}
    items = [replace(item, protection="listed") if item.path in listed else item for item in items]
    branches = {(model.snapshot.parent, model.revision) for model in wanted}

    def order(item: Item, size: int) -> tuple:
        # The copy that a listed branch has moved on from is the one that works until the download ends.
        superseded = any((item.path.parent, ref) in branches for ref in item.refs)
        return item.kind is not Kind.LEFTOVERS, superseded, -size

    evictions = eviction.choose(items, need, order, blobs)
    frees = eviction.freed_by(evictions, items, blobs)
    shortfall = max(need - frees, 0)
    if shortfall:
        evictions, frees = [], 0
    cached = required - missing
    return SyncPlan(required, cached, missing, max(used - cached, 0), free, evictions, frees, shortfall)


def apply(models: Mapping[HubSource, Wanted], approved: SyncPlan, cache_dir: Path) -> list[Item]:
    """Evict, then download. Returns the items that were evicted."""
    if approved.evictions:
        # Once a new snapshot links to the files that it shares with an old one, they outlive that one.
        for source in models:
            source.link_cached()
    evicted = hub_cache.remove(cache_dir, approved.evictions)
    with progress("Downloading", approved.missing) as advance, ThreadPoolExecutor(_PARALLEL_MODELS) as pool:
        try:
            list(pool.map(lambda source: locks.release(source.fetch(advance)), models))
        except KeyboardInterrupt:
            for source in models:
                source.cancelled.set()
            raise
    return evicted
