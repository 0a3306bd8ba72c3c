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
from ..errors import BadRequest, MarulaError, ModelError, Unavailable
from ..failures import explain, is_out_of_memory
from ..messages import Event, Json, Request, without_lazy
from ..models.servable import check_spec
from ..settings import BASE_MODEL, DEFAULT_ADAPTER, Settings
from ..storage.progress import format_size
from ..tasks.base import Job, Task
from .admission import Admission
from .hooks import load_hooks
from .intake import Intake, Turns
from .preparer import Preparer, Waiting
from .startup import fetch_while_importing, specify

log = logging.getLogger(__name__)


class Runtime:
    """Fetches, loads and warms up a model. Use it from one thread at a time."""

    def __init__(self, settings: Settings, gpu_id: int | None = None, name: str | None = None) -> None:
        """`name` is what the model is called, where that is not the folder that is loaded."""
        started = time.monotonic()
        # The hosts apply them. They are loaded first, so that a fault in them shows before the long wait.
        self.hooks = load_hooks(settings)
        self._root = AdapterRoot(settings.adapter_root, settings.fetcher()) if settings.adapter_root else None
        spec = specify(fetch_while_importing(settings), gpu_id)
        self.settings, self.device, self.dtype = spec.settings, spec.device, spec.dtype
        self._name = name or self.settings.model
        self._base_model = None if name else self.settings.model
        self._description = check_spec(spec)
        self.task_name = self._description.name
        self.task: Task = TASKS.load(self.task_name)(spec)
        for adapter, folder in spec.adapters.items():
            self.task.load_adapter(adapter, folder)
        self._adapters = list(spec.adapters)
        merged = adapter_to_merge(spec.settings, spec.adapters) is not None
        self._preparer, self._intake = Preparer(self.task, self._adapters, merged, self._root), Intake()
        self._admission = Admission(
            self.task, self._preparer, self._intake, self._root, settings.max_loaded_adapters
        )
        # The requests that the intake has, with their sizes.
        self._reading: dict[str, tuple[Future[list[Waiting]], int]] = {}
        self._in_doubt = False
        self._warm_up("the model cannot answer a first request")
        # Left alone, a full collection would walk the model's objects in the middle of a step.
        gc.collect()
        gc.freeze()
        self._log_load(time.monotonic() - started)

    def describe(self) -> Json:
        """What is being served. The task adds its own facts."""
        return {
            "model": self._name,
            "base_model": self._base_model,
            "task": self.task_name,
            "output": self._description.output,
            "features": list(self._description.features),
            "precision": str(self.dtype).removeprefix("torch."),
            "device": str(self.device),
            "adapters": self._adapters,
            "adapter_root": self._root is not None,
            "options": list(self.task.options.model_fields),
            "capacity": self.task.capacity,
        } | self.task.describe()

    def stats(self) -> Json:
        from ..devices import memory_in_use

        return {
            "running": self._admission.running,
            "waiting": self._admission.waiting,
            "adapters_loaded": len(self._adapters) + len(self._admission.adapter_lru),
            "adapter_load_failures_total": self._admission.adapter_lru.failures,
            "memory": memory_in_use(self.device),
        } | self.task.stats()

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
            self._admission.enter(request.id, end.value, size=0)
        except MarulaError as error:
            raise self._note(error) from None

    def receive(self, request_id: str, read: Turns[Request], size: int) -> None:
        """As `submit`, for a host: `read` and the checks run beside the steps, and a fault is an event.

        `size` is that of the body that `read` parses, in bytes.
        """
        self._check_id(request_id)

        def work() -> Turns[list[Waiting]]:
            request = yield from read
            return (yield from self._preparer.jobs(request, self._preparer.beside_steps))

        self._reading[request_id] = self._intake.start(work(), size), size

    def step(self) -> list[Event]:
        """Advance the running jobs a little. A failure is an event of those that it hit.

        It raises only when the model has stopped answering, as after a sticky CUDA error.
        """
        if self._in_doubt and not self._admission.running:
            self._in_doubt = False
            self._warm_up("the model no longer answers")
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
        gc.unfreeze()

    def _check_id(self, request_id: str) -> None:
        if request_id in self._admission.requests or request_id in self._reading:
            raise BadRequest("a request with the same id is still running")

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
                self._admission.enter(request_id, future.result(), size)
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
            self._return_memory()
        return [Event(request_id, 0, error=failure) for request_id in hit]

    def _note(self, error: MarulaError) -> MarulaError:
        """After a fault of the server's own, the model must answer a warm-up request again."""
        self._in_doubt |= error.status in (MarulaError.status, Unavailable.status)
        return error

    def _warm_up(self, complaint: str) -> None:
        """Answer one request. No client's text is involved, so a failure may show its whole message."""
        names = [DEFAULT_ADAPTER] if DEFAULT_ADAPTER in self._adapters else [BASE_MODEL, *self._adapters[:1]]
        for name in names:
            try:
                instance = self.task.warm_up_instance | {"adapter": name}
                job = self._preparer.job(Job("warm-up", 0, False, None), instance, may_prepare=True).job
                self.task.add(job)
                while not any(_is_result(event) for event in self.task.step()):
                    pass
                return
            except BadRequest as error:
                # A classifier's base may have no head of its own.
                if error.field != "adapter":
                    raise ModelError(f"{complaint}: {error}") from error
            except MarulaError:
                raise
            except Exception as error:
                raise ModelError(f"{complaint}: {error!r:.400}") from error

    def _log_load(self, seconds: float) -> None:
        memory = "; ".join(
            f"{device}: {format_size(used['allocated'])} allocated, {format_size(used['reserved'])} reserved"
            for device, used in self.stats()["memory"].items()
        )
        parameters, precision = f"{self.task.parameter_count:,}", str(self.dtype).removeprefix("torch.")
        what = f"{self._name} ({self.task_name}, {precision}, {parameters} parameters)"
        log.info("Loaded %s in %.1f s. Memory on %s", what, seconds, memory)

    def _return_memory(self) -> None:
        import torch

        gc.collect()
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()


def _is_result(event: Event) -> bool:
    if event.error:
        raise event.error
    return event.result is not None
