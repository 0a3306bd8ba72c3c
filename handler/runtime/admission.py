"""Which waiting jobs the task gets next, and the record of those that it holds."""

import heapq
import time
from collections import deque
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..adapters.lru import AdapterLru
from ..adapters.root import AdapterRoot, Lookup
from ..adapters.version import Version
from ..failures import explain
from ..messages import Event
from ..settings import BASE_MODEL
from ..tasks.base import Job, Task
from ..traces import AdapterUsage, Trace
from .intake import Intake
from .preparer import Preparer, Waiting

# With nothing to run, a step waits this long for an adapter, so that the host's loop does not spin.
_IDLE_SECONDS = 0.02
# Running jobs wait while adapters are loaded, and while a task prepares jobs on the step thread.
_ROUND_SECONDS = 0.1


@dataclass
class Progress:
    """The unfinished jobs of one request."""

    waiting: deque[Waiting]
    trace: Trace
    size: int
    running: dict[int, Job] = field(default_factory=dict)
    # The places that the running jobs count as.
    held: int = 0
    # Where each running job's tokens are counted.
    usages: dict[int, AdapterUsage] = field(default_factory=dict)
    # One for each name, so that all of a request's instances see the same version of an adapter.
    lookups: dict[str, Lookup | Version] = field(default_factory=dict)
    # The intake's work on the next jobs, whose adapters have been loaded from the root.
    preparing: futures.Future[Exception | None] | None = None


class Admission:
    """A round costs time for each request and each job that starts, but none for the jobs that wait."""

    def __init__(
        self,
        task: Task,
        preparer: Preparer,
        intake: Intake,
        root: AdapterRoot | None,
        max_loaded_adapters: int,
    ) -> None:
        self.requests: dict[str, Progress] = {}
        self.running = self.waiting = 0
        self.adapter_lru = AdapterLru(max_loaded_adapters, preparer.load_adapter, preparer.unload_adapter)
        self._task, self._preparer, self._intake, self._root = task, preparer, intake, root
        self._versions: dict[Job, Version] = {}
        self._awaited: list[futures.Future[Any]] = []

    def enter(self, request_id: str, jobs: list[Waiting], trace: Trace, size: int) -> None:
        self.requests[request_id] = Progress(deque(jobs), trace, size)
        self.waiting += len(jobs)

    def leave(self, request_id: str) -> None:
        if progress := self.requests.pop(request_id, None):
            self.waiting -= len(progress.waiting)
            if progress.preparing:
                progress.preparing.cancel()
            for waiting in progress.waiting:
                self._release_adapter(waiting.job)
            for job in progress.running.values():
                # A step that failed halfway may have dropped the job already.
                with suppress(Exception):
                    self._task.remove(job)
                self._retire(job)

    def admit(self) -> list[Event]:
        """Give free places to the requests that hold the fewest, and return the errors of any that fail."""
        capacity = self._task.capacity
        if not self.waiting or self.running >= capacity:
            return []
        if not self.running:
            futures.wait(self._awaited, _IDLE_SECONDS, futures.FIRST_COMPLETED)
        self._awaited = []
        self.adapter_lru.begin_round()
        # One request never takes every place, so a small one starts at once beside a huge one.
        share = capacity - capacity // 8
        turns = [(each.held, age, each) for age, each in enumerate(self.requests.values()) if each.waiting]
        heapq.heapify(turns)
        errors, deadline = [], time.monotonic() + _ROUND_SECONDS
        while turns and self.running < capacity and turns[0][0] < share:
            _, age, progress = heapq.heappop(turns)
            job, unprepared = progress.waiting[0].job, progress.waiting[0].options is not None
            try:
                if self._start_next(progress) and progress.waiting:
                    heapq.heappush(turns, (progress.held, age, progress))
            except Exception as error:
                errors.append(job.event(error=explain(error, "starting the request", job.index)))
                self.leave(job.request_id)
            if unprepared and time.monotonic() > deadline:
                break
        return errors

    def settle(self, events: list[Event]) -> list[Event]:
        """Retire what the events finish, and drop those that follow their request's error."""
        failed: set[str] = set()
        ended: set[str] = set()
        delivered = []
        for event in events:
            progress = self.requests.get(event.request_id)
            if progress is None or event.index not in progress.running:
                continue
            if event.result is not None or progress.trace.first_output_at is None:
                _note_output(progress, event)
            if event.result is not None or event.error:
                progress.held -= self._task.places(progress.running[event.index])
                self._retire(progress.running.pop(event.index))
                ended.add(event.request_id)
            if event.request_id not in failed:
                delivered.append(event)
            if event.error:
                failed.add(event.request_id)
        for request_id in ended:
            progress = self.requests[request_id]
            if request_id in failed or not (progress.running or progress.waiting):
                self.leave(request_id)
        return delivered

    def _start_next(self, progress: Progress) -> bool:
        """Hand a request's next job to the task, unless it is not ready."""
        waiting = progress.waiting[0]
        if waiting.options is not None and not self._prepare_next(progress):
            return False
        waiting.job.started_at = time.monotonic()
        self._task.add(waiting.job)
        usage = AdapterUsage(self._preparer.versions[waiting.adapter] if waiting.adapter else None)
        name = waiting.root_name or waiting.adapter or BASE_MODEL
        progress.usages[waiting.job.index] = progress.trace.adapters.setdefault(name, usage)
        progress.running[waiting.job.index] = progress.waiting.popleft().job
        progress.held += self._task.places(waiting.job)
        self.running += 1
        self.waiting -= 1
        return True

    def _prepare_next(self, progress: Progress) -> bool:
        first = progress.waiting[0]
        if not self._preparer.beside_steps:
            if self._hold_adapter(progress, first):
                self._preparer.prepare(first)
            return first.options is None
        if progress.preparing is None:
            if not (jobs := self._hold_adapters(progress)):
                return False
            progress.preparing = self._intake.start(self._preparer.prepare_all(jobs), progress.size)
            self._intake.wait_for_fresh()
        # Asked first: the intake may finish between the two questions.
        done = progress.preparing.done()
        if first.options is None:
            return True
        if done:
            if error := progress.preparing.result():
                raise error
            progress.preparing = None
            return self._prepare_next(progress)
        self._awaited.append(progress.preparing)
        return False

    def _hold_adapters(self, progress: Progress) -> list[Waiting]:
        """The next unprepared jobs, up to a batch, for as long as they share the first one's adapter."""
        jobs: list[Waiting] = []
        for waiting in islice(progress.waiting, self._task.capacity):
            if waiting.root_name != progress.waiting[0].root_name or not self._hold_adapter(
                progress, waiting
            ):
                break
            jobs.append(waiting)
        return jobs

    def _hold_adapter(self, progress: Progress, waiting: Waiting) -> bool:
        """Load the job's adapter from the root, if it has one there, and put that in its options."""
        if not waiting.root_name:
            return True
        assert waiting.options
        if name := self._take_adapter(progress, waiting.root_name, waiting.job):
            waiting.adapter, waiting.options = name, waiting.options.model_copy(update={"adapter": name})
        return bool(name)

    def _take_adapter(self, progress: Progress, root_name: str, job: Job) -> str | None:
        assert self._root
        found = progress.lookups.get(root_name) or self._root.look_up(root_name)
        if isinstance(found, Lookup):
            found = found.version() or found
        progress.lookups[root_name] = found
        if isinstance(found, Lookup):
            self._awaited.append(found.future)
            return None
        if not (taken := self.adapter_lru.take(found)):
            if found.stale:
                del progress.lookups[root_name]
            return None
        version, name = taken
        progress.lookups[root_name] = self._versions[job] = version
        return name

    def _retire(self, job: Job) -> None:
        self.running -= 1
        self._release_adapter(job)

    def _release_adapter(self, job: Job) -> None:
        if version := self._versions.pop(job, None):
            self.adapter_lru.release(version)


def _note_output(progress: Progress, event: Event) -> None:
    job = progress.running[event.index]
    progress.trace.note_output(job.started_at, job.first_output_at or time.monotonic())
    if event.result is not None:
        usage = progress.usages.pop(event.index)
        usage.prompt_tokens += job.prompt_tokens or _count(event.result.get("prompt_tokens"))
        usage.completion_tokens += _count(event.result.get("completion_tokens"))


def _count(value: object) -> int:
    return value if isinstance(value, int) else 0
