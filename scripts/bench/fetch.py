"""`marula fetch` beside Google's client, against a loopback bucket that limits each stream.

big     one file of 512 MiB
many    64 files of 8 MiB
memory  Marula's peak on 2 GiB and on 10 GiB, with no limit
"""

import random
import shutil
import sys
import tempfile
from pathlib import Path

from harness import MARULA, parser, programs, report, take_turns, timed

from marula.bench.figures import Figures

sys.path.append(str(Path(__file__).parents[2]))
from tests.fake_gcs import BLOCK, FakeGcs

MIB = 1 << 20
# Files and MiB in each.
WORKLOADS = {"big": (1, 512), "many": (64, 8)}
MEMORY_GIB = (2, 10)
_LISTING = """
import os, sys
from google.cloud.storage import Client, transfer_manager as manager
os.mkdir(sys.argv[2])
pairs = [(blob, f"{sys.argv[2]}/{n}") for n, blob in enumerate(Client().list_blobs(sys.argv[1]))]
"""
PEERS = {
    "serial download": _LISTING + "for blob, path in pairs: blob.download_to_filename(path)",
    "transfer_manager": _LISTING
    + """
if len(pairs) == 1:
    manager.download_chunks_concurrently(*pairs[0], max_workers=16)
else:
    manager.download_many(pairs, max_workers=16, raise_exception=True)
""",
}


class Repeating:
    """Content of any length that takes no memory, in slices of up to BLOCK bytes."""

    _pattern = random.Random(0).randbytes(BLOCK + 1) * 2

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> bytes:
        start = part.start % (BLOCK + 1)
        return self._pattern[start : start + min(part.stop, self.size) - part.start]


def fill(gcs: FakeGcs, bucket: str, files: int, size: int) -> None:
    for number in range(files):
        gcs.put(f"gs://{bucket}/part-{number}.safetensors", Repeating(size))


def fetch(command: list[str], size: int) -> Figures:
    """The whole command is timed, with its start-up."""
    folder = Path(tempfile.mkdtemp(prefix="marula-bench-"))
    try:
        figures = timed([*command, folder / "out"])
        if sum(path.stat().st_size for path in (folder / "out").iterdir()) != size:
            sys.exit("the download is incomplete")
        return figures | {"mib_per_s": size / MIB / figures["seconds"]}
    finally:
        shutil.rmtree(folder)


def compare(name: str, scale: float, rate: float, rounds: int, release: str | None) -> dict[str, Figures]:
    files, size = WORKLOADS[name][0], int(WORKLOADS[name][1] * MIB * scale)
    commands = {who: [*program, "fetch", f"gs://{name}"] for who, program in programs(release).items()}
    commands |= {peer: [sys.executable, "-c", script, name] for peer, script in PEERS.items()}
    with FakeGcs(stream_rate=rate * MIB) as gcs:
        fill(gcs, name, files, size)
        turns = {who: lambda _, words=words: fetch(words, files * size) for who, words in commands.items()}
        return take_turns(turns, rounds)


def memory(scale: float) -> dict[str, Figures]:
    results = {}
    for gib in MEMORY_GIB:
        size = int(gib * 1024 * MIB * scale)
        with FakeGcs() as gcs:
            fill(gcs, "memory", 1, size)
            results[f"Marula, {gib * scale:g} GiB"] = fetch([*MARULA, "fetch", "gs://memory"], size)
    return results


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--only", choices=[*WORKLOADS, "memory"], help="run one workload")
    options.add_argument("--rate", type=float, default=50, help="MiB a second for each stream (default: 50)")
    arguments = options.parse_args()
    for name in [arguments.only] if arguments.only else [*WORKLOADS, "memory"]:
        if name == "memory":
            report("fetch memory", memory(arguments.scale), "peak_mb", arguments.json)
        else:
            results = compare(name, arguments.scale, arguments.rate, arguments.rounds, arguments.release)
            report(f"fetch {name}", results, "seconds", arguments.json)


if __name__ == "__main__":
    main()
