"""Turns routes and bodies into the runtime's requests, and its events into the bytes of replies."""

import json
import logging
import os
import time

from ..errors import MarulaError, ModelError
from ..failures import explain
from ..messages import Event, Json, Request
from ..protocols.base import Call
from ..protocols.body import read_body, write_body
from ..protocols.routes import PREDICT_ROUTE, format_of, format_of_route, takes_body
from ..runtime import READING_SECONDS, Runtime
from ..settings import GARDEN_TASKS
from .frames import ABORT, STATS, ResponseChunk, WorkerRequest
from .reply import Reply, plain

log = logging.getLogger(__name__)

# Passing a piece on costs far more than a token in it does. So each open request lets all streams wait this
# much longer for their next piece, which keeps the pieces to 4,000 a second however quick the steps are.
_PAUSE_FOR_EACH = 0.00025
_LONGEST_PAUSE = 0.05


class Service:
    """Whatever goes wrong becomes the reply of the request that it hit. A broken model ends the process."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._replies: dict[str, Reply] = {}
        self._flushed = 0.0
        if instance := runtime.settings.test_instance:
            self._answer_test(instance)

    @property
    def busy(self) -> bool:
        return self._runtime.busy

    @property
    def pause(self) -> float:
        """Seconds for which news may be held back, so that more of it travels together."""
        return min(_PAUSE_FOR_EACH * len(self._replies), _LONGEST_PAUSE)

    def describe(self) -> Json:
        return self._runtime.describe()

    def take(self, order: WorkerRequest) -> list[ResponseChunk]:
        """Start or stop a request. Refusals, and answers that need no model, come back at once."""
        if order.route == ABORT:
            self._drop(order.id)
            return []
        wire_format, codec = format_of_route(order.route), None
        try:
            if order.route == STATS:
                return [plain(order.id, 200, self._runtime.stats())]
            body = read_body(order.body) if takes_body(order.route) else {}
            call = Call(order.id, order.route, self.describe(), self._runtime.settings.task in GARDEN_TASKS)
            wire_format = format_of(body, call)
            codec = wire_format(body, call)
            if not codec.instances:
                return [plain(order.id, 200, codec.reply([]))]
            self._runtime.submit(Request(order.id, codec.instances, codec.stream), READING_SECONDS)
        except Exception as cause:
            error = explain(cause, "reading a request")
            error = codec.explain(error) if codec else error
            return [plain(order.id, error.status, wire_format.error_body(error))]
        self._replies[order.id] = Reply(order.id, codec)
        return []

    def step(self) -> list[ResponseChunk]:
        """Run one step of the model. A reply's first and last pieces are never held back."""
        for event in self._events():
            self._replies[event.request_id].take(event)
        now = time.monotonic()
        if due := now - self._flushed >= self.pause:
            self._flushed = now
        pieces = [
            reply.piece()
            for reply in self._replies.values()
            if reply.over or (reply.unsent and (due or not reply.started))
        ]
        for piece in pieces:
            if piece.last:
                self._drop(piece.id)
        return pieces

    def _answer_test(self, instance: Json) -> None:
        """Send it the way a client's goes, so that a model that fails it never takes traffic."""
        chunks = self.take(WorkerRequest("test", PREDICT_ROUTE, write_body({"instances": [instance]})))
        while not (chunks and chunks[-1].last):
            chunks = self.step()
        if (last := chunks[-1]).status != 200:
            error = json.loads(last.data.rpartition(b"data: ")[2] if last.streamed else last.data)["error"]
            raise ModelError(f"the model fails its test instance: {error['message']}")

    def _events(self) -> list[Event]:
        try:
            return self._runtime.step()
        except MarulaError as error:
            log.critical("The worker exits, because %s", error)
            # Only a new process gets a new CUDA context, and an orderly exit may wait for the old one.
            os._exit(1)

    def _drop(self, request_id: str) -> None:
        self._replies.pop(request_id, None)
        self._runtime.abort(request_id)
