"""From a request's instances to the task's jobs: options, the choice of adapter, and `prepare`."""

import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from ..adapters.root import AdapterRoot
from ..errors import BadRequest, ModelError, StorageError, TooLarge
from ..failures import explain
from ..messages import Json, Request
from ..settings import BASE_MODEL, DEFAULT_ADAPTER
from ..storage.progress import abridge
from ..tasks.base import Job, Options, Task
from ..weights.version import version_of
from .instances import check_instance, shown
from .intake import Turns

# Each may hold a whole decoded image.
_MEDIA_THREADS = 4
# For all the instances of one request, as the task's `size_of` counts them.
MAX_WORK_BYTES = 256 * 2**20


@dataclass
class Waiting:
    job: Job
    # None once the job is prepared.
    options: Options | None
    # What the task calls the adapter.
    adapter: str | None = None
    # Set for an adapter from the root. The job is prepared once that is loaded, as it may bring a tokenizer.
    root_name: str | None = None


class Preparer:
    """It keeps to what the task says of threads in `prepare_threads`."""

    def __init__(self, task: Task, adapters: Collection[str], merged: bool, root: AdapterRoot | None) -> None:
        self.beside_steps = task.prepare_threads != "step"
        # Of each loaded adapter, by what the task calls it.
        self.versions: dict[str, str] = {}
        self._task, self._adapters, self._merged, self._root = task, adapters, merged, root
        self._alone: AbstractContextManager[object] = (
            threading.Lock() if task.prepare_threads == "one" else nullcontext()
        )
        self._media = ThreadPoolExecutor(_MEDIA_THREADS, "marula-media")

    def jobs(self, request: Request, may_prepare: bool) -> Turns[list[Waiting]]:
        """Every job is made before any starts, so a bad instance precedes all output."""
        if not request.instances:
            raise BadRequest("give at least one instance", "instances")
        jobs: list[Waiting] = []
        size = 0
        for index, instance in enumerate(request.instances):
            if index:
                yield None
            try:
                jobs.append(self.job(Job(request.id, index, request.stream, None), instance))
                if may_prepare and not jobs[-1].root_name:
                    size = yield from self._prepare_in_turn(jobs[-1], size)
            except Exception as error:
                # The error's traceback would keep their work alive.
                jobs.clear()
                raise explain(error, "reading the request", index) from None
        return jobs

    def job(self, job: Job, instance: Json) -> Waiting:
        options = check_instance(self._task.options, instance)
        name = options.adapter or (DEFAULT_ADAPTER if DEFAULT_ADAPTER in self._adapters else BASE_MODEL)
        if name == BASE_MODEL and self._merged:
            raise BadRequest("the default adapter is merged into the weights, so there is no base", "adapter")
        if name == BASE_MODEL or name in self._adapters:
            options = options.model_copy(update={"adapter": None if name == BASE_MODEL else name})
            return Waiting(job, options, options.adapter)
        if self._root is None:
            choices = abridge([*([] if self._merged else [BASE_MODEL]), *self._adapters], most=20)
            raise BadRequest(f"unknown adapter '{shown(name)}'; choose from: {choices}", "adapter")
        return Waiting(job, options, root_name=self._root.name_of(name))

    def prepare(self, waiting: Waiting) -> None:
        with self._alone:
            waiting.job.work = self._task.prepare(waiting.options)
        waiting.options = None

    def _prepare_in_turn(self, waiting: Waiting, size: int) -> Turns[int]:
        """`size` is that of the request's work so far. Returns it with this job's."""
        if self.beside_steps and waiting.options and waiting.options.has_media:
            # A small request that names a URL may take seconds, for which no other should wait.
            prepared = self._media.submit(self.prepare, waiting)
            yield prepared
            prepared.result()
        else:
            self.prepare(waiting)
        size += self._task.size_of(waiting.job.work)
        if size > MAX_WORK_BYTES:
            raise TooLarge(f"decoded, the files are over the limit of {MAX_WORK_BYTES >> 20} MiB; send fewer")
        return size

    def prepare_all(self, jobs: list[Waiting]) -> Turns[Exception | None]:
        """Stops at the first job that fails, and returns its exception as it is."""
        size = 0
        for index, waiting in enumerate(jobs):
            if index:
                yield None
            try:
                size = yield from self._prepare_in_turn(waiting, size)
            except Exception as error:
                return error
        return None

    def load_adapter(self, name: str, folder: Path) -> None:
        try:
            version = version_of(folder)
        except (OSError, StorageError) as error:
            raise ModelError(f"the adapter in {folder} cannot be read: {error}") from None
        with self._alone:
            self._task.load_adapter(name, folder)
        self.versions[name] = version

    def unload_adapter(self, name: str) -> None:
        self._task.unload_adapter(name)
        del self.versions[name]
