"""What a task must provide. Other packages subclass `Task` and register it under `marula.tasks`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from ..errors import MarulaError
from ..messages import Event, Json
from ..models.spec import ModelSpec as ModelSpec


class Options(BaseModel):
    """One instance of a request. A whole float counts as an integer, because Vertex's SDK sends 50.0."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The runtime resolves this before a task sees it: None is the base model, anything else is loaded.
    adapter: str | None = None

    @property
    def has_media(self) -> bool:
        """Whether `prepare` fetches or decodes files. Beside the steps, it then gets threads of its own."""
        return False


@dataclass(eq=False)
class Job:
    """One checked instance. `work` is whatever the task's `prepare` made of it."""

    request_id: str
    index: int
    stream: bool
    work: Any
    # For the request's log line, in `time.monotonic()`. The runtime takes the time of `add`, that of the
    # first event, and the result's `prompt_tokens`, unless the task knows better.
    started_at: float = 0.0
    first_output_at: float | None = None
    prompt_tokens: int = 0

    def event(
        self, delta: Json | None = None, result: Json | None = None, error: MarulaError | None = None
    ) -> Event:
        return Event(self.request_id, self.index, delta, result, error)


class Task(ABC):
    """Runs jobs in short steps on one thread. The constructor loads the model, without adapters."""

    options: ClassVar[type[Options]]
    # A small instance that must be answered before the server reports itself healthy.
    warm_up_instance: ClassVar[Json]
    # Where `prepare` runs: on the "step" thread; beside the steps, "one" call at a time and never during
    # `load_adapter`; or on "many" threads at once.
    prepare_threads: ClassVar[Literal["step", "one", "many"]] = "step"

    # How many jobs the runtime hands over at a time.
    capacity: int
    parameter_count: int

    @abstractmethod
    def __init__(self, spec: ModelSpec) -> None: ...

    @abstractmethod
    def prepare(self, options: Any) -> Any:
        """Check an instance against the model, raising BadRequest, and return the job's work."""

    @abstractmethod
    def add(self, job: Job) -> None:
        """Take a job. The task holds it until its result or error, or until `remove`."""

    @abstractmethod
    def remove(self, job: Job) -> None:
        """Drop an unfinished job and free what it holds."""

    @abstractmethod
    def step(self) -> list[Event]:
        """Do a short piece of work. If it raises, every job that the task holds is failed and removed."""

    @abstractmethod
    def load_adapter(self, name: str, folder: Path) -> None:
        """Make `name` usable, or raise ModelError and change nothing. It is called between steps."""

    @abstractmethod
    def unload_adapter(self, name: str) -> None:
        """Forget an adapter that no job uses."""

    def size_of(self, work: Any) -> int:
        """The bytes that a job's work holds, where that can be far more than its request had."""
        return 0

    def places(self, job: Job) -> int:
        """How many of the `capacity` places a prepared job counts as, within its request's share of them."""
        return 1

    def describe(self) -> Json:
        """Facts that clients need, such as `chat` (whether there is a template) and `context_length`."""
        return {}

    def stats(self) -> dict[str, float]:
        """Figures for the metrics page. A name that ends in `_total` only ever grows."""
        return {}
