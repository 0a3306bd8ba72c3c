"""What hosts and the runtime say to each other. Instances and results are JSON."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .errors import MarulaError
from .traces import Trace

Json = dict[str, Any]


class LazyJson(ABC):
    """An array in a result or a reply that writes its own JSON, because its objects would be too many."""

    @abstractmethod
    def pieces(self) -> Iterable[bytes]:
        """The elements' JSON, in ASCII. A piece is one element, or several with commas between."""

    @abstractmethod
    def size(self) -> int:
        """About how many bytes they have."""


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def without_lazy(fields: Json) -> Json:
    """A delta or a result with plain lists in it."""
    return {
        name: json.loads(b"[%b]" % b",".join(value.pieces())) if isinstance(value, LazyJson) else value
        for name, value in fields.items()
    }


@dataclass(frozen=True)
class Request:
    """One call by a client. Each instance holds its task's options, under their native names."""

    id: str
    instances: list[Json]
    # Whether anyone reads the deltas. Without it, a task may send results only.
    stream: bool = False
    trace: Trace = field(default_factory=Trace, compare=False)


# Not frozen, which would triple the cost of making one for each token.
@dataclass(slots=True)
class Event:
    """News of one instance. A result ends the instance; an error ends its whole request.

    Deltas join to the result, and the last one may arrive in the same event as the result.
    """

    request_id: str
    index: int
    delta: Json | None = None
    result: Json | None = None
    error: MarulaError | None = None
