"""`marula shard`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..archive.convert import convert
from ..errors import UsageError
from ..storage import FolderSource
from ..storage.progress import abridge, format_size
from ..storage.publish import publish
from ..storage.secrets import refuse_secrets
from ..storage.selection import is_weights
from ..storage.shipping import shippable
from ..weights.shard import DEFAULT_SHARD_SIZE, parse_size, paths_of, plan_model, unchanged, write_files
from .options import AsJson, Force, Include, MaxShardSize


def command(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A model folder, or one file of weights.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to make.")],
    max_shard_size: MaxShardSize = DEFAULT_SHARD_SIZE,
    include: Include = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Split or re-split weights into standard safetensors shards. .bin and .pt files are converted."""
    limit = parse_size(max_shard_size)
    if not source.exists():
        raise UsageError(f"{source} does not exist. To shard a remote model, `marula fetch` it first.")
    model = shippable({"model": FolderSource(source)}, include or ())["model"]
    refuse_secrets(model)
    inputs = paths_of(model)
    with publish(target, force, model.size, inputs) as folder, unchanged(inputs):
        planned = plan_model(model, limit, partial(convert, folder.parent))
        write_files(planned, folder)
    sizes = {each.name: each.size for each in planned}
    if as_json:
        print(json.dumps({"output": str(target), "files": sizes, "left_out": model.skipped}, indent=2))
        return
    weights = [name for name in sizes if is_weights(name)]
    print(f"Wrote {target} ({format_size(sum(sizes.values()))}), with the weights in {abridge(weights)}")
    if model.skipped:
        print(f"Left out: {abridge(model.skipped, 10)}")
