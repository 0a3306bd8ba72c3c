"""What hosts and the runtime say to each other. Everything in an instance or a result is plain JSON."""

from dataclasses import dataclass
from typing import Any

from .errors import MarulaError

Json = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """One call by a client. Each instance holds its task's options, under their native names."""

    id: str
    instances: list[Json]
    # Whether anyone reads the deltas. Without it, a task may send results only.
    stream: bool = False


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
