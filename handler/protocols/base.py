"""What a wire format must provide. The same classes serve TorchServe and the embedded back end."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from ..errors import BadRequest, MarulaError
from ..messages import Event, Json, without_nulls
from ..traces import Trace
from .body import LazyArrays

DONE = "[DONE]"


@dataclass(frozen=True)
class Call:
    """What is known of a request besides its body."""

    id: str
    route: str
    # What `Runtime.describe` says: the task, its options, the adapters and so on.
    served: Json
    # Whether the task was chosen by one of Model Garden's names.
    garden: bool = False
    trace: Trace = field(default_factory=Trace)


class Codec(ABC):
    """One request and its reply in one wire format.

    The constructor reads the body into `instances` and `stream`, or raises BadRequest. It runs on one of the
    intake's threads. A route that takes no body is answered at once, by `reply([])`.
    """

    # Each holds its task's options, under their native names.
    instances: list[Json]
    stream = False

    @abstractmethod
    def __init__(self, body: Json, call: Call) -> None: ...

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        """Whether this is the format of a body that came by the predict route."""
        return False

    @abstractmethod
    def reply(self, results: list[Json]) -> Any:
        """The whole body of a plain reply, from each instance's result."""

    def chunks(self, event: Event) -> Iterable[Json]:
        """The server-sent events that pass on a delta, a result or both."""
        return ()

    def last_chunks(self, results: list[Json]) -> Iterable[Json | str]:
        """The server-sent events that end a stream which did not fail."""
        return (DONE,)

    def explain(self, error: MarulaError) -> MarulaError:
        """Reword an error of the runtime, which knows fields only by their native names."""
        return error

    @classmethod
    def error_body(cls, error: MarulaError) -> Json:
        """The body of a refusal, and the last event of a stream that broke."""
        place = {"index": error.index, "field": error.field} if isinstance(error, BadRequest) else {}
        return {"error": {"code": error.status, "message": str(error)} | without_nulls(place)}


class Info(Codec):
    """Says what is being served."""

    def __init__(self, body: Json, call: Call) -> None:
        self.instances = []
        self._served = call.served | {"dialect": "garden" if call.garden else "native"}

    def reply(self, results: list[Json]) -> Json:
        return self._served


class PlainText(str):
    """A reply that is sent as it is, and not as JSON."""


class TypedEvent(dict[str, Any]):
    """A chunk whose `type` is also the name of its server-sent event."""


def server_sent_events(chunks: Iterable[Json | str]) -> bytes:
    arrays, lines = LazyArrays(), []
    for chunk in chunks:
        if isinstance(chunk, TypedEvent):
            lines.append(b"event: %b\n" % chunk["type"].encode())
        if isinstance(chunk, str):
            data = chunk.encode()
        else:
            # In ASCII, because some clients also split lines at Unicode's other line breaks.
            data = to_json(chunk, ensure_ascii=True, inf_nan_mode="null", fallback=arrays.placeholder)
        lines.append(b"data: %b\n\n" % data)
    return arrays.fill(b"".join(lines))
