"""All serving logic behind three calls: `submit`, `step` and `abort`. It knows no host and no protocol."""

import json
import logging
import time
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from .errors import BadRequest, MarulaError, UsageError
from .messages import Event, Json, Request
from .registry import TASKS
from .settings import BASE_MODEL, DEFAULT_ADAPTER, Settings
from .tasks.base import Job, ModelSpec, Options, Task
from .weights.kind import detect_task

log = logging.getLogger(__name__)


@dataclass
class _Progress:
    """The unfinished jobs of one request."""

    waiting: deque[Job]
    running: dict[int, Job] = field(default_factory=dict)


class Runtime:
    """Fetches, loads and warms up a model. Use it from one thread at a time."""

    def __init__(self, settings: Settings, gpu_id: int | None = None) -> None:
        started = time.monotonic()
        if settings.model is None:
            raise UsageError("no model was given; name one, or set MODEL_ID")
        fetcher = settings.fetcher()
        folder = fetcher.model(settings.model)
        adapters = {name: fetcher.model(uri) for name, uri in settings.named_adapters.items()}

        from . import devices

        devices.limit_threads()
        self.settings = settings
        self.device = devices.choose_device(settings.device, gpu_id)
        self.dtype = devices.choose_dtype(settings.precision, self.device, _checkpoint_dtype(folder))
        self.task_name = settings.task_name or detect_task(folder, adapters.get(DEFAULT_ADAPTER))
        spec = ModelSpec(folder, settings, self.device, self.dtype, adapters)
        self.task: Task = TASKS.load(self.task_name)(spec)
        for name, adapter_folder in adapters.items():
            self.task.load_adapter(name, adapter_folder)
        self._adapters = list(adapters)
        self._requests: dict[str, _Progress] = {}
        self.predict([self.task.warm_up_instance])
        seconds = time.monotonic() - started
        log.info("Loaded %s: %s parameters in %.1f s", settings.model, self.task.parameter_count, seconds)

    def describe(self) -> Json:
        """What is being served. The task adds its own facts."""
        return {
            "model": self.settings.model,
            "task": self.task_name,
            "precision": str(self.dtype).removeprefix("torch."),
            "device": str(self.device),
            "adapters": self._adapters,
            "adapter_root": self.settings.adapter_root is not None,
            "options": list(self.task.options.model_fields),
            "capacity": self.task.capacity,
        } | self.task.describe()

    def stats(self) -> Json:
        from .devices import memory_in_use

        return {
            "running": sum(len(progress.running) for progress in self._requests.values()),
            "waiting": sum(len(progress.waiting) for progress in self._requests.values()),
            "adapters_loaded": len(self._adapters),
            "memory": memory_in_use(self.device),
        } | self.task.stats()

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self._requests)

    def submit(self, request: Request) -> None:
        """Queue all of a request's instances, or raise BadRequest and queue none.

        A fault that shows only later, such as an adapter that cannot be fetched, arrives as an event.
        """
        if not request.instances:
            raise BadRequest("give at least one instance", "instances")
        jobs: deque[Job] = deque()
        for index, instance in enumerate(request.instances):
            try:
                jobs.append(Job(request.id, index, request.stream, self.task.prepare(self._check(instance))))
            except BadRequest as error:
                error.index = index
                raise
        self._requests[request.id] = _Progress(jobs)

    def step(self) -> list[Event]:
        """Advance the running jobs a little. It never raises: a failure is an event of those it hit."""
        if not self._requests:
            return []
        try:
            self._admit()
            events = self.task.step()
        except Exception as error:
            log.exception("A step failed")
            failure = (
                error
                if isinstance(error, MarulaError)
                else MarulaError(f"{type(error).__name__} in the model")
            )
            hit = [request_id for request_id, progress in self._requests.items() if progress.running]
            for request_id in hit:
                self.abort(request_id)
            return [Event(request_id, 0, error=failure) for request_id in hit]
        return self._settle(events)

    def abort(self, request_id: str) -> None:
        """Stop a request's work. It sends no more events."""
        if progress := self._requests.pop(request_id, None):
            for job in progress.running.values():
                self.task.remove(job)

    def run(self, instances: list[Json], stream: bool = False) -> Iterator[Event]:
        """The events of one request, for a caller that has this runtime to itself."""
        request = Request(uuid.uuid4().hex, instances, stream)
        self.submit(request)
        try:
            while request.id in self._requests:
                for event in self.step():
                    if event.error:
                        raise event.error
                    yield event
        finally:
            self.abort(request.id)

    def predict(self, instances: list[Json]) -> list[Json]:
        results = {event.index: event.result for event in self.run(instances) if event.result is not None}
        return [results[index] for index in range(len(instances))]

    def _check(self, instance: Json) -> Options:
        try:
            options = self.task.options.model_validate(instance)
        except ValidationError as error:
            fault = error.errors()[0]
            reason = "unknown field" if fault["type"] == "extra_forbidden" else fault["msg"]
            place = ".".join(str(part) for part in fault["loc"]) or None
            raise BadRequest(reason.removeprefix("Value error, "), place) from None
        name = options.adapter or (DEFAULT_ADAPTER if DEFAULT_ADAPTER in self._adapters else BASE_MODEL)
        if name != BASE_MODEL and name not in self._adapters:
            choices = ", ".join([BASE_MODEL, *self._adapters])
            raise BadRequest(f"unknown adapter {name!r}; choose from: {choices}", "adapter")
        return options.model_copy(update={"adapter": None if name == BASE_MODEL else name})

    def _admit(self) -> None:
        """Give free places to the requests that hold the fewest, so a huge one starves no small one."""
        free = self.task.capacity - sum(len(progress.running) for progress in self._requests.values())
        share = self.task.capacity - self.task.capacity // 8
        hungry = [progress for progress in self._requests.values() if progress.waiting]
        while free > 0 and (
            hungry := [each for each in hungry if each.waiting and len(each.running) < share]
        ):
            fewest = min(len(progress.running) for progress in hungry)
            for progress in [each for each in hungry if len(each.running) == fewest][:free]:
                job = progress.waiting.popleft()
                progress.running[job.index] = job
                self.task.add(job)
                free -= 1

    def _settle(self, events: list[Event]) -> list[Event]:
        """Retire what the events finish, and drop those that follow their request's error."""
        failed: set[str] = set()
        delivered = []
        for event in events:
            progress = self._requests[event.request_id]
            if event.result is not None or event.error:
                del progress.running[event.index]
            if event.request_id not in failed:
                delivered.append(event)
            if event.error:
                failed.add(event.request_id)
        for request_id in {event.request_id for event in events}:
            progress = self._requests[request_id]
            if request_id in failed or not (progress.running or progress.waiting):
                self.abort(request_id)
        return delivered


def _checkpoint_dtype(folder: Path) -> str | None:
    path = folder / "config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    return config.get("dtype") or config.get("torch_dtype")
