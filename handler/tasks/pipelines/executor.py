"""Runs the `forward` stage of a pipeline: alike inputs in batches, and long calls by turns."""

from collections import deque
from collections.abc import Generator, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from ...adapters.bank import Adapter, AdapterBank
from ...engine.time_slices import add_pauses, in_slices
from ...errors import MarulaError
from ...failures import explain
from ...messages import Json
from ..base import Job

# Each started call holds its activations and its KV cache.
_CALLS_OF_A_LANE = 2

# What `forward` gave for each piece of an instance.
Outputs = list[Any]


@dataclass(eq=False)
class Work:
    """One instance, after the pipeline's `preprocess`."""

    pipeline: Any
    adapter: Adapter | None
    # The model's inputs. Some pipelines cut a long input into several.
    pieces: list[Mapping[str, Any]]
    forward_options: Json
    postprocess_options: Json
    # The most instances in its batch.
    max_rows: int
    # Long ones have a lane of their own, so that a short one never waits for their end.
    is_long: bool
    # What the task wants to know again when it words the result.
    notes: Json

    @cached_property
    def size(self) -> int:
        return sum(each.nbytes for piece in self.pieces for each in piece.values() if torch.is_tensor(each))

    @cached_property
    def batch_key(self) -> Hashable:
        """Only inputs of one shape share a batch, since padding changes some models' answers."""
        if len(self.pieces) > 1 or self.max_rows == 1:
            return id(self)
        shapes = {name: getattr(each, "shape", each) for name, each in self.pieces[0].items()}
        return self.adapter, repr(shapes), repr(self.forward_options)


@dataclass(eq=False)
class _Batch:
    rows: list[Job]
    slices: Generator[None, None, list[Outputs]]
    removed: set[Job] = field(default_factory=set)


class PipelineExecutor:
    def __init__(self, model: Any, bank: AdapterBank) -> None:
        self._bank, self._generates = bank, model.can_generate()
        if self._generates:
            add_pauses(model)
        self._waiting: dict[Job, None] = {}
        self._lanes: dict[bool, deque[_Batch]] = {False: deque(), True: deque()}
        # Jobs whose batch failed. Each is tried again alone, so that only the culprit fails.
        self._suspects: set[Job] = set()
        self._batches = self._rows = 0

    def add(self, job: Job) -> None:
        self._waiting[job] = None

    def remove(self, job: Job) -> None:
        self._waiting.pop(job, None)
        self._suspects.discard(job)
        lane = self._lanes[job.work.is_long]
        for batch in [each for each in lane if job in each.rows]:
            batch.removed.add(job)
            if len(batch.removed) == len(batch.rows):
                lane.remove(batch)
                batch.slices.close()

    def stats(self) -> dict[str, float]:
        return {"batches_total": self._batches, "batch_rows_total": self._rows}

    def step(self) -> list[tuple[Job, Outputs | MarulaError]]:
        """Gives each lane one slice."""
        ended = []
        for is_long, lane in self._lanes.items():
            if len(lane) < _CALLS_OF_A_LANE and (rows := self._next_rows(is_long)):
                lane.appendleft(_Batch(rows, self._forward([job.work for job in rows])))
                self._batches, self._rows = self._batches + 1, self._rows + len(rows)
            if lane:
                ended += self._advance(lane)
        self._suspects.difference_update(job for job, _ in ended)
        return ended

    def _next_rows(self, is_long: bool) -> list[Job]:
        first = next((job for job in self._waiting if job.work.is_long == is_long), None)
        if first is None:
            return []
        alike = [job for job in self._waiting if job.work.batch_key == first.work.batch_key]
        rows = [first] if first in self._suspects else alike[: first.work.max_rows]
        for job in rows:
            del self._waiting[job]
        return rows

    def _advance(self, lane: deque[_Batch]) -> list[tuple[Job, Outputs | MarulaError]]:
        batch = lane.popleft()
        wanted = [job for job in batch.rows if job not in batch.removed]
        try:
            with self._bank.route([(wanted[0].work.adapter, len(batch.rows))]):
                next(batch.slices)
        except StopIteration as end:
            return [pair for pair in zip(batch.rows, end.value, strict=True) if pair[0] in wanted]
        except Exception as error:
            if len(batch.rows) == 1:
                return [(wanted[0], explain(error, "running the model"))]
            self._suspects.update(wanted)
            self._waiting = dict.fromkeys(wanted) | self._waiting
        else:
            lane.append(batch)
        return []

    def _forward(self, works: list[Work]) -> Generator[None, None, list[Outputs]]:
        first, outputs = works[0], []
        for number, pieces in enumerate(zip(*(work.pieces for work in works), strict=True)):
            if number:
                yield
            call = partial(first.pipeline.forward, _joined(pieces), **first.forward_options)
            outputs.append((yield from in_slices(call)) if self._generates else call())
        if len(works) == 1:
            return [outputs]
        return [[_row(each, row) for each in outputs] for row in range(len(works))]


def _joined(pieces: tuple[Mapping[str, Any], ...]) -> Json:
    return {
        name: torch.cat([piece[name] for piece in pieces]) if torch.is_tensor(value) else value
        for name, value in pieces[0].items()
    }


def _row(output: Any, row: int) -> Any:
    if isinstance(output, dict):
        return type(output)({name: _row(each, row) for name, each in output.items()})
    return output[row : row + 1] if torch.is_tensor(output) else output
