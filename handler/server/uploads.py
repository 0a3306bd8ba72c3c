"""Reads request bodies within one budget of memory, in which an upload that has stalled gives way."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from aiohttp import web

from ..errors import BadRequest, Overloaded
from ..protocols.body import MAX_BODY_BYTES, check_body_size
from ..worker.frames import READ_SIZE

# The bodies of all open requests together.
MAX_OPEN_BYTES = 8 * MAX_BODY_BYTES
# Small bodies may use this much more, so that large ones cannot shut them out.
_SMALL_BYTES = 256 * 1024
_RESERVE_BYTES = 2 * MAX_BODY_BYTES
# An upload has stalled if it brings less than so many bytes in so many seconds.
_STALL_BYTES, _STALL_SECONDS = 64 * 1024, 1.0


@dataclass(eq=False)
class _Upload:
    timeout: asyncio.Timeout
    check_size: Callable[[int], None]
    size: int = 0
    advanced: float = field(default_factory=time.monotonic)
    parts: list[bytes] = field(default_factory=list)


class Uploads:
    def __init__(self, client_timeout: float) -> None:
        self._client_timeout = client_timeout
        self._open_bytes = 0
        self._unfinished: set[_Upload] = set()

    @contextlib.asynccontextmanager
    async def body(
        self, request: web.Request, check_size: Callable[[int], None] = check_body_size
    ) -> AsyncIterator[bytes]:
        """The body, whose size counts against the budget until the block ends."""
        check_size(request.content_length or 0)
        upload = _Upload(asyncio.timeout(None), check_size)
        try:
            yield await self._read(request, upload)
        finally:
            self._open_bytes -= upload.size

    async def _read(self, request: web.Request, upload: _Upload) -> bytes:
        self._unfinished.add(upload)
        try:
            async with upload.timeout:
                while not request.content.at_eof():
                    upload.timeout.reschedule(asyncio.get_running_loop().time() + self._client_timeout)
                    part = await request.content.read(READ_SIZE)
                    if upload not in self._unfinished:
                        raise TimeoutError
                    self._add(upload, part)
            return b"".join(upload.parts)
        except TimeoutError:
            raise web.HTTPRequestTimeout from None
        except (web.RequestPayloadError, ConnectionError):
            raise BadRequest("the body is cut short, or not encoded as its headers say") from None
        finally:
            self._unfinished.discard(upload)
            upload.parts.clear()

    def _add(self, upload: _Upload, part: bytes) -> None:
        if (upload.size + len(part)) // _STALL_BYTES > upload.size // _STALL_BYTES:
            upload.advanced = time.monotonic()
        upload.parts.append(part)
        upload.size += len(part)
        self._open_bytes += len(part)
        upload.check_size(upload.size)
        budget = MAX_OPEN_BYTES + (_RESERVE_BYTES if upload.size <= _SMALL_BYTES else 0)
        while self._open_bytes > budget:
            since = time.monotonic() - _STALL_SECONDS
            stalled = [each for each in self._unfinished - {upload} if each.size and each.advanced < since]
            if not stalled:
                raise Overloaded("too many large requests are open; try again")
            self._drop(max(stalled, key=lambda each: each.size))

    def _drop(self, upload: _Upload) -> None:
        self._unfinished.remove(upload)
        self._open_bytes -= upload.size
        upload.size = 0
        if not upload.timeout.expired():
            upload.timeout.reschedule(0)
