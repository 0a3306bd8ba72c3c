"""`marula push`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from ..archive.layout import is_archive
from ..storage.progress import abridge, format_size
from .options import AsJson, Force, Include


def command(
    path: Annotated[Path, typer.Argument(help="A model's folder, a folder of models, or one file.")],
    uri: Annotated[str, typer.Argument(help="gs://BUCKET/PATH. A file goes into it if it ends in a slash.")],
    include: Include = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Upload a file or folder to a bucket. If it breaks off, run it again to go on."""
    from ..storage.push import push

    # What an unpacked archive holds was chosen when it was packed.
    pushed = push(path, uri, force, ["*"] if is_archive(str(path)) and path.is_dir() else include or ())
    if as_json:
        print(json.dumps(dataclasses.asdict(pushed)))
    else:
        counts = f"{len(pushed.uploaded)} uploaded, {len(pushed.unchanged)} already there"
        print(f"Pushed {path} to {pushed.uri} ({format_size(pushed.size)}): {counts}.")
        for label, names in (("Deleted, of the old model", pushed.deleted), ("Left out", pushed.left_out)):
            if names:
                print(f"{label}: {abridge(names, 10)}")
