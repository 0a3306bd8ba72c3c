"""`marula.load`: a model in this process, with no server."""

import os
import threading
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self, TypedDict, Unpack

from .archive.locating import served_settings
from .errors import BadRequest, UsageError
from .messages import Event, Json, Request, without_lazy
from .runtime import Runtime
from .settings import Settings, variables_of

Location = str | os.PathLike[str]
Instance = str | Mapping[str, Any]


class LoadOptions(TypedDict, total=False):
    """The settings of these names."""

    task: str
    precision: str
    quantization: str
    device: str
    trust_remote_code: bool
    hooks: Location
    adapter: Location
    adapters: Mapping[str, Location]
    adapter_root: Location
    max_loaded_adapters: int
    max_batch: int
    max_model_len: int
    truncate: bool
    kv_cache_size: int | str
    speculation: bool
    prefix_caching: bool
    media_prefixes: str
    hf_token: str
    cache_dir: Location


def load(model: Location, **options: Unpack[LoadOptions]) -> "Model":
    """Load a folder, a Hub id, a gs:// prefix or a .mar, as `marula serve` would."""
    if unknown := options.keys() - LoadOptions.__annotations__.keys():
        raise UsageError(
            f"unknown option {min(unknown)!r}; choose from: {', '.join(LoadOptions.__annotations__)}"
        )
    flags = {name: _plain(value) for name, value in {"model": model, **options}.items()}
    # The caller's environment says how to fetch a model, and not what to serve.
    fetching = (*variables_of("hf_token"), *variables_of("cache_dir"))
    settings, name = served_settings(flags, environ={each: os.environ.get(each, "") for each in fetching})
    return Model(settings, name)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Model:
    """A context manager. Calls from several threads, and streams that are open together, share steps."""

    def __init__(self, settings: Settings, name: str | None = None) -> None:
        with _callers_state_kept():
            self._runtime: Runtime | None = Runtime(settings, name=name, owns_process=False)
        self._hooks = self._runtime.hooks
        self._lock = threading.RLock()
        self._inboxes: dict[str, deque[Event]] = {}

    @property
    def info(self) -> Json:
        """What a server's `/info` says."""
        with self._lock:
            return self._open().describe()

    def predict(self, instances: Sequence[Instance], **parameters: Any) -> list[Any]:
        """One prediction for each instance, in their order. `parameters` are the instances' defaults."""
        given = _listed(instances)
        predictions = {each["index"]: each["prediction"] for each in self._run(given, parameters, False)}
        return [predictions[index] for index in range(len(given))]

    def stream(self, instances: Sequence[Instance], **parameters: Any) -> Generator[Json, None, None]:
        """Events with an `index` and a `delta` or a `prediction`. Closing the generator stops its work."""
        return self._run(_listed(instances), parameters, self._hooks.postprocess is None)

    def close(self) -> None:
        """Free the model's memory."""
        from .devices import return_memory

        with self._lock:
            if self._runtime:
                self._runtime.close()
                device, self._runtime = self._runtime.device, None
                return_memory(device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Runtime:
        if self._runtime is None:
            raise UsageError("the model is closed; load it again")
        return self._runtime

    def _run(self, given: list[Instance], parameters: Json, deltas: bool) -> Generator[Json, None, None]:
        instances = []
        for index, each in enumerate(given):
            if not isinstance(made := self._hooks.before(each, index), str | Mapping):
                raise BadRequest("must be a string or an object", index=index)
            instances.append(parameters | ({"prompt": made} if isinstance(made, str) else dict(made)))
        with closing(self._events(Request(uuid.uuid4().hex, instances, deltas))) as events:
            for event in events:
                if deltas and event.delta and any(event.delta.values()):
                    yield {"index": event.index, "delta": without_lazy(event.delta)}
                if event.result is not None:
                    prediction = self._hooks.after(
                        without_lazy(event.result), given[event.index], event.index
                    )
                    yield {"index": event.index, "prediction": prediction}

    def _events(self, request: Request) -> Generator[Event, None, None]:
        if not (unfinished := len(request.instances)):
            return
        inbox: deque[Event] = deque()
        try:
            with self._lock:
                self._open().submit(request)
                self._inboxes[request.id] = inbox
            while unfinished:
                while not inbox:
                    with self._lock:
                        for event in () if inbox else self._open().step():
                            self._inboxes.get(event.request_id, deque()).append(event)
                if (event := inbox.popleft()).error:
                    raise event.error
                unfinished -= event.result is not None
                yield event
        finally:
            with self._lock:
                self._inboxes.pop(request.id, None)
                if self._runtime:
                    self._runtime.abort(request.id)


def _listed(instances: Sequence[Instance]) -> list[Instance]:
    if isinstance(instances, str | Mapping):
        raise BadRequest('give a list, such as ["Hello"]', "instances")
    return list(instances)


@contextmanager
def _callers_state_kept() -> Iterator[None]:
    """Building a model draws random numbers, which would change what the caller's seed gives next."""
    import torch

    from .models.library_defaults import set_library_defaults

    with torch.random.fork_rng(devices=[]), set_library_defaults():
        yield
