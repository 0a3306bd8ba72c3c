"""Turns routes and bodies into the runtime's requests, and its events into the bytes of replies."""

import json
import logging
import os
import time
from concurrent import futures

from ..errors import MarulaError, ModelError, UsageError
from ..failures import explain
from ..messages import Event, Json, Request
from ..protocols.base import Call
from ..protocols.body import check_upload_size, read_body, write_body
from ..protocols.forms import read_upload
from ..protocols.predict import listed_instances
from ..protocols.routes import PREDICT_ROUTE, format_of, format_of_route, is_predict_route, takes_body
from ..runtime import Runtime
from ..runtime.hooks import Hooks
from ..runtime.intake import SMALL_BYTES, Turns
from ..settings import GARDEN_TASKS
from .frames import ABORT, STATS, ResponseChunk, WorkerRequest
from .hooked import Postprocessed, preprocessed
from .reply import Reply, plain

log = logging.getLogger(__name__)

# Passing a chunk on costs far more than a token in it does. So each open request lets all streams wait this
# much longer for their next chunk, which keeps the chunks to 4,000 a second however quick the steps are.
_PAUSE_FOR_EACH = 0.00025
_LONGEST_PAUSE = 0.05
# Hooks may wait on the network, so there is a thread for each open request. They start when needed.
_THREADS = 1024
_POLL_SECONDS = 0.005


class Service:
    """Whatever goes wrong becomes the reply of the request that it hit. A broken model ends the process."""

    def __init__(self, runtime: Runtime, handler_hooks: Hooks | None = None) -> None:
        if handler_hooks and runtime.hooks:
            raise UsageError("both the handler's class and a file define hooks; keep one of them")
        self._runtime, self._hooks = runtime, handler_hooks or runtime.hooks
        self._threads = futures.ThreadPoolExecutor(_THREADS, "marula-replies")
        # The last chunks that are being written beside the steps, by request.
        self._finishing: dict[str, futures.Future[ResponseChunk]] = {}
        self._replies: dict[str, Reply] = {}
        self._flushed = 0.0
        if instance := runtime.settings.test_instance:
            self._answer_test(instance)

    @property
    def busy(self) -> bool:
        return self._runtime.busy or bool(self._finishing)

    @property
    def pause(self) -> float:
        """Seconds for which news may be held back, so that more of it travels together."""
        return min(_PAUSE_FOR_EACH * len(self._replies), _LONGEST_PAUSE)

    def describe(self) -> Json:
        return self._runtime.describe()

    def take(self, request: WorkerRequest) -> list[ResponseChunk]:
        """Start or stop a request. Answers that need no model come back at once."""
        if request.route == ABORT:
            self._drop(request.id)
            return []
        wire_format = format_of_route(request.route)
        try:
            if request.route == STATS:
                return [plain(request.id, 200, self._runtime.stats())]
            garden = self._runtime.settings.task in GARDEN_TASKS
            call = Call(request.id, request.route, self.describe(), garden)
            if not takes_body(request.route):
                return [plain(request.id, 200, wire_format({}, call).reply([]))]
            reply = Reply(request.id, wire_format, call.trace)
            self._runtime.receive(request.id, self._read(request.body, call, reply), len(request.body))
        except Exception as cause:
            error = explain(cause, "reading a request")
            return [plain(request.id, error.status, wire_format.error_body(error))]
        self._replies[request.id] = reply
        return []

    def _read(self, raw: bytes, call: Call, reply: Reply) -> Turns[Request]:
        """This runs on the intake's threads. The step loop sees `reply` again only at its first event."""
        if media := call.served["media"]:
            check_upload_size(len(raw), self._runtime.settings.max_upload_mib)
            body = read_upload(raw, media, is_predict_route(call.route))
        else:
            body = read_body(raw)
        if len(raw) > SMALL_BYTES:
            yield None
        hooked = self._hooks and is_predict_route(call.route) and "instances" in body
        given = listed_instances(body) if hooked else []
        if hooked and self._hooks.preprocess:
            made = self._threads.submit(preprocessed, self._hooks, given, reply.dropped)
            yield made
            body["instances"] = made.result()
        reply.wire_format = format_of(body, call)
        codec = reply.wire_format(body, call)
        if hooked and self._hooks.postprocess:
            codec = Postprocessed(codec, self._hooks, given, reply.dropped)
        reply.codec = codec
        return Request(call.id, codec.instances, codec.stream, call.trace)

    def step(self) -> list[ResponseChunk]:
        """Run one step of the model. A reply's first and last chunks are never held back."""
        for event in self._events():
            self._replies[event.request_id].take(event)
        now = time.monotonic()
        if due := now - self._flushed >= self.pause:
            self._flushed = now
        chunks = []
        for reply in self._replies.values():
            if reply.is_slow_to_write:
                if reply.id not in self._finishing:
                    self._finishing[reply.id] = self._threads.submit(reply.chunk)
            elif reply.over or (reply.unsent and (due or not reply.started)):
                chunks.append(reply.chunk())
        if self._finishing and not (chunks or self._runtime.busy):
            futures.wait(self._finishing.values(), _POLL_SECONDS, futures.FIRST_COMPLETED)
        chunks += [each.result() for each in self._finishing.values() if each.done()]
        for chunk in chunks:
            if chunk.last:
                self._drop(chunk.id)
        return chunks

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
        if reply := self._replies.pop(request_id, None):
            reply.dropped.set()
        self._finishing.pop(request_id, None)
        self._runtime.abort(request_id)
