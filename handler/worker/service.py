"""Turns routes and bodies into the runtime's requests, and its events into the bytes of replies."""

from dataclasses import dataclass, field

from ..errors import MarulaError, TooLarge
from ..failures import explain
from ..messages import Event, Json, Request
from ..protocols.base import Call, Exchange, server_sent_events
from ..protocols.body import MAX_REPLY_BYTES, read_body, write_body
from ..protocols.routes import format_of, format_of_route, takes_body
from ..runtime import Runtime
from ..settings import GARDEN_TASKS
from .frames import ABORT, STATS, Order, Piece


@dataclass
class _Reply:
    exchange: Exchange
    results: dict[int, Json] = field(default_factory=dict)
    size: int = 0
    # Until a stream's first event has gone out, a failure can still have its own status.
    started: bool = False


class Service:
    """Neither `take` nor `step` raises: whatever goes wrong becomes the reply of the request that it hit."""

    def __init__(self, runtime: Runtime, name: str | None = None) -> None:
        """`name` is what clients are told the model is, where that is not the folder that was loaded."""
        self._runtime = runtime
        self._name = {"model": name} if name else {}
        self._replies: dict[str, _Reply] = {}

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    def describe(self) -> Json:
        return self._runtime.describe() | self._name

    def take(self, order: Order) -> list[Piece]:
        """Start or stop a request. Refusals, and answers that need no model, come back at once."""
        if order.route == ABORT:
            self._drop(order.id)
            return []
        wire_format, exchange = format_of_route(order.route), None
        try:
            if order.route == STATS:
                return [_plain(order.id, 200, self._runtime.stats())]
            body = read_body(order.body) if takes_body(order.route) else {}
            call = Call(order.id, order.route, self.describe(), self._runtime.settings.task in GARDEN_TASKS)
            wire_format = format_of(body, call)
            exchange = wire_format(body, call)
            if not exchange.instances:
                return [_plain(order.id, 200, exchange.reply([]))]
            self._runtime.submit(Request(order.id, exchange.instances, exchange.stream))
        except Exception as cause:
            error = explain(cause, "reading a request")
            error = exchange.explain(error) if exchange else error
            return [_plain(order.id, error.status, wire_format.error_body(error))]
        self._replies[order.id] = _Reply(exchange)
        return []

    def step(self) -> list[Piece]:
        """Run one step of the model. Each request gets one piece at most."""
        news: dict[str, list[Event]] = {}
        for event in self._runtime.step():
            news.setdefault(event.request_id, []).append(event)
        pieces = []
        for request_id, events in news.items():
            try:
                piece = self._advance(request_id, events)
            except Exception as cause:
                piece = self._failure(request_id, explain(cause, "writing a reply"))
            if piece:
                pieces.append(piece)
                if piece.last:
                    self._drop(request_id)
        return pieces

    def _advance(self, request_id: str, events: list[Event]) -> Piece | None:
        reply = self._replies[request_id]
        exchange = reply.exchange
        chunks: list[Json | str] = []
        for event in events:
            if event.error:
                raise event.error
            if event.result is not None:
                reply.results[event.index] = event.result
                reply.size += len(write_body(event.result))
            if exchange.stream:
                chunks += exchange.chunks(event)
        if reply.size > MAX_REPLY_BYTES:
            raise TooLarge(
                f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB; ask for less at a time"
            )
        finished = len(reply.results) == len(exchange.instances)
        if finished:
            results = [reply.results[index] for index in range(len(reply.results))]
            if not exchange.stream:
                return _plain(request_id, 200, exchange.reply(results))
            chunks += exchange.last_chunks(results)
        elif not chunks:
            return None
        data = server_sent_events(chunks)
        reply.started = True
        return Piece(request_id, 200, True, finished, data)

    def _failure(self, request_id: str, error: MarulaError) -> Piece:
        reply = self._replies[request_id]
        body = reply.exchange.error_body(reply.exchange.explain(error))
        if reply.started:
            return Piece(request_id, error.status, True, True, server_sent_events([body]))
        return _plain(request_id, error.status, body)

    def _drop(self, request_id: str) -> None:
        self._replies.pop(request_id, None)
        self._runtime.abort(request_id)


def _plain(request_id: str, status: int, body: object) -> Piece:
    return Piece(request_id, status, False, True, write_body(body))
