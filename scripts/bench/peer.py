"""The part that all peers share. It uses the standard library only, so it runs in any environment.

A peer is a process that reads one round from each line of its input, and writes a line of timings for it.
"""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Call:
    options: dict[str, Any]
    started: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    finished: float = 0
    # Whatever the peer knows this call by, once it has taken it.
    handle: Any = None

    def receive(self, tokens: int, streamed: bool = True) -> None:
        """Tokens past `max_tokens` are a padded batch's waste, and do not count."""
        if tokens and not self.finished:
            now = time.perf_counter()
            self.tokens = min(self.tokens + tokens, self.options["max_tokens"])
            self.arrivals += [now] * streamed
            self.finished = now if self.tokens == self.options["max_tokens"] else 0


# Advances some of the calls that are in flight.
Step = Callable[[list[Call]], None]


def _run(step: Step, instances: list[dict[str, Any]], clients: int) -> list[Call]:
    waiting, calls, live = deque(instances), [], []
    while waiting or live:
        while waiting and len(live) < clients:
            calls.append(Call(waiting.popleft()))
            live.append(calls[-1])
        step(live)
        live = [call for call in live if not call.finished]
    return calls


def main(load: Callable[..., Step]) -> None:
    """`load` takes the keywords in the JSON object that is the only argument."""
    # Libraries print from native code too.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    step = load(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        calls = _run(step, **json.loads(line))
        names = ("started", "finished", "arrivals", "tokens")
        print(json.dumps([{name: getattr(call, name) for name in names} for call in calls]), file=replies)
