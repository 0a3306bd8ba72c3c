"""A worker's start: join the process that launched it, find the model, load it, and report."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..archive.locating import served_settings
from ..errors import MarulaError
from ..logs import adopt_library_logs, configure_logging
from ..runtime import Runtime
from ..runtime.hooks import Hooks
from ..settings import load_settings
from .frames import receive_note, send_note
from .process import LINK_VARIABLE
from .service import Service

log = logging.getLogger(__name__)

# A step lets go of the GIL in each kernel, and a busy thread then keeps it this long. The default is 5 ms.
_SWITCH_SECONDS = 0.0002


class Link:
    """The worker's end of the socket to the `WorkerProcess` that launched it."""

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(os.environ[LINK_VARIABLE])
        _, (terminal,), _, _ = socket.recv_fds(self.socket, 1, 1)
        # From here on, logs, progress bars and a crash's last words bypass TorchServe. It takes a closed
        # pipe for a dead worker, so a copy stays open.
        os.dup(sys.stderr.fileno())
        os.dup2(terminal, sys.stderr.fileno())
        os.close(terminal)
        brief = receive_note(self.socket)
        # None means that there is no gateway, and the model is the archive that TorchServe opened.
        self.flags: dict[str, Any] | None = brief["flags"]
        with contextlib.suppress(OSError):
            os.chdir(brief["folder"])

    def load(self, archive: Path | None = None, hooks: Hooks | None = None) -> Service:
        """Load the model and say so, or say why not and exit."""
        try:
            settings = load_settings(self.flags)
            configure_logging(settings)
            adopt_library_logs(settings)
            service = load_service(self.flags, archive if self.flags is None else None, hooks=hooks)
        except Exception as error:
            expected = isinstance(error, MarulaError)
            log.log(logging.DEBUG if expected else logging.ERROR, "The load failed", exc_info=True)
            cause = str(error) if expected else f"the model failed to load: {type(error).__name__}: {error}"
            send_note(self.socket, {"failed": cause, "exit_code": getattr(error, "exit_code", 1)})
            raise SystemExit(1) from None
        send_note(self.socket, {"ready": service.describe()})
        return service


def load_service(
    flags: Mapping[str, Any] | None = None,
    archive: Path | None = None,
    gpu_id: int | None = None,
    hooks: Hooks | None = None,
) -> Service:
    """`archive` is the folder that TorchServe unpacked, where that is what is served."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    settings, name = served_settings(flags, archive)
    return Service(Runtime(settings, gpu_id, name), hooks)
