"""Which waiting jobs the task gets next, and the record of those that it holds."""

import heapq
import time
from collections import deque
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field

from ..adapters.lru import AdapterLru
from ..adapters.root import AdapterRoot, Lookup, Version
from ..failures import explain
from ..messages import Event
from ..tasks.base import Job, Options, Task

# With nothing to run, a step waits this long for an adapter, so that the host's loop does not spin.
_IDLE_SECONDS = 0.02
# A job with an adapter from the root is tokenized as it starts, and running jobs wait meanwhile.
_ROUND_SECONDS = 0.1


@dataclass
class Waiting:
    job: Job
    options: Options
    # Set for an adapter from the root. The job is prepared once that is loaded, as it may bring a tokenizer.
    root_name: str | None = None


@dataclass
class Progress:
    """The unfinished jobs of one request."""

    waiting: deque[Waiting]
    running: dict[int, Job] = field(default_factory=dict)
    # One for each name, so that all of a request's instances see the same version of an adapter.
    lookups: dict[str, Lookup | Version] = field(default_factory=dict)


class Admission:
    """A round costs time for each request and each job that starts, but none for the jobs that wait."""

    def __init__(self, task: Task, root: AdapterRoot | None, max_loaded_adapters: int) -> None:
        self.requests: dict[str, Progress] = {}
        self.running = self.waiting = 0
        self.adapter_lru = AdapterLru(max_loaded_adapters, task.load_adapter, task.unload_adapter)
        self._task, self._root = task, root
        self._versions: dict[Job, Version] = {}
        self._fetches: list[futures.Future[Version]] = []

    def enter(self, request_id: str, jobs: list[Waiting]) -> None:
        self.requests[request_id] = Progress(deque(jobs))
        self.waiting += len(jobs)

    def leave(self, request_id: str) -> None:
        if progress := self.requests.pop(request_id, None):
            self.waiting -= len(progress.waiting)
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
            futures.wait(self._fetches, _IDLE_SECONDS, futures.FIRST_COMPLETED)
        self._fetches = []
        self.adapter_lru.begin_round()
        # One request never takes every place, so a small one starts at once beside a huge one.
        share = capacity - capacity // 8
        turns = [
            (len(each.running), age, each) for age, each in enumerate(self.requests.values()) if each.waiting
        ]
        heapq.heapify(turns)
        errors, deadline = [], time.monotonic() + _ROUND_SECONDS
        while turns and self.running < capacity and turns[0][0] < share:
            held, age, progress = heapq.heappop(turns)
            job, from_root = progress.waiting[0].job, progress.waiting[0].root_name
            try:
                if self._start_next(progress) and progress.waiting:
                    heapq.heappush(turns, (held + 1, age, progress))
            except Exception as error:
                errors.append(job.event(error=explain(error, "starting the request", job.index)))
                self.leave(job.request_id)
            if from_root and time.monotonic() > deadline:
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
            if event.result is not None or event.error:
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
        """Hand a request's next job to the task, unless its adapter is not ready."""
        waiting = progress.waiting[0]
        job = waiting.job
        try:
            if waiting.root_name:
                if not (name := self._take_adapter(progress, waiting.root_name, job)):
                    return False
                job.work = self._task.prepare(waiting.options.model_copy(update={"adapter": name}))
            self._task.add(job)
        except Exception:
            self._release_adapter(job)
            raise
        progress.running[job.index] = progress.waiting.popleft().job
        self.running += 1
        self.waiting -= 1
        return True

    def _take_adapter(self, progress: Progress, root_name: str, job: Job) -> str | None:
        assert self._root
        found = progress.lookups.get(root_name) or self._root.look_up(root_name)
        if isinstance(found, Lookup):
            found = found.version() or found
        progress.lookups[root_name] = found
        if isinstance(found, Lookup):
            self._fetches.append(found.future)
            return None
        if name := self.adapter_lru.take(found):
            self._versions[job] = found
        return name

    def _retire(self, job: Job) -> None:
        self.running -= 1
        self._release_adapter(job)

    def _release_adapter(self, job: Job) -> None:
        if version := self._versions.pop(job, None):
            self.adapter_lru.release(version)
