"""Each finished request's log line, and its part in the metrics."""

import json
import logging
import math
import time

from ..errors import Overloaded
from ..messages import Json
from .metrics import Metrics

log = logging.getLogger(__name__)

# A line for each refusal would take time that an overloaded server lacks.
_OVERLOAD_LOG_SECONDS = 1
_MOST_ADAPTERS_LOGGED = 8


class Records:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._overload_logged = -math.inf

    def add(self, request_id: str, route: str, status: int, seconds: float, facts: Json | None) -> None:
        """`facts` are the worker's, for a request on which the model has worked."""
        self._metrics.count(route, status, seconds, facts["tokens"] if facts else {})
        if status == Overloaded.status:
            if time.monotonic() - self._overload_logged < _OVERLOAD_LOG_SECONDS:
                return
            self._overload_logged = time.monotonic()
        details = _details(facts) if facts else {}
        # As JSON, so that a space in an adapter's name starts no field.
        words = "".join(f" {name}={json.dumps(value)}" for name, value in details.items())
        fields = {"request_id": request_id, "route": route, "status": status, "seconds": round(seconds, 4)}
        level = logging.WARNING if status >= 500 else logging.INFO
        line = ("%s %d %.3f s id=%s%s", route, status, seconds, request_id, words)
        log.log(level, *line, extra={"fields": fields | details})


def _details(facts: Json) -> Json:
    details = {name: facts[name] for name in ("queue_seconds", "prefill_seconds", "decode_seconds")}
    prompt, completion = map(sum, zip(*facts["tokens"].values(), strict=True))
    if prompt:
        details |= {"prompt_tokens": prompt, "completion_tokens": completion}
    names = list(facts["tokens"])[:_MOST_ADAPTERS_LOGGED]
    return details | {"adapter": ",".join(names), "version": facts["version"]}
