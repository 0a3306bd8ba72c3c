"""`marula pack`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..archive.pack import default_name, pack
from ..errors import UsageError
from ..settings import load_settings
from ..storage.progress import abridge, format_size
from ..weights.shard import DEFAULT_SHARD_SIZE, parse_size
from . import options

MODEL_STORE = Path("model_store")


def command(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A folder, a Hub id or a gs:// prefix. Without one, the archive reads MODEL_ID.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.mar", help="Default: model_store/NAME.mar.")
    ] = None,
    task: options.Task = None,
    precision: options.Precision = None,
    quantization: options.Quantization = None,
    adapter: options.Adapters = None,
    hooks: options.Hooks = None,
    include: options.Include = None,
    max_model_len: Annotated[
        int | None, typer.Option(help="Serve a shorter context than the model's.")
    ] = None,
    max_shard_size: options.MaxShardSize = DEFAULT_SHARD_SIZE,
    thin: Annotated[bool, typer.Option("--thin", help="Hold pinned URIs in place of the files.")] = False,
    unpacked: Annotated[
        bool, typer.Option("--unpacked", help="Write a folder, which is served with no copy.")
    ] = False,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a model and its adapters to a .mar that a stock TorchServe can serve."""
    flags: dict[str, Any] = {
        "model": model,
        "task": task,
        "precision": precision,
        "quantization": quantization,
    }
    flags |= {"max_model_len": max_model_len, "hooks": hooks, **options.adapter_flags(adapter)}
    # Only flags say what an archive holds. The environment just says how to fetch it.
    settings = load_settings(flags, environ=options.fetching_environment())
    if output is None:
        if not (named := settings.model or settings.adapter):
            raise UsageError("give a MODEL, or name the archive with -o FILE.mar")
        output = MODEL_STORE / (default_name(named) + ("" if unpacked else ".mar"))
    if (output.suffix == ".mar") == unpacked:
        raise UsageError("TorchServe needs the name of an archive, and of no unpacked folder, to end in .mar")

    packed = pack(settings, output, parse_size(max_shard_size), thin, unpacked, force, include or ())
    manifest = packed.manifest
    if as_json:
        left_out = {folder: source.skipped for folder, source in packed.sources.items()}
        print(json.dumps({"output": str(output), **manifest.model_dump(), "left_out": left_out}, indent=2))
        return
    for folder, source in packed.sources.items():
        print(f"{folder}: {source.pinned_uri}: {source.summary()}")
        if source.skipped:
            print(f"  left out: {abridge(source.skipped, 10)}")
    if hooks:
        print(f"hooks: {hooks}; serve the archive with --trust-remote-code")
    serves = manifest.settings.task or "the model that MODEL_ID names when it starts"
    print(f"Wrote {output} ({format_size(manifest.size)}), which serves {serves}")
