"""The budget for request bodies, with real sockets and no worker."""

import asyncio

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from marula.errors import MarulaError
from marula.protocols.body import MAX_BODY_BYTES
from marula.server import uploads as module
from marula.server.uploads import Uploads


def test_stalled_uploads_give_way(monkeypatch):
    uploads = Uploads(client_timeout=600)

    async def count(request):
        try:
            async with uploads.body(request) as body:
                return web.Response(text=str(len(body)))
        except MarulaError as error:
            return web.Response(status=error.status)

    async def held(size):
        while uploads._open_bytes != size:
            await asyncio.sleep(0.01)

    async def trial():
        app = web.Application()
        app.router.add_post("/", count)
        async with Server(app) as server, aiohttp.ClientSession() as session:

            async def post(size):
                async with session.post(server.make_url("/"), data=b" " * size) as response:
                    return response.status, await response.text()

            stalled = [await asyncio.open_connection(server.host, server.port) for _ in range(8)]
            for _, writer in stalled:
                writer.write(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % MAX_BODY_BYTES)
                writer.write(b" " * (MAX_BODY_BYTES - 1))
            await held(8 * (MAX_BODY_BYTES - 1))

            monkeypatch.setattr(module, "_STALL_SECONDS", 600)
            assert await post(100) == (200, "100")
            assert await post(2**20) == (429, "")
            monkeypatch.setattr(module, "_STALL_SECONDS", 0)
            assert await post(2**20) == (200, str(2**20))

            for _, writer in stalled:
                writer.write(b" ")
            statuses = [(await reader.readline()).split()[1] for reader, _ in stalled]
            assert sorted(statuses) == [b"200"] * 7 + [b"408"]
            await held(0)
            for _, writer in stalled:
                writer.close()

    asyncio.run(trial())
