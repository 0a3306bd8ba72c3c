"""What the Hub's cache holds, and deleting from it through huggingface_hub."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from huggingface_hub import CachedRepoInfo, HFCacheInfo, scan_cache_dir

from ..errors import StorageError
from ..storage import locks
from .eviction import Item, Kind

IN_USE = "in use"
# Each repository's lock takes a file descriptor.
_REPOS_AT_ONCE = 64


def scan(cache_dir: Path) -> list[Item]:
    """Each revision, each model's unfinished downloads, and each model that the library cannot read."""
    if not cache_dir.exists():
        return []
    readable = {repo.repo_path: repo for repo in _scan(cache_dir).repos}
    damaged = {path for path in cache_dir.glob("models--*") if path.is_dir() and path not in readable}
    items = []
    for folder in sorted(readable.keys() | damaged):
        repo = readable.get(folder)
        protection = _protection(folder, repo)
        for item in _items_of(repo) if repo else [_damaged(folder)]:
            busy = any(map(locks.in_use, _snapshots(item)))
            items.append(replace(item, protection=protection or (IN_USE if busy else None)))
    return items


def remove(cache_dir: Path, items: Iterable[Item]) -> list[Item]:
    """Delete those items that are still unused, and return them."""
    by_repo: dict[Path, list[Item]] = defaultdict(list)
    for item in items:
        by_repo[cache_dir / item.path.relative_to(cache_dir).parts[0]].append(item)
    folders, removed = list(by_repo), []
    for start in range(0, len(folders), _REPOS_AT_ONCE):
        with ExitStack() as claims:
            # With a repository's folder claimed, no fetch can begin to use any part of it.
            mine = [
                f for f in folders[start : start + _REPOS_AT_ONCE] if claims.enter_context(locks.claim(f))
            ]
            info = _scan(cache_dir)
            for folder in mine:
                idle = [item for item in by_repo[folder] if not any(map(locks.in_use, _snapshots(item)))]
                if not _downloading(folder):
                    removed += _delete(info, folder, idle)
    return removed


def _scan(cache_dir: Path) -> HFCacheInfo:
    try:
        return scan_cache_dir(cache_dir)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot read the Hub cache {cache_dir}: {error}") from error


def _delete(info: HFCacheInfo, folder: Path, items: list[Item]) -> list[Item]:
    repo = next((each for each in info.repos if each.repo_path == folder), None)
    # A fork has the same commits, and the library would delete from whichever it met first.
    info = replace(info, repos=frozenset([repo] if repo else []))
    items = [item for item in items if (item.kind is Kind.DAMAGED) == (repo is None)]
    strategy = info.delete_revisions(*(item.path.name for item in items if item.kind is Kind.REVISION))
    # A snapshot may link to a file of the user's, outside the cache.
    blobs = {blob for blob in strategy.blobs if blob.parent == folder / "blobs"}
    if repo and not strategy.repos and any(item.kind is Kind.LEFTOVERS for item in items):
        blobs.update(_leftovers(repo))
    whole = frozenset([folder]) if items and repo is None else strategy.repos
    replace(strategy, blobs=frozenset(blobs), repos=whole).execute()
    # The library only logs what it may not delete.
    return [item for item in items if item.kind is Kind.LEFTOVERS or not item.path.exists()]


def _items_of(repo: CachedRepoInfo) -> list[Item]:
    cache_dir = repo.repo_path.parent
    items = [
        Item(
            f"{repo.repo_id}@{revision.commit_hash}",
            Kind.REVISION,
            revision.snapshot_path,
            _real_files((file.blob_path for file in revision.files), cache_dir),
            max(
                [
                    revision.snapshot_path.stat().st_mtime,
                    *(file.blob_last_accessed for file in revision.files),
                ]
            ),
            tuple(sorted(revision.refs)),
        )
        for revision in sorted(repo.revisions, key=lambda revision: revision.commit_hash)
    ]
    if blobs := _real_files(_leftovers(repo), cache_dir):
        items.append(Item(repo.repo_id, Kind.LEFTOVERS, repo.repo_path / "blobs", blobs, repo.last_modified))
    return items


def _leftovers(repo: CachedRepoInfo) -> list[Path]:
    """Files that no snapshot has: those of downloads that broke off."""
    used = {file.blob_path.resolve() for revision in repo.revisions for file in revision.files}
    return [path for path in (repo.repo_path / "blobs").glob("*") if path.resolve() not in used]


def _damaged(folder: Path) -> Item:
    files = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    name = folder.name.removeprefix("models--").replace("--", "/")
    return Item(name, Kind.DAMAGED, folder, _real_files(files, folder.parent), folder.stat().st_mtime)


def _real_files(paths: Iterable[Path], cache_dir: Path) -> dict[Path, int]:
    sizes = {}
    for path in paths:
        with suppress(OSError):
            if (real := Path(os.path.realpath(path))).is_relative_to(cache_dir):
                sizes[real] = real.stat().st_size
    return sizes


def _snapshots(item: Item) -> Collection[Path]:
    """The folders that a server may hold, and that would go with the item."""
    if item.kind is Kind.DAMAGED:
        return [path for path in item.path.glob("snapshots/*") if path.is_dir()]
    return [item.path] if item.kind is Kind.REVISION else []


def _protection(folder: Path, repo: CachedRepoInfo | None) -> str | None:
    if repo and repo.repo_type != "model":
        return f"a {repo.repo_type}"
    if any(path.is_symlink() for path in (folder, folder / "blobs", folder / "snapshots")):
        return "a link to another place"
    return "being downloaded" if locks.in_use(folder) or _downloading(folder) else None


def _downloading(folder: Path) -> bool:
    """Whether any program holds one of the library's own locks in this repository."""
    for path in (folder.parent / ".locks" / folder.name).glob("*.lock"):
        try:
            with FileLock(path, timeout=0):
                pass
        except OSError:
            # It is held, or it is another user's and nothing can be known.
            return True
    return False
