"""`marula export`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ..archive.layout import is_archive
from ..archive.read import archive_settings, open_archive
from ..errors import UsageError
from ..settings import Settings, load_settings, variables_of
from ..storage.progress import format_size
from ..storage.publish import check_target
from ..storage.uris import local_path
from ..weights.shard import DEFAULT_SHARD_SIZE, parse_size
from ..weights.sources import name_base, resolve_sources
from .options import AsJson, Force, MaxShardSize, Model, Task, TrustRemoteCode

_MODES = ("awq", "8bit", "4bit")
# What is served here says nothing about what is to be written.
_FLAGS_ONLY = ("task", "adapter", "adapters", "precision", "quantization")


def command(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to make.")],
    adapter: Annotated[str | None, typer.Option(metavar="URI", help="The adapter for --merge.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold the adapter into the weights.")] = False,
    task: Task = None,
    precision: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16. Unset, it is the checkpoint's.")
    ] = None,
    quantization: Annotated[str | None, typer.Option(help="awq, 8bit or 4bit.")] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to calibrate AWQ and measure perplexity on.")
    ] = None,
    max_perplexity_ratio: Annotated[
        float, typer.Option(min=1, help="Keep no model whose perplexity grows by more than this factor.")
    ] = 1.5,
    tokenizer: Annotated[
        Path | None,
        typer.Option(metavar="DIR", exists=True, file_okay=False, help="For a checkpoint that has none."),
    ] = None,
    max_shard_size: MaxShardSize = DEFAULT_SHARD_SIZE,
    trust_remote_code: TrustRemoteCode = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write a complete model folder from a model or a training checkpoint: merged, cast or quantized."""
    shard_size = parse_size(max_shard_size)
    # An archive is read from its unpacked copy, which is all that the export itself sees.
    check_target(output, force, filter(None, [local_path(model)]))
    flags = {
        "model": model,
        "adapter": adapter,
        "task": task,
        "precision": precision,
        "quantization": quantization,
    }
    settings = name_base(_settings(flags | {"trust_remote_code": trust_remote_code}))
    if settings.quantization not in (None, *_MODES):
        raise UsageError(
            f"quantization {settings.quantization} cannot be exported; choose from: {', '.join(_MODES)}"
        )
    if settings.adapter and not merge:
        raise UsageError("there is an adapter: fold it in with --merge, or keep it apart with `marula pack`")
    if merge and not settings.adapter:
        raise UsageError("--merge needs an adapter: give its folder as MODEL, or name it with --adapter")
    sources = resolve_sources(settings)

    from ..export.run import ExportOptions, export

    report = export(sources, output, ExportOptions(shard_size, max_perplexity_ratio, text, tokenizer, force))
    if as_json:
        print(json.dumps(asdict(report), indent=2))
        return
    before, after = report.perplexity_before, report.perplexity_after
    form = ", ".join(
        filter(None, (report.precision, report.quantization, report.merged and "adapter merged"))
    )
    print(f"Wrote {output} ({format_size(sum(report.files.values()))}; {form})")
    print(f"Perplexity: {before:.2f} before, {after:.2f} after ({after / before - 1:+.1%})")


def _settings(flags: dict[str, Any]) -> Settings:
    ignored = {variable for name in _FLAGS_ONLY for variable in variables_of(name)}
    environ = {name: value for name, value in os.environ.items() if name not in ignored}
    settings = load_settings(flags, environ=environ)
    if not is_archive(flags["model"]):
        return settings
    packed = archive_settings(open_archive(flags["model"], settings.fetcher()))
    return load_settings(
        flags, {name: packed.get(name) for name in ("model", "adapter", "task", "pins")}, environ
    )
