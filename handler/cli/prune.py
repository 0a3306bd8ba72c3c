"""`marula prune`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from ..storage.progress import format_size
from ..upkeep.checkpoints import survey
from ..upkeep.prune import PruneStep, apply, plan
from .options import AsJson, DryRun, Yes
from .plans import ask, print_rows


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="One training run, or a folder of runs.")],
    keep_last: Annotated[
        int, typer.Option(min=1, help="How many of a run's newest complete checkpoints stay whole.")
    ] = 2,
    keep_every: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Of the older ones, keep the weights of the one nearest to each multiple of this. "
            "Unset, it is 1000000 for samples_N, and checkpoint-N folders lose only their training state.",
        ),
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove old training checkpoints, and the training state of those that stay."""
    found = survey(folder)
    steps = plan(found.checkpoints, keep_last, keep_every)
    trash = sum(found.trash.values())
    freed = trash + sum(step.freed for step in steps)
    if as_json:
        print(json.dumps({"checkpoints": [_describe(step) for step in steps], "frees": freed}))
    else:
        _show(folder, steps, trash, freed)
    if dry_run or not (found.trash or any(step.files for step in steps)):
        return
    ask(f"Delete {format_size(freed)}?", yes)
    done = apply(folder, steps, keep_last, keep_every)
    if changed := sum(bool(step.files) for step in steps) - len(done):
        typer.echo(f"Left {changed} checkpoints that changed after the plan was made.", err=True)
    typer.echo(f"Freed {format_size(trash + sum(step.freed for step in done))}.", err=as_json)


def _describe(step: PruneStep) -> dict[str, object]:
    facts = {"path": str(step.checkpoint.path), "size": step.checkpoint.size}
    return facts | {"action": step.action, "frees": step.freed, "reason": step.reason}


def _show(folder: Path, steps: list[PruneStep], trash: int, freed: int) -> None:
    if not (steps or trash):
        print(f"{folder} holds no checkpoint-N or samples_N folders.")
        return
    top = os.path.join(folder.resolve(), "")
    rows = [("Checkpoint", "Size", "Action", "Frees", "Why")]
    for step in steps:
        name, size = str(step.checkpoint.path).removeprefix(top), format_size(step.checkpoint.size)
        rows.append((name, size, step.action, format_size(step.freed) if step.files else "", step.reason))
    if trash:
        rows.append(("", format_size(trash), "remove", format_size(trash), "left by a prune that was killed"))
    print_rows(rows, right=(1, 3))
    print(f"The plan frees {format_size(freed)}." if freed else "There is nothing to remove.")
