"""Collects one request's events, and writes them as the chunks of its reply."""

import threading

from ..errors import MarulaError
from ..failures import explain
from ..messages import Event, Json
from ..protocols.base import Codec, PlainText, server_sent_events
from ..protocols.body import body_size, check_reply_size, write_body
from ..traces import Trace
from .frames import ResponseChunk
from .hooked import Postprocessed

_LARGE_BYTES = 2**20


class Reply:
    """Nothing here raises: a failure becomes the reply's last chunk."""

    # Set once the body has been read, which is before any result.
    codec: Codec

    def __init__(self, request_id: str, wire_format: type[Codec], trace: Trace) -> None:
        self._trace = trace
        self.wire_format = wire_format
        self.unsent: list[Json | str] = []
        # Until a stream's first event has gone out, a failure can still have its own status.
        self.started = False
        self.over = False
        # For hooks, which are on other threads.
        self.dropped = threading.Event()
        self.id = request_id
        self._results: dict[int, Json] = {}
        self._size = 0
        self._error: MarulaError | None = None

    @property
    def is_slow_to_write(self) -> bool:
        """Whether the last chunk is due, and is large or runs the user's code."""
        if not self.over or self._error:
            return False
        return self._size > _LARGE_BYTES or isinstance(self.codec, Postprocessed)

    def take(self, event: Event) -> None:
        if self.over:
            return
        try:
            if event.error:
                raise event.error
            if event.result is not None:
                self._keep(event.index, event.result)
            if self.codec.stream:
                self.unsent += self.codec.chunks(event)
        except Exception as cause:
            self._error, self.over = explain(cause, "writing a reply"), True

    def chunk(self) -> ResponseChunk:
        """All that is new."""
        unsent, self.unsent = self.unsent, []
        facts = self._trace.facts() if self.over or not self.started else None
        try:
            chunk = self._failure(self._error, unsent) if self._error else self._success(unsent)
        except Exception as cause:
            chunk = self._failure(explain(cause, "writing a reply"), [])
        return chunk._replace(facts=facts | (chunk.facts or {})) if facts else chunk

    def _keep(self, index: int, result: Json) -> None:
        self._size += body_size(result)
        check_reply_size(self._size)
        self._results[index] = result
        self.over = len(self._results) == len(self.codec.instances)

    def _success(self, unsent: list[Json | str]) -> ResponseChunk:
        if self.over:
            results = [self._results[index] for index in range(len(self._results))]
            if not self.codec.stream:
                return plain(self.id, 200, self.codec.reply(results))
            unsent += self.codec.last_chunks(results)
        data = server_sent_events(unsent)
        self.started = True
        return ResponseChunk(self.id, 200, True, self.over, None, data)

    def _failure(self, error: MarulaError, unsent: list[Json | str]) -> ResponseChunk:
        body = self.wire_format.error_body(self.codec.explain(error) if hasattr(self, "codec") else error)
        if self.started:
            return ResponseChunk(self.id, error.status, True, True, None, server_sent_events([*unsent, body]))
        return plain(self.id, error.status, body)


def plain(request_id: str, status: int, body: object) -> ResponseChunk:
    if isinstance(body, PlainText):
        return ResponseChunk(request_id, status, False, True, {"content_type": "text/plain"}, body.encode())
    return ResponseChunk(request_id, status, False, True, None, write_body(body))
