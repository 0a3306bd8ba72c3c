"""Hosts the service in a TorchServe worker, in `continuousBatching` mode.

TorchServe calls `handle` again and again with every open request, and sends each one's body until the
request has had a first chunk.
"""

import json
import logging
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from ts.torch_handler.base_handler import BaseHandler

from ..errors import BadRequest
from ..protocols.body import write_body
from ..protocols.forms import is_upload, write_form
from ..protocols.routes import INFO_ROUTE, format_of_route, takes_body
from ..runtime.hooks import HOOK_NAMES, checked_hooks
from ..settings import load_settings
from ..traces import VERSION_HEADER
from ..worker.frames import ABORT, ResponseChunk, Unpacker, WorkerRequest, pack
from ..worker.process import LINK_VARIABLE
from ..worker.service import Service
from ..worker.startup import Link, load_service

# TorchServe kills a worker whose chunk is over `max_response_size`, which is 6.5 MB unless configured.
CHUNK_BYTES = 4 * 2**20
# A round trip through the JVM takes about a millisecond, so quicker steps share one.
TURN_SECONDS = 0.010
_LONGEST_TURN = 0.020
# TorchServe notices that a client left only by sending to it, and the first chunk fixes the status at 200.
SILENT_SECONDS = 10


@dataclass
class _Response:
    """What TorchServe has yet to be given for one request."""

    opened: float = field(default_factory=time.monotonic)
    unsent: bytearray = field(default_factory=bytearray)
    status: int = 200
    content_type: str = "application/json"
    version: str | None = None
    started: bool = False
    complete: bool = False

    def add(self, chunk: ResponseChunk) -> None:
        self.unsent += chunk.data
        if chunk.facts:
            self.version = chunk.facts["version"]
        self.status, self.content_type, self.complete = chunk.status, chunk.content_type, chunk.last


class MarulaHandler(BaseHandler):
    """Behind the gateway, a request holds frames, and one open response carries every reply's chunks:
    TorchServe's cost for a step grows with the open requests. Otherwise each request is a client's own.
    """

    service: Service

    def __init__(self) -> None:
        super().__init__()
        self._link: Link | None = None
        self._responses: dict[str, _Response] = {}
        self._carrier: _Response | None = None

    def initialize(self, context: Any) -> None:
        # Importing BaseHandler lets float32 products run in TF32, which changes answers.
        torch.set_float32_matmul_precision("highest")
        folder = Path(context.system_properties["model_dir"])
        own = (name for name in HOOK_NAMES if getattr(type(self), name) is not getattr(MarulaHandler, name))
        hooks = checked_hooks({name: getattr(self, name) for name in own}, type(self).__name__)
        if LINK_VARIABLE in os.environ:
            self._link = Link()
            self.service = self._link.load(folder, hooks)
        else:
            logging.getLogger("marula").setLevel(load_settings().log_level.upper())
            self.service = load_service(None, folder, context.system_properties.get("gpu_id"), hooks)
        self.initialized = True

    def preprocess(self, instance: Any) -> Any:
        """A subclass's is a hook: it gets one instance as the client sent it, and returns the task's."""
        return instance

    def postprocess(self, prediction: Any, instance: Any = None) -> Any:
        """A subclass's is a hook: it returns what the client gets for one prediction."""
        return prediction

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        ids = [context.request_ids[index] for index in range(len(data))]
        for left in self._responses.keys() - set(ids):
            del self._responses[left]
            self.service.take(WorkerRequest(left, ABORT))
        new = {index: request_id for index, request_id in enumerate(ids) if request_id not in self._responses}
        for index, request_id in new.items():
            self._responses[request_id] = _Response()
            if self._link and self._link.flags is not None:
                self._take_frames(self._responses[request_id], data[index]["body"])
            else:
                self._take_request(request_id, _route_of(context, index), data[index])
        self._run(eager=bool(new))
        context.stopping_criteria = {}
        return [self._send(context, index, request_id) for index, request_id in enumerate(ids)]

    def _take_frames(self, response: _Response, body: bytes) -> None:
        if self._carrier is None:
            self._carrier = response
        else:
            response.complete = True
        response.content_type = "application/octet-stream"
        for frame in Unpacker().feed(body):
            self._deliver(self.service.take(WorkerRequest(*frame)))

    def _take_request(self, request_id: str, route: str, fields: dict[str, Any]) -> None:
        body = fields.get("body", fields.get("data"))
        if is_upload(fields) and self.service.describe()["media"]:
            body = write_form(fields)
        elif takes_body(route) and fields.keys().isdisjoint(("body", "data")):
            error = BadRequest("TorchServe read the body as a form; send Content-Type: application/json")
            refusal = write_body(format_of_route(route).error_body(error))
            self._deliver([ResponseChunk(request_id, error.status, False, True, None, refusal)])
            return
        if not isinstance(body, bytes | bytearray):
            # TorchServe has decoded it, by its Content-Type.
            body = (body if isinstance(body, str) else json.dumps(body)).encode(errors="surrogatepass")
        self._deliver(self.service.take(WorkerRequest(request_id, route, bytes(body))))

    def _deliver(self, chunks: list[ResponseChunk]) -> None:
        for chunk in chunks:
            if self._carrier:
                self._carrier.unsent += pack(chunk)
            else:
                self._responses[chunk.id].add(chunk)

    def _run(self, eager: bool) -> None:
        """Step until the turn is over or a reply ends. With `eager`, any chunk may be a first token."""
        started, urgent = time.monotonic(), False
        backlog = any(len(response.unsent) > CHUNK_BYTES for response in self._responses.values())
        while self.service.busy and not backlog:
            chunks = self.service.step()
            self._deliver(chunks)
            urgent = urgent or any(eager or chunk.last for chunk in chunks)
            # Among many requests, one starts or ends in nearly every step.
            pause = min(self.service.pause, _LONGEST_TURN)
            if time.monotonic() - started >= (pause if urgent else max(pause, TURN_SECONDS)):
                break
        if self._carrier and not self.service.busy and len(self._carrier.unsent) <= CHUNK_BYTES:
            self._carrier.complete = True
            self._carrier = None

    def _send(self, context: Any, index: int, request_id: str) -> bytes:
        response = self._responses[request_id]
        data = bytes(response.unsent[:CHUNK_BYTES])
        del response.unsent[:CHUNK_BYTES]
        last = response.complete and not response.unsent
        silent = not (data or last or response.started or response is self._carrier)
        if silent and time.monotonic() - response.opened < SILENT_SECONDS:
            # A request that is left out of the answer stays open, with its status undecided.
            del context.request_ids[index]
            return b""
        # True ends a stream and False goes on. A stream of one chunk would get no headers: None is no stream.
        verdict = None if last and not response.started else last
        context.stopping_criteria[index] = lambda _: verdict
        if not response.started:
            context.set_response_status(response.status, idx=index)
            context.set_response_content_type(index, response.content_type)
            if response.version:
                context.set_response_header(index, VERSION_HEADER, response.version)
            response.started = True
        if last:
            del self._responses[request_id]
        return data


def _route_of(context: Any, index: int) -> str:
    """`/predictions/NAME/VERSION/v1/completions` is the route `/v1/completions`."""
    if context.get_request_header(index, "describe") == "True":
        return INFO_ROUTE
    rest = context.get_request_header(index, "url_path")
    return f"/{rest}" if rest else f"/predictions/{context.model_name}"
