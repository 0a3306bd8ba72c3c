"""`marula push`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from ..storage.progress import format_size
from .options import AsJson, Force


def command(
    path: Annotated[Path, typer.Argument(help="A file, or a folder whose every file is copied.")],
    uri: Annotated[str, typer.Argument(help="gs://BUCKET/PATH. A file goes into it if it ends in a slash.")],
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Upload a file or folder to a bucket. If it breaks off, run it again to go on."""
    from ..storage.push import push

    pushed = push(path, uri, force)
    if as_json:
        print(json.dumps(dataclasses.asdict(pushed)))
    else:
        counts = f"{len(pushed.uploaded)} uploaded, {len(pushed.unchanged)} already there"
        print(f"Pushed {path} to {pushed.uri} ({format_size(pushed.size)}): {counts}.")
