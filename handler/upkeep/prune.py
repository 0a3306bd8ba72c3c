"""Decides which checkpoints go, and deletes them."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ..errors import StorageError
from ..storage import locks, selection
from .checkpoints import SAMPLES, TRASH_PREFIX, Checkpoint, survey

SAMPLES_KEEP_EVERY = 1_000_000


class Action(StrEnum):
    KEEP = "keep"
    STRIP = "remove state"
    REMOVE = "remove"


@dataclass(frozen=True)
class PruneStep:
    checkpoint: Checkpoint
    action: Action
    reason: str

    @property
    def files(self) -> dict[str, int]:
        """What it deletes."""
        if self.action is Action.KEEP:
            return {}
        return self.checkpoint.state | (self.checkpoint.model if self.action is Action.REMOVE else {})

    @property
    def freed(self) -> int:
        return sum(self.files.values())


def plan(
    checkpoints: Iterable[Checkpoint], keep_last: int = 2, keep_every: int | None = None
) -> list[PruneStep]:
    """A step for each checkpoint."""
    runs: dict[tuple[str, str], list[Checkpoint]] = defaultdict(list)
    for checkpoint in sorted(checkpoints, key=lambda each: (each.number, each.path.name)):
        runs[os.path.dirname(checkpoint.path), checkpoint.kind].append(checkpoint)
    best: set[Path] = set()
    for run in runs.values():
        # Training may resume from any of the last ones, and then loads the best that it names.
        last = _newest([each for each in run if not each.flaw], keep_last)
        best.update(*(each.best for each in run if not last or each.number >= last[0].number))
    return [step for key in sorted(runs) for step in _plan_run(runs[key], keep_last, keep_every, best)]


def _newest(checkpoints: list[Checkpoint], count: int) -> list[Checkpoint]:
    """The last by step and the last by time. A restart counts steps anew, and a copy changes times."""
    by_time = sorted(checkpoints, key=lambda each: each.saved)
    paths = {each.path for each in (*checkpoints[-count:], *by_time[-count:])}
    return [each for each in checkpoints if each.path in paths]


def _plan_run(
    run: list[Checkpoint], keep_last: int, keep_every: int | None, best: set[Path]
) -> list[PruneStep]:
    every = keep_every or (SAMPLES_KEEP_EVERY if run[0].kind == SAMPLES else None)
    complete = [each for each in run if not each.flaw]
    whole = {each.path: "one of the newest" for each in _newest(complete, keep_last)}
    older = [each for each in complete if each.path not in whole]
    # The newest may have their weights and not yet their state.
    for resumable in _newest([each for each in complete if each.state], 1):
        whole.setdefault(resumable.path, "the newest with training state")
    if every:
        milestones = _milestones([each.number for each in older], every)
        staying = {older[index].path: f"nearest to {multiple:,}" for index, multiple in milestones.items()}
        staying |= {each.path: "the newest of the older ones" for each in older[-1:]}
    else:
        staying = {each.path: "no --keep-every was given" for each in older}

    def step(checkpoint: Checkpoint) -> PruneStep:
        path = checkpoint.path
        if checkpoint.flaw:
            return PruneStep(checkpoint, Action.KEEP, f"left alone: {checkpoint.flaw}")
        if reason := whole.get(path) or checkpoint.protection or (path in best and "the trainer's best"):
            return PruneStep(checkpoint, Action.KEEP, reason)
        if path in staying:
            return PruneStep(checkpoint, Action.STRIP if checkpoint.state else Action.KEEP, staying[path])
        return PruneStep(
            checkpoint, Action.REMOVE, "unrecognised files stay" if checkpoint.has_strangers else ""
        )

    return [step(each) for each in run]


def _milestones(numbers: Sequence[int], every: int) -> dict[int, int]:
    """A multiple of `every` for the index of each number that is nearest to one. The lower wins a tie."""
    nearest = {}
    for index, number in enumerate(numbers):
        # The first multiple that lies past halfway from the number before.
        multiple = ((numbers[index - 1] + number) // (2 * every) + 1) * every if index else 0
        if index + 1 == len(numbers) or 2 * multiple <= number + numbers[index + 1]:
            nearest[index] = multiple
    return nearest


def apply(
    root: Path, approved: Iterable[PruneStep], keep_last: int, keep_every: int | None
) -> list[PruneStep]:
    """Take those approved steps that a fresh plan still holds, and return them.

    Training goes on while the question waits for its answer, so the first plan may be out of date.
    """
    wanted = {step.checkpoint.path: step.files for step in approved if step.files}
    found = survey(root)
    done = []
    try:
        for path in found.trash:
            shutil.rmtree(path)
        for step in plan(found.checkpoints, keep_last, keep_every):
            if step.files == wanted.get(step.checkpoint.path):
                with locks.claim(step.checkpoint.path) as claimed:
                    if claimed:
                        _take(step)
                        done.append(step)
    except OSError as error:
        raise StorageError(f"cannot delete {error.filename}: {error.strerror}") from error
    return done


def _take(step: PruneStep) -> None:
    path = step.checkpoint.path
    if step.action is Action.REMOVE and not step.checkpoint.has_strangers:
        shutil.rmtree(path.rename(path.with_name(TRASH_PREFIX + path.name)))
        return
    # Weights go first, and else the largest file: what a kill leaves then looks neither whole nor resumable.
    files = step.files
    for name in sorted(files, key=lambda name: (not selection.is_weights(name), -files[name])):
        (path / name).unlink()
    for folder in sorted({folder for name in files for folder in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (path / folder).rmdir()
