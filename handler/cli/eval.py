"""`marula eval`."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..archive.layout import is_archive
from ..archive.trial import neutral_environment
from ..errors import UsageError
from ..logs import configure_logging
from ..offline.evaluation.candidates import Candidate, Finder
from ..offline.evaluation.examples import Examples
from ..settings import load_settings
from . import options


def command(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Models, adapters, archives, or a Trainer's output_dir."),
    ],
    data: Annotated[str, typer.Option(metavar="FILE", help="Held-out rows: .jsonl, .csv, .tsv or .txt.")],
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Exit with 1 if the best is worse than this.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The adapters' base, if not the one that they name.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write the curve and the answers that changed.")
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Let a classifier cut texts that are too long, as in training.")
    ] = False,
    task: options.Task = None,
    precision: options.Precision = None,
    quantization: options.Quantization = None,
    trust_remote_code: options.TrustRemoteCode = None,
    as_json: options.AsJson = False,
) -> None:
    """Rank checkpoints on held-out data, at the precision in which they will be served."""
    serving = {"task": task, "precision": precision, "quantization": quantization}
    finder = Finder(serving | {"trust_remote_code": trust_remote_code}, neutral_environment(), base)
    settings = load_settings(finder.flags, environ=finder.environ)
    configure_logging(settings)
    if report and not (report.suffix.lower() in (".html", ".htm") and report.parent.is_dir()):
        raise UsageError(
            f"--report takes a name that ends in .html, in a folder that exists, and not {report}"
        )
    examples, candidates = Examples(data, settings.fetcher()), finder.candidates(models)
    gate = finder.one(baseline, "baseline") if baseline else None

    from ..offline.evaluation.report import page, table
    from ..offline.evaluation.run import Evaluation

    ranking = Evaluation(examples, whole_answers=bool(report), truncate=truncate).rank(candidates, gate)
    found = ranking.describe() | {"pack": _pack_command(ranking.best, base, serving)}
    print(json.dumps(found, indent=2) if as_json else table(found))
    if report:
        try:
            report.write_text(page(ranking), encoding="utf-8", errors="replace")
        except OSError as error:
            raise UsageError(f"cannot write {report}: {error.strerror}") from None
    if ranking.worse_than_baseline:
        print(f"{ranking.best.name}, the best, is worse than {baseline}.", file=sys.stderr)
        raise typer.Exit(1)
    if found["pack"] and not as_json:
        print(f"\nTo pack the best:\n  {found['pack']}")


def _pack_command(best: Candidate, base: str | None, serving: dict[str, str | None]) -> str | None:
    if is_archive(best.uri):
        return None
    model = [base, "--adapter", best.uri] if base and best.settings.adapter else [best.uri]
    flags = [word for name, value in serving.items() if value for word in (f"--{name}", value)]
    return shlex.join(["marula", "pack", *model, *flags])
