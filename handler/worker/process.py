"""Starts a worker, hears whether it loaded, and makes sure that nothing of it outlives this process."""

import contextlib
import logging
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from ..errors import MarulaError
from ..messages import Json
from .frames import receive_note, send_note

log = logging.getLogger(__name__)
_T = TypeVar("_T")

LINK_VARIABLE = "MARULA_WORKER_LINK"
# From the launch to the worker's first word. Fetching and loading come later, and have no limit.
_JOIN_SECONDS = 300
_POLL_SECONDS = 0.2
_STDERR = 2
# A socket's path may be about 100 bytes long.
_LONGEST_TEMP_ROOT = 60
# An OpenMP thread spins for some 60 microseconds before it sleeps, which bridges the gaps within a step.
# The default is 100 times that, and is lost at every barrier while the other thread waits for the same core.
_SPIN_COUNT = "3000"
# Its input closes when this process stops the worker or dies, even by SIGKILL.
_REAPER = 'read _; kill -s KILL -- "-$1"; rm -rf -- "$2"'


class WorkerProcess:
    """A worker that hosts the model by itself. A subclass puts TorchServe in between.

    `flags` are those of `marula serve`. They hold no secret: tokens are in the environment.
    """

    name = "the worker"

    def __init__(self, flags: Mapping[str, Any] | None, environ: Mapping[str, str] = os.environ) -> None:
        self._flags = flags
        self._last_lines: deque[str] = deque(maxlen=20)
        self._gave_up = False
        root = tempfile.gettempdir()
        root = root if len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="marula-", dir=root))
        self.link = socket.socket(socket.AF_UNIX)
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(str(self.folder / "link"))
            self._listener.listen()
            self._process = subprocess.Popen(
                self.prepare(),
                cwd=self.folder,
                env=self._environment(environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except BaseException:
            shutil.rmtree(self.folder)
            raise
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "marula-reaper", str(self._process.pid), str(self.folder)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def prepare(self) -> list[str]:
        """Write what the process needs into `folder`, and return its command line."""
        return [sys.executable, "-P", "-m", f"{__package__}.embedded"]

    def is_fatal(self, line: str) -> bool:
        """Whether a line of the process's output means that no worker will come."""
        return False

    @property
    def running(self) -> bool:
        return self._process.poll() is None and not self._gave_up

    def wait_until_ready(self) -> Json:
        """Return what the worker serves once it has answered a warm-up request, or raise why it cannot."""
        report = None
        with contextlib.suppress(OSError):
            self._listener.settimeout(_POLL_SECONDS)
            self.link.close()
            self.link, _ = self._wait_for(self._listener.accept, _JOIN_SECONDS)
            socket.send_fds(self.link, [b"."], [_STDERR])
            send_note(self.link, {"flags": self._flags, "folder": os.getcwd()})
            self.link.settimeout(_POLL_SECONDS)
            self._wait_for(lambda: self.link.recv(1, socket.MSG_PEEK))
            self.link.settimeout(None)
            report = receive_note(self.link)
        if not report:
            raise MarulaError(self.obituary())
        if "failed" in report:
            error = MarulaError(report["failed"])
            error.exit_code = report["exit_code"]
            raise error
        served: Json = report["ready"]
        return served

    def stop(self) -> None:
        self._reaper.communicate()
        self._process.wait()
        self._listener.close()
        self.link.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        # Only the gateway checks the key. TS_* would override TorchServe's private configuration.
        kept = {k: v for k, v in environ.items() if k != "MARULA_API_KEY" and not k.startswith("TS_")}
        if paths := kept.get("PYTHONPATH"):
            kept["PYTHONPATH"] = os.pathsep.join(os.path.abspath(each) for each in paths.split(os.pathsep))
        if "OMP_WAIT_POLICY" not in kept:
            kept.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)
        return kept | {LINK_VARIABLE: str(self.folder / "link")}

    def _wait_for(self, attempt: Callable[[], _T], seconds: float = math.inf) -> _T:
        """Repeat a socket call that times out, for as long as the process might still answer."""
        deadline = time.monotonic() + seconds
        while True:
            # Decided before the attempt: the process may have had its say and then exited.
            last_try = not self.running or time.monotonic() > deadline
            try:
                return attempt()
            except TimeoutError:
                if last_try:
                    raise

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                log.debug("%s: %s", self.name, line.rstrip())
                if not line.startswith("\tat "):
                    self._last_lines.append(line.rstrip())
                self._gave_up |= self.is_fatal(line)

    def obituary(self) -> str:
        self._reader.join(timeout=1)
        said = "".join(f"\n  {line}" for line in self._last_lines.copy())
        if self._process.poll() in (None, -signal.SIGKILL):
            hint = "A worker that is killed without a word has usually run out of memory."
        else:
            hint = f"Its exit status was {self._process.returncode}."
        return f"{self.name} stopped before the model was loaded. {hint}{said}"
