"""`marula cache sync`, `list` and `clean`."""

import json
import re
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from ..errors import StorageError, UsageError
from ..storage import Cache, default_cache_dir
from ..storage.cache import disk_use
from ..storage.hub import hub_cache_dir
from ..storage.progress import format_size
from ..storage.publish import free_space
from ..upkeep import clean, eviction, hub_cache, sync
from ..upkeep.eviction import Item, Kind
from ..weights.shard import parse_size
from .options import AsJson, DryRun, Yes
from .plans import ask, print_rows

command = typer.Typer(add_completion=False, no_args_is_help=True, help="Show, trim or sync the model caches.")

CacheDir = Annotated[Path | None, typer.Option(help="The Hub's cache. Unset, it is where HF_HUB_CACHE says.")]
_FIGURES = ("required", "cached", "missing", "other", "free")


@command.command("sync")
def sync_command(
    model_list: Annotated[
        Path, typer.Argument(metavar="LIST", help="A text file with one org/name@revision a line.")
    ],
    reserve: Annotated[str, typer.Option(help="Disk space to leave free.")] = "10GB",
    max_size: Annotated[str | None, typer.Option(help="The most that the Hub's cache may hold.")] = None,
    cache_dir: CacheDir = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Download the listed models into the Hub's cache, evicting others only as far as that takes."""
    limits = _bytes(reserve), _bytes(max_size) if max_size else None
    folder = hub_cache_dir(cache_dir)
    models = sync.resolve(sync.read_list(model_list), folder)
    plan = sync.plan(models.values(), hub_cache.scan(folder), disk_use(folder), free_space(folder), *limits)
    figures = {name: getattr(plan, name) for name in _FIGURES}
    if as_json:
        listed = [{"uri": each.uri, "commit": each.commit, "size": each.size} for each in models]
        rest = {"evict": list(map(_describe, plan.evictions)), "frees": plan.frees, "short": plan.shortfall}
        print(json.dumps({"models": listed} | figures | rest))
    else:
        rows = [("Model", "Commit", "Size", "Missing")]
        for source, model in models.items():
            missing = sum(model.blobs[blob] for blob in model.missing)
            rows.append((source.uri, source.commit[:12], format_size(source.size), format_size(missing)))
        print_rows(rows, right=(2, 3))
        print(", ".join(f"{name} {format_size(size)}" for name, size in figures.items()))
        if plan.evictions:
            _show(plan.evictions, "To evict")
            print(f"That frees {format_size(plan.frees)}.")
    if plan.shortfall:
        raise StorageError(
            f"the list does not fit: {format_size(plan.shortfall)} would be lacking after every eviction, so "
            "nothing was changed.\nShorten the list, free some space, lower --reserve or raise --max-size."
        )
    if dry_run:
        return
    if plan.evictions or (plan.missing and sys.stdin and sys.stdin.isatty()):
        ask(f"Delete {format_size(plan.frees)} and download {format_size(plan.missing)}?", yes)
    _say_what_stayed(plan.evictions, sync.apply(models, plan, folder))
    typer.echo(f"Every listed model is in {folder}.", err=as_json)


@command.command("list")
def list_command(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """Show what the Hub's cache and Marula's own cache hold."""
    folder, cache = hub_cache_dir(cache_dir), Cache(default_cache_dir())
    items = sorted(clean.scan(folder, cache), key=lambda item: -item.size)
    if as_json:
        print(json.dumps({"items": list(map(_describe, items)), "size": eviction.total_size(items)}))
        return
    if items:
        _show(items, "Name")
    print(f"{format_size(eviction.total_size(items))} in {folder} and {cache.root}")


@command.command("clean")
def clean_command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Hub ids or URIs, as `list` shows them.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every model that is not in use.")] = False,
    unused_days: Annotated[
        float | None, typer.Option(min=0, help="Remove what has not been used for this many days.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(help="Remove the least recently used, until both caches fit in this.")
    ] = None,
    cache_dir: CacheDir = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove unfinished downloads, or the models that are named. What is in use always stays."""
    folder, cache = hub_cache_dir(cache_dir), Cache(default_cache_dir())
    since = None if unused_days is None else time.time() - unused_days * 86400
    items = clean.scan(folder, cache)
    leaving = clean.plan(items, names or (), everything, since, _bytes(max_size) if max_size else None)
    frees = eviction.freed_by(leaving, items)
    if as_json:
        print(json.dumps({"remove": list(map(_describe, leaving)), "frees": frees}))
    else:
        if leaving:
            _show(leaving, "To remove")
        print(f"The plan frees {format_size(frees)}." if leaving else "There is nothing to remove.")
        if busy := [item.name for item in items if item.protection == hub_cache.IN_USE]:
            print(f"In use, and so kept: {', '.join(busy)}")
    if leaving and not dry_run:
        ask(f"Delete {format_size(frees)}?", yes)
        removed = clean.apply(leaving, folder, cache)
        _say_what_stayed(leaving, removed)
        typer.echo(f"Freed {format_size(eviction.freed_by(removed, items))}.", err=as_json)


def _bytes(size: str) -> int:
    if re.fullmatch(r"0+ *[A-Za-z]*", size):
        return 0
    # Read as bytes, a number that was meant as gigabytes would empty the cache.
    if not size.strip()[-1:].isalpha():
        raise UsageError(f"{size!r} has no unit; write it like 50GB")
    return parse_size(size)


def _describe(item: Item) -> dict[str, object]:
    facts = {"name": item.name, "kind": item.kind, "path": str(item.path), "size": item.size}
    return facts | {"refs": item.refs, "last_used": item.last_used, "kept_because": item.protection}


def _show(items: Collection[Item], heading: str) -> None:
    rows = [(heading, "Cache", "Size", "Last used", "Refs", "")]
    for item in items:
        repo, _, commit = item.name.partition("@")
        name = f"{repo}@{commit[:12]}" if item.kind is Kind.REVISION else item.name
        day = time.strftime("%Y-%m-%d", time.localtime(item.last_used))
        rows.append(
            (name, item.kind, format_size(item.size), day, " ".join(item.refs), item.protection or "")
        )
    print_rows(rows, right=(2,))


def _say_what_stayed(planned: Collection[Item], removed: Collection[Item]) -> None:
    gone = {item.path for item in removed}
    for item in planned:
        if item.path not in gone:
            typer.echo(f"Kept {item.name}: it came into use, or you may not delete it.", err=True)
