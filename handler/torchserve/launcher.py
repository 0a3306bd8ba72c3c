"""Runs a private, stock TorchServe: its own ports, keys and temporary folder."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import MarulaError, UsageError
from ..messages import Json
from ..worker.process import WorkerProcess
from .config import private_properties, serving_files

OLDEST_JAVA = 17
JAVA_ADVICE = f"TorchServe needs Java {OLDEST_JAVA} or newer (on Debian: apt install default-jre-headless)"
_MODEL_NAME = "marula"
_SIMPLE_LOG = "-Dorg.apache.logging.log4j.simplelog"
# The JVM only passes bytes along, and shares its cores with the model.
_JVM_OPTIONS = (
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Xms32m",
    "-Xmx1g",
    # With fewer than three cores, Java would start a new thread for every step.
    "-Djava.util.concurrent.ForkJoinPool.common.parallelism=2",
    "-Dlog4j2.loggerContextFactory=org.apache.logging.log4j.simple.SimpleLoggerContextFactory",
    f"{_SIMPLE_LOG}.level=WARN",
    f"{_SIMPLE_LOG}.MODEL_LOG.level=INFO",
)
# TorchServe itself lives on after any of these.
_FATAL = re.compile("Failed to load model|Load model failed|Backend worker error")


def find_java() -> str | None:
    """The `java` that the `torchserve` command would run, if it is new enough."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    if java is None:
        return None
    said = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace").stderr
    version = re.search(r'version "(\d+)', said)
    return java if version and int(version[1]) >= OLDEST_JAVA else None


class TorchServe(WorkerProcess):
    """Serves `archive`, a .mar or its unpacked folder, and so runs the Python files in it.

    With `flags` in its place, it serves the gateway, from a folder that holds only Marula's entry file.

        with TorchServe(folder) as server:
            server.wait_until_ready()
            server.predict({"instances": ["Hello"]})
    """

    name = "TorchServe"

    def __init__(
        self,
        archive: Path | None = None,
        environ: Mapping[str, str] = os.environ,
        flags: Mapping[str, Any] | None = None,
        java: str | None = None,
    ) -> None:
        self._archive = archive
        self._java = java or find_java()
        self._port = _free_port()
        self.url = f"http://127.0.0.1:{self._port}/predictions/{_MODEL_NAME}"
        # What a request to `url` must carry. It is known once the server is ready.
        self.headers: dict[str, str] = {}
        # In the C locale, Java spoils the accents in the paths and variables that it hands the worker.
        super().__init__(flags, {**environ, "LC_ALL": "C.UTF-8"} if sys.platform == "linux" else environ)

    def prepare(self) -> list[str]:
        if self._java is None:
            raise UsageError(JAVA_ADVICE)
        # Importing `ts` is not needed to find its jar.
        package = importlib.util.find_spec("ts")
        if package is None or package.origin is None:
            raise UsageError("TorchServe is missing. Install it with: pip install torchserve==0.12.0")
        home = Path(package.origin).parents[1]
        properties = private_properties(self._port, _free_port())
        (self.folder / "config.properties").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
        return [
            self._java,
            *_JVM_OPTIONS,
            f"-Dmodel_server_home={home}",
            f"-Djava.io.tmpdir={self.folder}",
            *("-cp", str(home / "ts" / "frontend" / "*"), "org.pytorch.serve.ModelServer"),
            *("--python", sys.executable, "-f", "config.properties", "-s", "store", "-ncs"),
            *("-m", f"{_MODEL_NAME}={self._stock_the_store()}"),
        ]

    def is_fatal(self, line: str) -> bool:
        return bool(_FATAL.search(line))

    def wait_until_ready(self) -> Json:
        served = super().wait_until_ready()
        keys = json.loads((self.folder / "key_file.json").read_bytes())
        self.headers = {"Authorization": f"Bearer {keys['inference']['key']}"}
        # The worker is started before the port is opened.
        while self.running:
            with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", self._port)):
                return served
            time.sleep(0.05)
        raise MarulaError(self.obituary())

    def predict(self, body: Json) -> list[Any]:
        """The predictions for a body in the predict format."""
        import requests

        with requests.Session() as session:
            session.trust_env = False
            try:
                response = session.post(self.url, json=body, headers=self.headers)
            except requests.RequestException as error:
                raise MarulaError(f"TorchServe did not answer: {error}") from None
        reply = response.json()
        if "predictions" not in reply:
            raise MarulaError(f"TorchServe answered: {reply.get('error', reply).get('message')}")
        predictions: list[Any] = reply["predictions"]
        return predictions

    def _stock_the_store(self) -> str:
        """Put the model in the store, under a name that needs no quoting, and return that name."""
        store = self.folder / "store"
        store.mkdir()
        if self._archive is not None:
            name = "model" if self._archive.is_dir() else "model.mar"
            (store / name).symlink_to(self._archive.resolve())
            return name
        for path, text in serving_files(_MODEL_NAME).items():
            (store / "model" / path).parent.mkdir(parents=True, exist_ok=True)
            (store / "model" / path).write_text(text)
        return "model"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
