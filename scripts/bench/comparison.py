"""Contenders that take turns at one text-generation workload."""

import contextlib
import functools
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import harness
from contenders import Command, Peer, Served
from workloads import Workload

from marula.bench.figures import Figures

Contenders = Mapping[str, Served | Peer]


class Pool:
    """The loaded contenders. They stay loaded between rounds, and for the next workload if it has them."""

    def __init__(self) -> None:
        self._running: dict[Command, tuple[contextlib.ExitStack, Any]] = {}

    def get(self, contender: Served | Peer, workload: Workload) -> Any:
        command = contender.command(workload)
        if command not in self._running:
            stack = contextlib.ExitStack()
            self._running[command] = stack, stack.enter_context(contender.start(command))
        return self._running[command][1]

    def keep(self, commands: list[Command]) -> None:
        for command in self._running.keys() - commands:
            self._running.pop(command)[0].close()


def compare(
    workload: Workload,
    contenders: Contenders,
    pool: Pool,
    rounds: int,
    warm_up: Workload,
    sample: Mapping[str, int] | None = None,
) -> dict[str, Figures]:
    """`sample` gives some contenders only that many of the requests."""
    nonce = uuid.uuid4().hex

    def turn(name: str, number: int) -> Figures:
        contender = contenders[name]
        if workload.by == "start_s":
            pool.keep([])
        # Contenders that share a server would otherwise find each other's prompts in its prefix cache.
        api = contender.api if isinstance(contender, Served) and contender.api != "stream" else ""
        instances = workload.instances(f"{nonce}{number}{api}")[: (sample or {}).get(name)]
        figures = contender.measure(pool.get(contender, workload), workload, instances)
        wanted, made = sum(each["max_tokens"] for each in instances), figures.get("tokens_per_s", 0)
        if made and instances[0]["ignore_eos"] and round(made * figures["seconds"]) != wanted:
            raise RuntimeError(f"{name} made {made * figures['seconds']:.0f} tokens instead of {wanted}")
        return figures

    # Whatever has to be converted is converted here, before anything is timed.
    commands = [contender.command(workload) for contender in contenders.values()]
    pool.keep([] if workload.by == "peak_mb" else commands)
    for name, contender in contenders.items():
        contender.measure(pool.get(contender, workload), warm_up, warm_up.instances(nonce + name))
    return harness.take_turns({name: functools.partial(turn, name) for name in contenders}, rounds)


def with_release(contenders: Contenders, program: str | None) -> Contenders:
    """Add the first of Marula's set-ups again, as another installation's command serves it."""
    served = [each for each in contenders.values() if type(each) is Served]
    return (
        {**contenders, "release": replace(served[0], program=(program,))}
        if program and served
        else contenders
    )
