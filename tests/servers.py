"""Real servers for tests: `marula serve` on either back end, and the stock `torchserve` command."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import requests

from marula.worker.frames import WorkerRequest

BACKENDS = [pytest.param("torchserve", marks=pytest.mark.torchserve), "embedded"]
PATIENCE = 300
MARULA = Path(sys.executable).with_name("marula")


def wait_for(condition, what, seconds=PATIENCE):
    """Poll until `condition()` is true, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def parse_events(lines):
    """The server-sent events in some lines of bytes: JSON, and the string "[DONE]"."""
    for line in lines:
        if line and not line.startswith(b"event: "):
            assert line.startswith(b"data: "), line
            yield "[DONE]" if line == b"data: [DONE]" else json.loads(line[6:])


def events_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["Content-Type"].startswith("text/event-stream")
    return parse_events(response.iter_lines(chunk_size=None))


def ask(service, body, route="/predict"):
    """Send a body to a `Service` in this process. Returns the status, and the JSON or the list of events."""
    chunks = service.take(
        WorkerRequest("only", route, body if isinstance(body, bytes) else json.dumps(body).encode())
    )
    while service.busy:
        chunks += service.step()
    assert [chunk.last for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    data = b"".join(chunk.data for chunk in chunks)
    return chunks[0].status, list(parse_events(data.splitlines())) if chunks[0].streamed else json.loads(data)


class Server:
    """A process and its address. `temp` is its TMPDIR, and `log` all that it has printed."""

    def __init__(self, command, folder, env=None, cwd=None):
        self.url, self.predict_route, self.headers = None, "/predict", {}
        self.temp, self._log = folder / "t", folder / "log"
        self.temp.mkdir()
        env = (
            os.environ
            | {"TMPDIR": str(self.temp)}
            | {name: str(value) for name, value in (env or {}).items()}
        )
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=env,
                cwd=cwd,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def get(self, route, headers=None):
        return requests.get(self.url + route, headers=self.headers | (headers or {}), timeout=PATIENCE)

    def post(self, body, route=None, headers=None, **options):
        """Bytes go as they are, with no Content-Type, and anything else as JSON."""
        options |= {"data": body} if isinstance(body, bytes) else {"json": body}
        url = self.url + (route or self.predict_route)
        return requests.post(url, headers=self.headers | (headers or {}), timeout=PATIENCE, **options)

    def predict(self, instances, **parameters):
        response = self.post({"instances": instances, "parameters": parameters})
        assert response.status_code == 200, response.text
        return response.json()["predictions"]

    def stream(self, instances, **parameters):
        """The open response of a streamed request, for `events_of`."""
        return self.post({"instances": instances, "parameters": parameters | {"stream": True}}, stream=True)

    def metric(self, name):
        """The value on the metrics page of `name`, labels included."""
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else None

    def wait_until(self, condition, what):
        """Like `wait_for`, but it fails at once, with the log, if the server exits."""

        def check():
            exited = self.process.poll() is not None
            value = condition()
            assert value or not exited, f"the server exited before {what}:\n{self.log}"
            return value

        return wait_for(check, what)

    def answers(self, route):
        with contextlib.suppress(requests.ConnectionError):
            return self.get(route).status_code == 200

    def wait_until_healthy(self):
        self.wait_until(lambda: self.answers("/health"), "it was healthy")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def descendant(self, word):
        """The one process under the server that has `word` in its command line."""
        (found,) = [each for each in self.descendants() if word in " ".join(each.cmdline())]
        return found

    def worker(self):
        return self.descendant("model_service_worker" if "end: TorchServe" in self.log else "worker.embedded")


@contextlib.contextmanager
def serve(*arguments, env=None, wait=True, cwd=None, program=MARULA):
    """Run `marula serve ARGUMENTS` on a free port. Without `wait`, only the port is waited for."""
    env = {"MARULA_DRAIN_TIMEOUT": 2} | (env or {})
    port = () if "AIP_HTTP_PORT" in env else ("--port", 0)
    with tempfile.TemporaryDirectory(prefix="s") as folder:
        server = Server([program, "serve", *port, *arguments], Path(folder), env, cwd)
        try:
            found = server.wait_until(
                lambda: re.search(r"Listening on \S+:(\d+);", server.log), "it listened"
            )
            server.url = f"http://127.0.0.1:{found[1]}"
            if "MARULA_API_KEY" in env:
                server.headers = {"Authorization": f"Bearer {env['MARULA_API_KEY']}"}
            if wait:
                server.wait_until_healthy()
            yield server
        finally:
            server.process.terminate()
            try:
                server.process.wait(60)
            finally:
                server.process.kill()


@contextlib.contextmanager
def stock_torchserve(model, name="model", env=None):
    """Run the `torchserve` command on a .mar or its unpacked folder. Only its ports are configured."""
    with tempfile.TemporaryDirectory(prefix="s") as folder:
        port, folder = free_port(), Path(folder)
        (folder / "config.properties").write_text(
            f"inference_address=http://127.0.0.1:{port}\nmanagement_address=http://127.0.0.1:0\n"
            f"metrics_address=http://127.0.0.1:0\ngrpc_inference_port=0\ngrpc_management_port=0\n"
            f"initial_worker_port={free_port()}\ndisable_system_metrics=true\n"
        )
        command = [Path(sys.executable).with_name("torchserve"), "--start", "--foreground", "--ncs"]
        command += ["--disable-token-auth", "--ts-config", "config.properties"]
        command += ["--model-store", model.parent, "--models", f"{name}={model.name}"]
        server = Server(command, folder, {"TEMP": folder / "t"} | (env or {}), cwd=folder)
        server.url, server.predict_route = f"http://127.0.0.1:{port}", f"/predictions/{name}"
        try:
            outcome = re.compile("-> WORKER_MODEL_LOADED|-> WORKER_STOPPED|Failed to load model")
            found = server.wait_until(lambda: outcome.search(server.log), "the model loaded")
            assert "LOADED" in found[0], server.log[-5000:]
            server.wait_until(lambda: server.answers("/ping"), "it listened")
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)
            server.process.wait()
