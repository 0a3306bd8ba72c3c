"""The gateway's side of the worker: sends it requests, sorts its chunks by request, and notices its death."""

import asyncio
import contextlib
import json
import logging
import uuid
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import aiohttp

from ..errors import MarulaError, Unavailable
from ..messages import Json
from ..torchserve.launcher import TorchServe
from ..worker.frames import ABORT, READ_SIZE, STATS, ResponseChunk, Unpacker, WorkerRequest, pack
from ..worker.process import WorkerProcess

log = logging.getLogger(__name__)

_WATCH_SECONDS = 10
_LARGE_BYTES = 2**20


class Inbox:
    """The chunks of one reply. A slow client's pile up here, and hold up nobody else."""

    def __init__(self) -> None:
        self.complete = False
        # The latest that the worker has said of the request.
        self.facts: Json = {}
        self._chunks: list[ResponseChunk] = []
        self._error: MarulaError | None = None
        self._news = asyncio.Event()

    def put(self, chunk: ResponseChunk) -> None:
        self._chunks.append(chunk)
        self.complete = chunk.last
        self.facts.update(chunk.facts or ())
        self._news.set()

    def fail(self, error: MarulaError) -> None:
        self._error = error
        self._news.set()

    async def next(self) -> ResponseChunk:
        """All that has come, as one chunk, so that a gateway which falls behind writes less often."""
        while not self._chunks:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        chunks, self._chunks = self._chunks, []
        if len(chunks) == 1:
            return chunks[0]
        return chunks[-1]._replace(data=b"".join(chunk.data for chunk in chunks))


class Backend:
    """One life of an embedded worker, which takes its requests over the link."""

    def __init__(self, process: WorkerProcess) -> None:
        self.process = process
        self.served: Json = {}
        self.down = asyncio.Event()
        self._inboxes: dict[str, Inbox] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._writer: asyncio.StreamWriter | None = None
        self._sending_large = asyncio.Lock()

    async def connect(self) -> None:
        """Wait for the model to load, or raise why it did not."""
        self.served = await asyncio.to_thread(self.process.wait_until_ready)
        reader, self._writer = await asyncio.open_unix_connection(sock=self.process.link.dup())
        self._start(self._follow_link(reader))
        self._start(self._watch_process())

    @contextlib.asynccontextmanager
    async def ask(self, route: str, body: bytes = b"") -> AsyncIterator[Inbox]:
        """Run a request. Leaving the block before its last chunk stops its work."""
        if self.down.is_set():
            raise Unavailable("the worker is down; try again")
        request_id = uuid.uuid4().hex
        inbox = self._inboxes[request_id] = Inbox()
        taken = asyncio.Event()
        send = self._send_in_turn if len(body) > _LARGE_BYTES else self._send
        self._start(send(WorkerRequest(request_id, route, body), taken))
        try:
            yield inbox
        finally:
            del self._inboxes[request_id]
            if not inbox.complete and not self.down.is_set():
                self._start(self._abort(request_id, taken))

    async def watch(self, step_timeout: float) -> None:
        """Return when the worker is down. One that spends too long in a step is given up."""
        while not self.down.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.down.wait(), min(step_timeout, _WATCH_SECONDS))
            try:
                with contextlib.suppress(Unavailable):
                    await self.stats(step_timeout)
            except TimeoutError:
                log.error("The worker has been in one step for %g s; see MARULA_STEP_TIMEOUT", step_timeout)
                self.fail("the worker hung; try again")

    async def stats(self, seconds: float) -> Json:
        """The runtime's figures, which the worker gives between steps. It may raise TimeoutError."""
        async with asyncio.timeout(seconds), self.ask(STATS) as inbox:
            chunk = await inbox.next()
        figures: Json = json.loads(chunk.data) if chunk.status == 200 else {}
        return figures

    def fail(self, reason: str) -> None:
        """End every open request with an error, and take no more."""
        if not self.down.is_set():
            self.down.set()
            for inbox in self._inboxes.values():
                inbox.fail(Unavailable(reason))

    async def close(self) -> None:
        self.fail("the server is shutting down; try again")
        for task in self._tasks:
            task.cancel()
        if self._writer:
            self._writer.close()
        await asyncio.to_thread(self.process.stop)

    async def _send(self, request: WorkerRequest, taken: asyncio.Event) -> None:
        """Set `taken` once no later request can overtake this one."""
        assert self._writer
        self._writer.write(pack(request))
        await self._writer.drain()
        taken.set()

    async def _send_in_turn(self, request: WorkerRequest, taken: asyncio.Event) -> None:
        """Large bodies go one at a time, so that steps and small requests come between them."""
        async with self._sending_large:
            self._start(self._send(request, taken))
            await taken.wait()

    async def _abort(self, request_id: str, taken: asyncio.Event) -> None:
        await taken.wait()
        await self._send(WorkerRequest(request_id, ABORT), asyncio.Event())

    async def _sort(self, source: asyncio.StreamReader | aiohttp.StreamReader) -> None:
        unpacker = Unpacker()
        while data := await source.read(READ_SIZE):
            for frame in unpacker.feed(data):
                chunk = ResponseChunk(*frame)
                if inbox := self._inboxes.get(chunk.id):
                    inbox.put(chunk)

    async def _follow_link(self, reader: asyncio.StreamReader) -> None:
        await self._sort(reader)
        raise ConnectionError

    async def _watch_process(self) -> None:
        # A worker in a long step outlives its JVM, and the link with it.
        while self.process.running:
            await asyncio.sleep(0.25)
        raise ConnectionError

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self.fail("the worker stopped; try again")


class TorchServeBackend(Backend):
    """Each request is posted to TorchServe. Any response may carry chunks of any reply."""

    process: TorchServe

    def __init__(self, process: TorchServe) -> None:
        super().__init__(process)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=64),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            # TorchServe hands every header to the worker again at each step.
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
            raise_for_status=True,
        )

    async def close(self) -> None:
        await super().close()
        await self._session.close()

    async def _send(self, request: WorkerRequest, taken: asyncio.Event) -> None:
        payload = aiohttp.BytesPayload(pack(request))
        async with self._session.post(
            self.process.url, data=payload, headers=self.process.headers
        ) as response:
            taken.set()
            await self._sort(response.content)


def backend_for(process: WorkerProcess) -> Backend:
    return TorchServeBackend(process) if isinstance(process, TorchServe) else Backend(process)
