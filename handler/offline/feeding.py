"""Feeds a runtime from a stream of rows, so that its batch stays full, and gives the answers in order."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import MarulaError, Overloaded
from ..messages import Json, Request
from .output import Answer
from .rows import Row

if TYPE_CHECKING:
    from ..runtime import Runtime

# In batches: the rows that the runtime holds, and those that are read but not yet written.
# The second bounds the memory while short answers wait behind a long one.
_QUEUED, _UNWRITTEN = 2, 256


@dataclass(slots=True)
class _Pending:
    row: Row
    instance: Json | None = None
    outcome: Any = None


def answers_of(
    runtime: "Runtime", rows: Iterator[Row], instance_of: Callable[[Row], Json]
) -> Iterator[list[Answer]]:
    """After each step, the answers that are next in the rows' order. Each row is a request of its own."""
    capacity = runtime.task.capacity
    unwritten: deque[_Pending] = deque()
    running: dict[str, _Pending] = {}
    # A step that fails takes all its rows with it. Each then runs alone, so only the one at fault fails.
    suspects: list[_Pending] = []
    # A row for which the task had no room. It is offered again once fewer are running.
    refused, most = None, _QUEUED * capacity
    while True:
        while not suspects and len(running) < most and len(unwritten) < _UNWRITTEN * capacity:
            if (row := refused or next(rows, None)) is None:
                break
            refused, most = None, _QUEUED * capacity
            unwritten.append(pending := _Pending(row))
            try:
                pending.instance = instance_of(row)
                runtime.submit(Request(str(row.line), [pending.instance]))
                running[str(row.line)] = pending
            except MarulaError as error:
                if isinstance(error, Overloaded) and running:
                    refused, most = unwritten.pop().row, len(running)
                else:
                    pending.outcome = error.with_traceback(None)
        if not unwritten:
            return
        for event in runtime.step() if running else ():
            if event.error and event.error.status >= MarulaError.status:
                suspects.append(running.pop(event.request_id))
            elif event.error or event.result is not None:
                running.pop(event.request_id).outcome = event.error or event.result
        if suspects and not running:
            _run_alone(runtime, suspects.pop(0))
        ready = []
        while unwritten and unwritten[0].outcome is not None:
            done = unwritten.popleft()
            ready.append((done.row, done.outcome))
        if ready:
            yield ready


def _run_alone(runtime: "Runtime", pending: _Pending) -> None:
    """A model that no longer answers raises in `step`. That ends the run, and is no fault of the row."""
    assert pending.instance is not None
    runtime.submit(Request(str(pending.row.line), [pending.instance]))
    while runtime.busy:
        for event in runtime.step():
            pending.outcome = event.error or event.result
