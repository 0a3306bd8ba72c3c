"""Checks and tokenizes large requests a little at a time, so that they hold up nobody else."""

import time
from collections.abc import Callable, Iterator

from ..errors import MarulaError
from ..messages import Event
from .admission import Waiting


class Intake:
    """A request goes to `enter` only when all its jobs are made, so a bad one precedes any output."""

    def __init__(self, enter: Callable[[str, list[Waiting]], None]) -> None:
        self.requests: dict[str, tuple[Iterator[Waiting], list[Waiting]]] = {}
        self._enter = enter

    def read(self, request_id: str, jobs: Iterator[Waiting], seconds: float) -> None:
        """Take from `jobs`, which may raise a MarulaError, for about so long. The rest is left for later."""
        self._read(request_id, jobs, [], time.monotonic() + seconds)

    def read_on(self, seconds: float) -> list[Event]:
        """Give the request that has waited longest another turn. Returns its error, if it has one."""
        request_id = next(iter(self.requests))
        try:
            self._read(request_id, *self.requests.pop(request_id), time.monotonic() + seconds)
        except MarulaError as error:
            return [Event(request_id, 0, error=error.with_traceback(None))]
        return []

    def _read(self, request_id: str, jobs: Iterator[Waiting], made: list[Waiting], deadline: float) -> None:
        for job in jobs:
            made.append(job)
            if time.monotonic() > deadline:
                self.requests[request_id] = jobs, made
                return
        self._enter(request_id, made)
