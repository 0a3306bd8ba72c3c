"""Choosing between ways to compute one thing, by a quick timing on the GPU that will run them."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Name = TypeVar("Name")

# Above the rounding of 16-bit types, and far below the error of a wrong index.
_TOLERANCE = 0.03
# A challenger must be this much faster than the trusted way, so that noise decides nothing.
_MARGIN = 0.97
_TRIALS = 3
_CACHE_SWEEPS = 8

_winners: dict[tuple[torch.device, Hashable], Any] = {}
_timing = ContextVar("timing", default=True)


def can_time(device: torch.device) -> bool:
    """Timing waits for the GPU, which is forbidden while a CUDA graph is captured."""
    return _timing.get() and device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


@contextmanager
def untimed() -> Iterator[None]:
    """For made-up calls, whose kernels would be compiled and timed for nothing."""
    before = _timing.set(False)
    try:
        yield
    finally:
        _timing.reset(before)


def fastest(key: Hashable, device: torch.device, candidates: Mapping[Name, Callable[[], Tensor]]) -> Name:
    """The name of the quickest candidate, remembered under `key`. Call it at start-up, on sample inputs.

    The first candidate is the trusted one, and is the answer wherever nothing can be timed. Another wins only
    if it runs, gives the same result and is faster. Each is called several times.
    """
    trusted, *challengers = candidates
    if (device, key) not in _winners and challengers and can_time(device):
        expected = candidates[trusted]().clone()
        times = {trusted: _MARGIN * _milliseconds(candidates[trusted], device)}
        for name in challengers:
            if _agrees(candidates[name], expected, f"{name} for {key}"):
                times[name] = _milliseconds(candidates[name], device)
        _winners[device, key] = min(times, key=times.__getitem__)
        log.debug("Milliseconds for %s: %s", key, times)
    winner: Name = _winners.get((device, key), trusted)
    return winner


def _agrees(candidate: Callable[[], Tensor], expected: Tensor, title: str) -> bool:
    try:
        if _is_near(candidate(), expected):
            return True
        log.warning("The kernel %s answers wrongly here, so it is not used", title)
    # Triton's errors, such as too little shared memory, have no base class in common with torch's.
    except Exception as error:
        log.debug("The kernel %s does not run here: %s", title, error)
    return False


def _is_near(found: Tensor, expected: Tensor) -> bool:
    """Whole numbers name things, such as tokens, so one that is nearly right is wrong."""
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    return bool((found.float() - expected).norm() <= _TOLERANCE * expected.float().norm())


def _milliseconds(candidate: Callable[[], Tensor], device: torch.device) -> float:
    stream = torch.cuda.current_stream(device)
    filler = torch.empty(torch.cuda.get_device_properties(device).L2_cache_size // 4, device=device)
    trials = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_TRIALS)]
    for start, end in trials:
        # As in a real step, the cache holds other data, and the GPU is busy while Python launches.
        for _ in range(_CACHE_SWEEPS):
            filler.sum()
        start.record(stream)
        candidate()
        end.record(stream)
    stream.synchronize()
    return float(min(start.elapsed_time(end) for start, end in trials))
