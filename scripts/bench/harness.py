"""What every benchmark needs: a running Marula, contenders that take turns, peak memory and a report.

with serve(arguments.release, "model", "--precision", "bfloat16") as servers:
    turns = {name: partial(send_round, server) for name, server in servers.items()}
    results = take_turns(turns | {"peer": peer}, rounds=3)
report("classify", results, "items_per_s", arguments.json)
"""

import argparse
import contextlib
import json
import os
import platform
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from marula.bench.figures import Figures, print_table, summarize
from marula.bench.load import send_load

# Converted models and the peers' virtual environments, kept between runs.
CACHE = Path(os.environ.get("MARULA_BENCH_CACHE") or Path.home() / ".cache" / "marula-bench")
MARULA = (sys.executable, "-m", "marula")
COLUMNS = ("ratio", "ttft_p50_ms", "gap_p99_ms", "latency_p50_ms", "requests", "start_s", "peak_mb")

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "NO_GCE_CHECK": "true"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
# So that a benchmark which is told to stop also stops its servers.
signal.signal(signal.SIGTERM, signal.default_int_handler)


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that all benchmarks share."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    options.add_argument("--scale", type=float, default=1, help="multiplies the amount of work (default: 1)")
    options.add_argument("--json", type=Path, metavar="FILE", help="add the results to this file")
    options.add_argument(
        "--release", metavar="PROGRAM", help="time another installation's `marula` command too, in turns"
    )
    return options


def programs(release: str | None) -> dict[str, tuple[str, ...]]:
    """This checkout's command, and the one that `--release` names."""
    return {"Marula": MARULA} | ({"release": (release,)} if release else {})


def _tree(pid: int) -> list[psutil.Process]:
    try:
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def peak_mb(pid: int) -> float:
    """The highest resident memory that each live process of a tree has had, added up. It needs Linux."""
    kibibytes = 0
    for process in _tree(pid):
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            kibibytes += sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status)))
    return kibibytes * 1024 / 1e6


def timed(command: Sequence[Any], **popen: Any) -> Figures:
    """Run a command to its end, for its `seconds` and `peak_mb`."""
    started, peak = time.perf_counter(), 0.0
    with subprocess.Popen(list(map(str, command)), **{"stdout": subprocess.DEVNULL} | popen) as process:
        while process.returncode is None:
            peak = max(peak, peak_mb(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} exited with {process.returncode}")
    return {"seconds": time.perf_counter() - started, "peak_mb": peak}


@dataclass
class Server:
    url: str
    pid: int
    # From launch to the first healthy answer.
    start_s: float

    def load(self, bodies: Sequence[dict[str, Any]], clients: int, route: str = "/predict") -> Figures:
        """Send the bodies. One failed request ends the benchmark, because its figures would mislead."""
        samples = send_load(self.url + route, bodies, clients, timeout=3600)
        if errors := [sample.error for sample in samples if sample.error]:
            raise RuntimeError(f"{len(errors)} of {len(samples)} requests failed; the first: {errors[0]}")
        return summarize(samples) | {"start_s": self.start_s, "peak_mb": peak_mb(self.pid)}


@contextlib.contextmanager
def listening(command: Sequence[Any]) -> Iterator[Server]:
    """Run a server that takes `--port` and answers `/health`. Its log is shown only if it fails."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.perf_counter()
    words = [*map(str, command), "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            while not _healthy(url):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(words)} exited with {process.returncode}")
                time.sleep(0.1)
            yield Server(url, process.pid, time.perf_counter() - started)
        except RuntimeError:
            log.seek(0)
            print(*log.readlines()[-20:], sep="", file=sys.stderr)
            raise
        finally:
            process.terminate()


@contextlib.contextmanager
def serve(release: str | None, *arguments: Any) -> Iterator[dict[str, Server]]:
    """Run `marula serve ARGUMENTS` behind TorchServe, with each of the `programs`."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(listening([*program, "serve", *arguments, "--backend=torchserve"]))
            for name, program in programs(release).items()
        }


def _healthy(url: str) -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


def _wait_until_idle() -> None:
    """Thread pools spin, and the JVM compiles, for a while after their work is done."""

    def cpu_seconds() -> float:
        total = 0.0
        for process in _tree(os.getpid())[1:]:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
        return total

    for _ in range(40):
        before = cpu_seconds()
        time.sleep(0.25)
        if cpu_seconds() - before < 0.025:
            return
    print("warning: a contender uses the CPU while it is not its turn", file=sys.stderr)


def take_turns(contenders: Mapping[str, Callable[[int], Figures]], rounds: int) -> dict[str, Figures]:
    """Call each contender once a round, with the round's number, and give the median of each figure."""
    runs: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name, measure in contenders.items():
            _wait_until_idle()
            started = time.perf_counter()
            runs[name].append(measure(number))
            print(f"round {number + 1}: {name} took {time.perf_counter() - started:.1f} s", file=sys.stderr)
    return {
        name: {key: statistics.median(run[key] for run in each if key in run) for key in each[0]}
        for name, each in runs.items()
    }


def report(name: str, results: Mapping[str, Figures], by: str, path: Path | None = None) -> None:
    """Print a table, and keep it under `name` in the JSON file at `path`.

    `by` is the figure that counts. `ratio` says how many times better the first contender is at it than
    each other one: higher is better for a name that ends in `_per_s`, and lower for any other.
    """
    first = next(iter(results.values()))[by]
    rows = {
        contender: figures | {"ratio": first / figures[by] if by.endswith("_per_s") else figures[by] / first}
        for contender, figures in results.items()
    }
    print_table(name, rows, list(dict.fromkeys([by, *COLUMNS])))
    print(flush=True)
    if path:
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        entry = {"by": by, "machine": _machine(), "results": rows}
        path.write_text(json.dumps(earlier | {name: entry}, indent=2) + "\n")


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return f"{os.cpu_count()} x {models[0] if models else platform.machine()}"
