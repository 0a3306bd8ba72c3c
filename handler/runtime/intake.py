"""The threads that parse, check and tokenize requests, beside the step loop."""

import threading
import time
from collections.abc import Generator
from concurrent import futures
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")
# Work that yields wherever it may pause. If it yields a future, it pauses until that is done.
Turns = Generator[Future[Any] | None, None, _T]

SMALL_BYTES = 32 * 1024
_TURN_SECONDS = 0.010
_LONGEST_REST = 0.5
# How long a step waits for small requests that have just come, so that they need not wait for the next one.
_LEAST_GRACE = 0.001
_GRACE_OF_A_STEP = 0.1
# With nothing to run, a step waits this long for news, so that the host's loop does not spin.
_IDLE_SECONDS = 0.005


class Intake:
    """Small requests have a lane of their own. Large or slow ones take turns in the bulk lane.

    A step takes the GIL back after each of its kernels, so a busy thread beside it slows it many times
    over. While the model runs, the bulk lane therefore rests for as long as it works.
    """

    def __init__(self) -> None:
        self._quick = ThreadPoolExecutor(2, "marula-intake")
        self._bulk = ThreadPoolExecutor(4, "marula-intake-bulk")
        self._in_bulk: set[threading.Thread] = set()
        self._fresh: list[Future[Any]] = []
        self._news = threading.Event()
        self._step_seconds: float | None = None
        self._inline_seconds = 0.0

    def start(self, work: Turns[_T], size: int) -> Future[_T]:
        """`size` is the request's, in bytes. Cancelling the future stops the work at its next pause."""
        future: Future[_T] = Future()
        future.add_done_callback(lambda _: self._news.set())
        if size > SMALL_BYTES:
            self._resume(work, future, self._bulk)
        elif self._step_seconds is None and self._inline_seconds < _TURN_SECONDS:
            # There is no step to delay, and waking a thread would only add to the latency.
            started = time.monotonic()
            self._turn(work, future, self._quick)
            self._inline_seconds += time.monotonic() - started
        else:
            self._fresh.append(future)
            self._resume(work, future, self._quick)
        return future

    def pace(self, step_seconds: float | None) -> None:
        """Say how long the last step took, or None if the model has nothing to do."""
        self._step_seconds, self._inline_seconds = step_seconds, 0.0

    def wait_for_fresh(self) -> None:
        if self._fresh:
            futures.wait(self._fresh, max(_LEAST_GRACE, _GRACE_OF_A_STEP * (self._step_seconds or 0)))
            self._fresh = []

    def wait_for_news(self) -> None:
        self._news.wait(_IDLE_SECONDS)
        self._news.clear()

    def close(self) -> None:
        for lane in (self._quick, self._bulk):
            lane.shutdown(cancel_futures=True)

    def _turn(self, work: Turns[_T], future: Future[_T], lane: ThreadPoolExecutor) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        # The future may be cancelled at any moment.
        with suppress(InvalidStateError):
            try:
                while not future.cancelled():
                    if awaited := next(work):
                        awaited.add_done_callback(lambda _: self._resume(work, future, lane))
                        return
                    if time.monotonic() > deadline:
                        self._resume(work, future, self._bulk)
                        return
                work.close()
            except StopIteration as end:
                future.set_result(end.value)
            except Exception as error:
                future.set_exception(error)

    def _resume(self, work: Turns[_T], future: Future[_T], lane: ThreadPoolExecutor) -> None:
        # It raises once the intake is closed.
        with suppress(RuntimeError):
            lane.submit(self._turn if lane is self._quick else self._bulk_turn, work, future, lane)

    def _bulk_turn(self, work: Turns[_T], future: Future[_T], lane: ThreadPoolExecutor) -> None:
        thread, started = threading.current_thread(), time.thread_time()
        self._in_bulk.add(thread)
        self._turn(work, future, lane)
        if self._step_seconds is not None:
            time.sleep(min((time.thread_time() - started) * (2 * len(self._in_bulk) - 1), _LONGEST_REST))
        self._in_bulk.discard(thread)
