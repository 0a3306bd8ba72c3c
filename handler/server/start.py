"""What `marula serve` does first: open the port, choose a back end and set the model loading."""

import contextlib
import functools
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import UsageError
from ..settings import Settings
from ..torchserve.launcher import JAVA_ADVICE, TorchServe, find_java
from ..worker.process import WorkerProcess

log = logging.getLogger(__name__)


def serve(settings: Settings, flags: Mapping[str, Any]) -> None:
    """Serve until SIGTERM or SIGINT. `flags` are those that `settings` were made from."""
    if settings.model is None and not settings.named_adapters:
        raise UsageError("no model was given; name one, as in `marula serve ./my-model`, or set MODEL_ID")
    _allow_many_connections()
    # Until the gateway's own handler is in place.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _listen(settings.host, settings.port) as listener:
        launch = _launcher(settings, flags)
        with launch() as first:
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            log.info("Listening on http://%s:%d; the model is loading", host, listener.getsockname()[1])
            # Imported while the worker starts.
            import asyncio

            from .lifetime import run_gateway

            asyncio.run(run_gateway(settings, listener, first, launch))


def _allow_many_connections() -> None:
    """With a shell's usual 1024 open files, an overloaded server could answer neither 429 nor health."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UsageError(
            f"cannot listen on {host}:{port}: {cause}. Choose another --host or --port"
        ) from None


def _launcher(settings: Settings, flags: Mapping[str, Any]) -> Callable[[], WorkerProcess]:
    java = None if settings.backend == "embedded" else find_java()
    if java:
        log.info("Back end: TorchServe")
        return functools.partial(TorchServe, flags=flags, java=java)
    if settings.backend == "torchserve":
        raise UsageError(f"{JAVA_ADVICE}. Without it, use --backend embedded")
    log.info("Back end: embedded%s", f", because {JAVA_ADVICE}" if settings.backend == "auto" else "")
    return functools.partial(WorkerProcess, flags)
