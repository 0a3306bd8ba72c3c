"""Keeps a worker behind the gateway until a signal comes or a load fails, then drains and stops."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import signal
import socket
from collections.abc import Callable

from aiohttp import web

from ..protocols.routes import INFO_ROUTE
from ..settings import Settings
from ..worker.process import WorkerProcess
from .backend import backend_for
from .gateway import Gateway

log = logging.getLogger(__name__)

_ACCEPTED_AT_ONCE = 64


async def run_gateway(
    settings: Settings, listener: socket.socket, first: WorkerProcess, launch: Callable[[], WorkerProcess]
) -> None:
    """`first` is already starting. `launch` starts another each time that one dies."""
    # It would log a traceback, with the client's bytes, for each malformed request.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    gateway = Gateway(settings, ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
    runner = web.AppRunner(
        gateway.application(), access_log=None, handler_cancellation=True, shutdown_timeout=2
    )
    await runner.setup()
    # asyncio takes `backlog` new connections in one go, and nothing else is answered meanwhile.
    await web.SockSite(runner, listener, backlog=_ACCEPTED_AT_ONCE).start()
    listener.listen(socket.SOMAXCONN)
    # In a burst, collections would walk the libraries' objects again and again.
    gc.freeze()
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    keeper = asyncio.create_task(_keep_worker(gateway, first, launch, settings.step_timeout))
    keeper.add_done_callback(lambda _: signals.put_nowait(None))
    try:
        await signals.get()
        gateway.draining = True
        if not keeper.done():
            log.info("Stopping; %d open requests may finish first", gateway.open_requests)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(settings.drain_timeout):
                    # A second signal cuts this short.
                    while gateway.open_requests and signals.empty():
                        await asyncio.sleep(0.05)
        keeper.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await keeper
    finally:
        await runner.cleanup()


async def _keep_worker(
    gateway: Gateway, process: WorkerProcess, launch: Callable[[], WorkerProcess], step_timeout: float
) -> None:
    while True:
        backend = backend_for(process)
        try:
            await backend.connect()
            # The model has answered its warm-up. This proves the way to it.
            async with backend.ask(INFO_ROUTE) as inbox:
                await inbox.next()
            gateway.backend = backend
            log.info("Ready: %s", backend.served["task"])
            await backend.watch(step_timeout)
        finally:
            await backend.close()
        if gateway.draining:
            return
        log.error("The worker stopped; starting another")
        gateway.metrics.restarts.inc()
        process = launch()
