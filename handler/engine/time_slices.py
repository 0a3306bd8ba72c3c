"""Runs a call that cannot be taken apart, such as `generate`, a few milliseconds at a time.

The call has a thread of its own, which serves only as a stack that can be paused: it runs while its caller
waits, so the model is never used by two threads at once.
"""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

_T = TypeVar("_T")
SLICE_SECONDS = 0.05


class _Stopped(BaseException):
    """Unwinds a call that nobody waits for. It is no Exception, so that no library catches it."""


class _Call(threading.Thread):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(name="marula-sliced-call", daemon=True)
        self.outcome: Future[Any] = Future()
        self._unwanted = False
        self._function, self._deadline = function, 0.0
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)

    def run(self) -> None:
        self._resumed.acquire()
        try:
            self.outcome.set_result(self._function())
        except _Stopped:
            self.outcome.cancel()
        except BaseException as error:
            self.outcome.set_exception(error)
        self._paused.release()

    def advance(self) -> None:
        self._deadline = time.monotonic() + SLICE_SECONDS
        self._resumed.release()
        self._paused.acquire()

    def stop(self) -> None:
        self._unwanted = True
        self._resumed.release()

    def pause_if_due(self) -> None:
        if time.monotonic() >= self._deadline:
            self._paused.release()
            self._resumed.acquire()
        if self._unwanted:
            raise _Stopped


def add_pauses(model: nn.Module) -> None:
    """Let a sliced call pause before each forward pass, and before each of the model's layers."""
    for module in model.modules():
        if module is model or isinstance(module, GradientCheckpointingLayer):
            module.register_forward_pre_hook(_pause_if_due)


def _pause_if_due(*_: Any) -> None:
    if isinstance(call := threading.current_thread(), _Call):
        call.pause_if_due()


def in_slices(function: Callable[[], _T]) -> Generator[None, None, _T]:
    """Each `next` runs one slice. Closing the generator ends the call, and frees what it holds."""
    call = _Call(function)
    call.start()
    call.advance()
    try:
        while not call.outcome.done():
            yield
            call.advance()
    except GeneratorExit:
        # It wakes only to unwind, so there is nothing to wait for.
        call.stop()
        raise
    result: _T = call.outcome.result()
    return result
