"""`marula fetch`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..settings import load_settings
from ..storage.progress import format_size
from ..storage.publish import check_target, disk_errors, publish
from ..storage.selection import MODEL_CONFIGS
from ..storage.uris import local_path
from ..weights.checks import check_listing
from .options import AsJson, Force, fetching_environment


def command(
    uri: Annotated[str, typer.Argument(help="A Hub id (org/name@revision), a gs:// URI or a folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to make.")],
    everything: Annotated[
        bool, typer.Option("--all", help="Fetch every file, not only one set of weights with its config.")
    ] = False,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Download a model into a new folder. If it breaks off, run it again to go on."""
    inputs = [path] if (path := local_path(uri)) else []
    check_target(folder, force, inputs)
    source = load_settings(environ=fetching_environment()).fetcher().source(uri, everything)
    # A lone config is what a push that broke off leaves, unless it was asked for by name.
    first, *others = source.files or [""]
    is_one_file = not (others or source.skipped) and (first not in MODEL_CONFIGS or uri.endswith(first))
    if not (everything or is_one_file):
        check_listing(source)
    with publish(folder, force, inputs=inputs, resume=True) as partial, disk_errors(uri, folder):
        source.download(partial)
    if as_json:
        report = {"uri": source.pinned_uri, "folder": str(folder), "files": source.files}
        print(json.dumps(report | {"skipped": source.skipped, "generations": dict(source.generations)}))
    else:
        print(f"Fetched {source.pinned_uri} to {folder} ({format_size(source.size)}): {source.summary()}.")
