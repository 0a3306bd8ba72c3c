"""The routes that clients see. The gateway never parses a body: it admits a request and relays its reply."""

import asyncio
import contextlib
import functools
import re
import time
import uuid

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ..errors import MarulaError, Overloaded, Unavailable
from ..failures import explain
from ..protocols.base import server_sent_events
from ..protocols.body import check_body_size, check_upload_size, write_body
from ..protocols.garden import GARDEN_ROUTE
from ..protocols.openai_base import MODEL_ROUTE
from ..protocols.routes import PREDICT_ROUTE, ROUTES, format_of_route
from ..settings import Settings
from ..traces import VERSION_HEADER
from ..worker.frames import READ_SIZE, ResponseChunk
from . import playground
from .backend import Backend, Inbox
from .guard import Guard
from .metrics import Metrics
from .records import Records
from .uploads import Uploads

# nginx's number for a client that left before its reply ended.
CLIENT_LEFT = 499
_STATS_SECONDS = 2
_REQUEST_ID = re.compile(r"[\w.:/=-]{1,128}", re.ASCII)
_ID = web.RequestKey("id", str)
# How a request ended, where its status line could not say.
_OUTCOME = web.RequestKey("outcome", int)
_FACTS = web.RequestKey("facts", dict)


class Gateway:
    def __init__(self, settings: Settings, loopback: bool) -> None:
        self.backend: Backend | None = None
        self.draining = False
        self.open_requests = 0
        self.metrics = Metrics()
        self.metrics.open_requests.set_function(lambda: self.open_requests)
        self.metrics.ready.set_function(lambda: self._state() == "healthy")
        self._settings = settings
        self._guard = Guard(settings, loopback)
        self._uploads = Uploads(settings.client_timeout)
        self._records = Records(self.metrics)

    def application(self) -> web.Application:
        settings = self._settings
        app = web.Application(middlewares=[self._attend])
        app.on_response_prepare.append(_stamp)
        for path in dict.fromkeys(filter(None, ("/health", "/ping", settings.health_route))):
            app.router.add_get(path, self._health)
        for path, route in ROUTES.items():
            app.router.add_route(route.method, path, functools.partial(self._relay, path))
        app.router.add_get(MODEL_ROUTE + "{id:.+(?<!:predict)}", self._model)
        app.router.add_post(GARDEN_ROUTE, functools.partial(self._relay, GARDEN_ROUTE))
        predict_paths = (PREDICT_ROUTE, "/predictions/{name}", "/v1/models/{name}:predict")
        for path in filter(None, (*predict_paths, settings.predict_route)):
            app.router.add_post(path, functools.partial(self._relay, PREDICT_ROUTE))
        app.router.add_get("/metrics", self._metrics)
        app.add_routes(playground.routes(needs_key=bool(settings.api_key)))
        return app

    @web.middleware
    async def _attend(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Give a request its id, check who sent it, word its failure, and count it."""
        offered = request.headers.get("X-Request-Id", "")
        request[_ID] = offered if _REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex
        if request.match_info.handler == self._health:
            return await handler(request)
        started, status = time.monotonic(), CLIENT_LEFT
        try:
            try:
                self._guard.check(request)
                response = await handler(request)
            except Exception as error:
                response = _refusal(request, error)
            status = request.get(_OUTCOME, response.status)
            return response
        finally:
            self._record(request, status, time.monotonic() - started)

    def _record(self, request: web.Request, status: int, seconds: float) -> None:
        # The pattern, because the path itself is the client's text.
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        if route not in ("/metrics", playground.FILE_ROUTE) or status != 200:
            self._records.add(request[_ID], route, status, seconds, request.get(_FACTS))

    def _state(self) -> str:
        if self.draining:
            return "shutting down"
        return "healthy" if self.backend and not self.backend.down.is_set() else "loading"

    async def _health(self, request: web.Request) -> web.Response:
        state = self._state()
        return web.json_response({"status": state.capitalize()}, status=200 if state == "healthy" else 503)

    async def _metrics(self, request: web.Request) -> web.Response:
        if self.backend:
            # During a long step, the last figures will do.
            with contextlib.suppress(TimeoutError, Unavailable):
                self.metrics.worker_figures = await self.backend.stats(_STATS_SECONDS)
        return web.Response(body=self.metrics.page(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    def _admit(self) -> Backend:
        if self.backend is None or self._state() != "healthy":
            raise Unavailable(f"the server is {self._state()}; try again")
        if self.open_requests >= self.backend.served["capacity"] + self._settings.max_queue:
            raise Overloaded("the queue is full; try again")
        return self.backend

    async def _model(self, request: web.Request) -> web.StreamResponse:
        return await self._relay(MODEL_ROUTE + request.match_info["id"], request)

    async def _relay(self, route: str, request: web.Request) -> web.StreamResponse:
        started = time.monotonic()
        takes_files = self._admit().served["media"]
        check_upload = functools.partial(check_upload_size, most_mib=self._settings.max_upload_mib)
        async with self._uploads.body(request, check_upload if takes_files else check_body_size) as body:
            backend = self._admit()
            self.open_requests += 1
            try:
                async with backend.ask(route, body) as inbox:
                    request[_FACTS] = inbox.facts
                    chunk = await inbox.next()
                    if inbox.facts and chunk.status == 200:
                        # A plain reply comes only when its decoding is over.
                        held = 0 if chunk.streamed else inbox.facts["decode_seconds"]
                        self.metrics.first_token.observe(time.monotonic() - started - held)
                    return await self._respond(request, chunk, inbox)
            finally:
                self.open_requests -= 1

    async def _respond(self, request: web.Request, chunk: ResponseChunk, inbox: Inbox) -> web.StreamResponse:
        headers = {"Content-Type": f"{chunk.content_type}; charset=utf-8"}
        if chunk.streamed:
            headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        elif len(chunk.data) <= READ_SIZE:
            return web.Response(status=chunk.status, body=chunk.data, headers=headers)
        else:
            headers["Content-Length"] = str(len(chunk.data))
        response = web.StreamResponse(status=200 if chunk.streamed else chunk.status, headers=headers)
        try:
            await response.prepare(request)
            while True:
                request[_OUTCOME] = chunk.status
                for start in range(0, len(chunk.data), READ_SIZE):
                    async with asyncio.timeout(self._settings.client_timeout):
                        await response.write(chunk.data[start : start + READ_SIZE])
                if chunk.last:
                    return response
                try:
                    chunk = await inbox.next()
                except MarulaError as error:
                    event = server_sent_events([format_of_route(request.path).error_body(error)])
                    chunk = chunk._replace(status=error.status, last=True, data=event)
        except (TimeoutError, ConnectionError):
            request[_OUTCOME] = CLIENT_LEFT
            if request.transport:
                request.transport.abort()
            return response


async def _stamp(request: web.Request, response: web.StreamResponse) -> None:
    if _ID in request:
        response.headers["X-Request-Id"] = request[_ID]
    if facts := request.get(_FACTS):
        response.headers[VERSION_HEADER] = facts["version"]
    response.headers["X-Content-Type-Options"] = "nosniff"


def _refusal(request: web.Request, cause: Exception) -> web.Response:
    headers = {}
    if isinstance(cause, web.HTTPException):
        advice = "; predictions are at POST /predict" if cause.status in (404, 405) else ""
        error = MarulaError(cause.reason.lower() + advice)
        error.status = cause.status
        headers = {"Allow": cause.headers["Allow"]} if "Allow" in cause.headers else {}
    else:
        error = explain(cause, "relaying a request")
    if error.status in (429, 503):
        headers["Retry-After"] = "1"
    elif error.status == 401:
        # For the playground, Basic makes a browser ask for the key and send it with the page's requests.
        basic = playground.owns(request.path)
        headers["WWW-Authenticate"] = 'Basic realm="Marula", charset="UTF-8"' if basic else "Bearer"
    body = write_body(format_of_route(request.path).error_body(error))
    return web.Response(status=error.status, body=body, content_type="application/json", headers=headers)
