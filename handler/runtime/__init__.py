"""All serving logic behind three calls: `submit`, `step` and `abort`. It knows no host and no protocol."""

import gc
import logging
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future

from ..adapters.config import adapter_to_merge
from ..adapters.root import AdapterRoot
from ..descriptions import TASKS
from ..errors import BadRequest, MarulaError, Unavailable
from ..failures import explain, is_out_of_memory
from ..messages import Event, Json, Request, without_lazy
from ..models.servable import check_spec
from ..settings import Settings
from ..tasks.base import Task
from ..tasks.vetting import vet
from ..traces import Trace
from ..weights.sources import resolve_sources
from ..weights.version import version_of
from .admission import Admission
from .hooks import load_hooks
from .intake import Intake, Turns
from .preparer import Preparer, Waiting
from .startup import describe_memory, fetch_while_importing, specify, warm_up

log = logging.getLogger(__name__)


class Runtime:
    """Fetches, loads and warms up a model. Use it from one thread at a time."""

    def __init__(
        self,
        settings: Settings,
        gpu_id: int | None = None,
        name: str | None = None,
        owns_process: bool = True,
    ) -> None:
        """`name` is what the model is called, where that is not the folder that is loaded.

        Only with `owns_process` does it tune the garbage collector and torch's threads.
        """
        started = time.monotonic()
        # The hosts apply the hooks. They load before the model, so that a fault in them shows at once.
        self.hooks = load_hooks(settings)
        self._root = AdapterRoot(settings.adapter_root, settings.fetcher()) if settings.adapter_root else None
        self._owns_process = owns_process
        sources = fetch_while_importing(settings) if owns_process else resolve_sources(settings, vet)
        spec = specify(sources, gpu_id, owns_process)
        self.settings, self.device, self.dtype = spec.settings, spec.device, spec.dtype
        self._name = name or self.settings.model
        self._base_model = None if name else self.settings.model
        self._description = check_spec(spec)
        self.task_name = self._description.name
        self.task: Task = TASKS.load(self.task_name)(spec)
        self._version = version_of(spec.folder, str(self.dtype), self.settings.quantization)
        self._adapters = list(spec.adapters)
        self._merged = merged = adapter_to_merge(spec.settings, spec.adapters) is not None
        self._preparer, self._intake = Preparer(self.task, self._adapters, merged, self._root), Intake()
        for adapter, folder in spec.adapters.items():
            self._preparer.load_adapter(adapter, folder)
        self._admission = Admission(
            self.task, self._preparer, self._intake, self._root, settings.max_loaded_adapters
        )
        # The requests that the intake has, with their sizes.
        self._reading: dict[str, tuple[Future[tuple[list[Waiting], Trace]], int]] = {}
        self._in_doubt = False
        warm_up(self.task, self._preparer, self._adapters, "the model cannot answer a first request")
        if owns_process:
            # Left alone, a full collection would walk the model's objects in the middle of a step.
            gc.collect()
            gc.freeze()
        self._log_load(time.monotonic() - started)

    def describe(self) -> Json:
        """What is being served. The task adds its own facts."""
        from_root = self._admission.adapter_lru.loaded()
        known_as = from_root | {name: name for name in self._adapters}
        return {
            "model": self._name,
            "version": self._version,
            "base_model": self._base_model,
            "task": self.task_name,
            "output": self._description.output,
            "media": self._description.media,
            "features": list(self._description.features),
            "precision": str(self.dtype).removeprefix("torch."),
            "device": str(self.device),
            "adapters": self._adapters,
            "serves_base": not self._merged,
            "adapter_root": self._root is not None,
            "root_adapters": sorted(from_root),
            "adapter_versions": {name: self._preparer.versions[own] for name, own in known_as.items()},
            "options": list(self.task.options.model_fields),
            "capacity": self.task.capacity,
        } | self.task.describe()

    def stats(self) -> Json:
        from ..devices import memory_in_use

        figures = self.task.stats()
        # The task holds these, but has no KV blocks for them yet.
        blocked = figures.get("sequences_waiting", 0)
        return {
            "running": self._admission.running - blocked,
            "waiting": self._admission.waiting + blocked,
            "adapters_loaded": len(self._adapters) + len(self._admission.adapter_lru),
            "adapter_load_failures_total": self._admission.adapter_lru.failures,
            "memory": memory_in_use(self.device),
        } | figures

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self._admission.requests or self._reading) or self._in_doubt

    def submit(self, request: Request) -> None:
        """Queue all of a request's instances, or raise a MarulaError, mostly BadRequest, and queue none.

        They are checked on this thread. An adapter that cannot be fetched is reported by an event.
        """
        self._check_id(request.id)
        work = self._preparer.jobs(request, may_prepare=True)
        try:
            while True:
                next(work)
        except StopIteration as end:
            self._enter(request.id, end.value, request.trace, size=0)
        except MarulaError as error:
            raise self._note(error) from None

    def receive(self, request_id: str, read: Turns[Request], size: int) -> None:
        """As `submit`, for a host: `read` and the checks run beside the steps, and a fault is an event.

        `size` is that of the body that `read` parses, in bytes.
        """
        self._check_id(request_id)

        def work() -> Turns[tuple[list[Waiting], Trace]]:
            request = yield from read
            return (yield from self._preparer.jobs(request, self._preparer.beside_steps)), request.trace

        self._reading[request_id] = self._intake.start(work(), size), size

    def step(self) -> list[Event]:
        """Advance the running jobs a little. A failure is an event of those that it hit.

        It raises only when the model has stopped answering, as after a sticky CUDA error.
        """
        if self._in_doubt and not self._admission.running:
            self._in_doubt = False
            warm_up(self.task, self._preparer, self._adapters, "the model no longer answers")
        events = self._collect() if self._reading else []
        events += self._admission.admit()
        started = time.monotonic()
        if self._admission.running:
            events += self._step_task()
        self._intake.pace(time.monotonic() - started if self._admission.running else None)
        for event in events:
            if event.error:
                self._note(event.error)
        return events

    def abort(self, request_id: str) -> None:
        """Stop a request's work. It sends no more events."""
        if reading := self._reading.pop(request_id, None):
            reading[0].cancel()
        self._admission.leave(request_id)
        if not self._admission.requests:
            self._intake.pace(None)

    def run(self, instances: list[Json], stream: bool = False) -> Iterator[Event]:
        """The events of one request, for a caller that has this runtime to itself."""
        request = Request(uuid.uuid4().hex, instances, stream)
        self.submit(request)
        try:
            while request.id in self._admission.requests:
                for event in self.step():
                    if event.error:
                        raise event.error
                    delta, result = (part and without_lazy(part) for part in (event.delta, event.result))
                    yield Event(event.request_id, event.index, delta, result)
        finally:
            self.abort(request.id)

    def predict(self, instances: list[Json]) -> list[Json]:
        results = {event.index: event.result for event in self.run(instances) if event.result is not None}
        return [results[index] for index in range(len(instances))]

    def close(self) -> None:
        """For a process that goes on without this runtime: lets the model's memory be collected."""
        for request_id in [*self._reading, *self._admission.requests]:
            self.abort(request_id)
        self._intake.close()
        if self._root:
            self._root.close()
        if self._owns_process:
            gc.unfreeze()

    def _check_id(self, request_id: str) -> None:
        if request_id in self._admission.requests or request_id in self._reading:
            raise BadRequest("a request with the same id is still running")

    def _enter(self, request_id: str, jobs: list[Waiting], trace: Trace, size: int) -> None:
        trace.model_version = self._version
        self._admission.enter(request_id, jobs, trace, size)

    def _collect(self) -> list[Event]:
        """Queue the requests that the intake has finished, and return the errors of those that failed."""
        self._intake.wait_for_fresh()
        if not (self._admission.requests or any(future.done() for future, _ in self._reading.values())):
            self._intake.wait_for_news()
        errors = []
        for request_id in [each for each, (future, _) in self._reading.items() if future.done()]:
            future, size = self._reading.pop(request_id)
            if isinstance(error := future.exception(), Exception):
                errors.append(Event(request_id, 0, error=explain(error, "reading a request")))
            else:
                self._enter(request_id, *future.result(), size)
        return errors

    def _step_task(self) -> list[Event]:
        try:
            return self._admission.settle(self.task.step())
        except Exception as error:
            failure, out_of_memory = explain(error, "running the model"), is_out_of_memory(error)
        hit = [request_id for request_id, progress in self._admission.requests.items() if progress.running]
        for request_id in hit:
            self.abort(request_id)
        if out_of_memory:
            from ..devices import return_memory

            return_memory(self.device)
        return [Event(request_id, 0, error=failure) for request_id in hit]

    def _note(self, error: MarulaError) -> MarulaError:
        """After a fault of the server's own, the model must answer a warm-up request again."""
        self._in_doubt |= error.status in (MarulaError.status, Unavailable.status)
        return error

    def _log_load(self, seconds: float) -> None:
        memory = describe_memory(self.stats()["memory"])
        parameters, precision = f"{self.task.parameter_count:,}", str(self.dtype).removeprefix("torch.")
        what = f"{self._name} ({self.task_name}, {precision}, {parameters} parameters)"
        log.info("Loaded %s in %.1f s. Memory on %s", what, seconds, memory)
