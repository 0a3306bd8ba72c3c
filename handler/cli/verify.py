"""`marula verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ..archive.trial import neutral_environment
from ..archive.verify import Verification
from ..errors import UsageError
from ..messages import Json
from ..settings import load_settings
from . import options

MAX_PROMPTS = 1000


def command(
    archive: Annotated[
        str, typer.Argument(metavar="FILE.mar", help="Local or gs://, or an unpacked folder.")
    ],
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The source model, if not the one that was packed.")
    ] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]URI", help="Likewise, the source of an adapter.")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="Use this in place of the samples; repeat for more.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A prompt on each line, or in a .jsonl an instance.")
    ] = None,
    tolerance: Annotated[float | None, typer.Option(min=0, help="The most drift to accept.")] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail if something could not be checked.")
    ] = False,
    backend: Annotated[str | None, typer.Option(help="auto, torchserve or embedded.")] = None,
    trust_remote_code: options.TrustRemoteCode = None,
    hooks: options.Hooks = None,
    as_json: options.AsJson = False,
) -> None:
    """Check an archive's files, start it on TorchServe, and compare its answers with the source model's."""
    flags = {"model": against, "backend": backend, "trust_remote_code": trust_remote_code, "hooks": hooks}
    settings = load_settings(flags | options.adapter_flags(adapter), environ=neutral_environment())
    instances = [{"prompt": text} for text in prompt or ()] + (_read_prompts(prompts) if prompts else [])
    if len(instances) > MAX_PROMPTS:
        raise UsageError(f"that is {len(instances)} prompts, and the limit is {MAX_PROMPTS}")
    checks = []
    for check in Verification(archive, settings, instances, tolerance).checks():
        checks.append(check)
        if not as_json:
            print(f"{check.status:<11}{check.subject}: {check.detail}", flush=True)
    statuses = {check.status for check in checks}
    verdict = (
        "failed" if "failed" in statuses else "partly verified" if "unchecked" in statuses else "verified"
    )
    report = {"archive": archive, "verdict": verdict, "checks": [asdict(check) for check in checks]}
    print(json.dumps(report, indent=2) if as_json else f"{archive}: {verdict}")
    if verdict == "failed" or (strict and verdict != "verified"):
        raise typer.Exit(1)


def _read_prompts(path: Path) -> list[Json]:
    lines = options.read_lines(path)
    instances = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            instance = json.loads(line) if path.suffix.lower() == ".jsonl" else line
        except (ValueError, RecursionError):
            instance = None
        if not isinstance(instance, str | dict):
            raise UsageError(f"line {number} of {path} is neither a JSON object nor a JSON string")
        instances.append({"prompt": instance} if isinstance(instance, str) else instance)
    if not instances:
        raise UsageError(f"{path} holds no prompts")
    return instances
