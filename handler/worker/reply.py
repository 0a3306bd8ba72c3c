"""Collects one request's events, and writes them as the pieces of its reply."""

from ..errors import MarulaError, TooLarge
from ..failures import explain
from ..messages import Event, Json
from ..protocols.base import Codec, server_sent_events
from ..protocols.body import MAX_REPLY_BYTES, write_body
from .frames import ResponseChunk


class Reply:
    """Nothing here raises: a failure becomes the reply's last piece."""

    def __init__(self, request_id: str, codec: Codec) -> None:
        self.unsent: list[Json | str] = []
        # Until a stream's first event has gone out, a failure can still have its own status.
        self.started = False
        self.over = False
        self._id, self._codec = request_id, codec
        self._results: dict[int, Json] = {}
        self._size = 0
        self._error: MarulaError | None = None

    def take(self, event: Event) -> None:
        if self.over:
            return
        try:
            if event.error:
                raise event.error
            if event.result is not None:
                self._keep(event.index, event.result)
            if self._codec.stream:
                self.unsent += self._codec.chunks(event)
        except Exception as cause:
            self._error, self.over = explain(cause, "writing a reply"), True

    def piece(self) -> ResponseChunk:
        """All that is new."""
        unsent, self.unsent = self.unsent, []
        try:
            return self._failure(self._error, unsent) if self._error else self._success(unsent)
        except Exception as cause:
            return self._failure(explain(cause, "writing a reply"), [])

    def _keep(self, index: int, result: Json) -> None:
        self._size += len(write_body(result))
        if self._size > MAX_REPLY_BYTES:
            raise TooLarge(
                f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB; ask for less at a time"
            )
        self._results[index] = result
        self.over = len(self._results) == len(self._codec.instances)

    def _success(self, chunks: list[Json | str]) -> ResponseChunk:
        if self.over:
            results = [self._results[index] for index in range(len(self._results))]
            if not self._codec.stream:
                return plain(self._id, 200, self._codec.reply(results))
            chunks += self._codec.last_chunks(results)
        data = server_sent_events(chunks)
        self.started = True
        return ResponseChunk(self._id, 200, True, self.over, data)

    def _failure(self, error: MarulaError, chunks: list[Json | str]) -> ResponseChunk:
        body = self._codec.error_body(self._codec.explain(error))
        if self.started:
            return ResponseChunk(self._id, error.status, True, True, server_sent_events([*chunks, body]))
        return plain(self._id, error.status, body)


def plain(request_id: str, status: int, body: object) -> ResponseChunk:
    return ResponseChunk(request_id, status, False, True, write_body(body))
