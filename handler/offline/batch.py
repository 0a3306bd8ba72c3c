"""`marula batch`: a model's answer to each row of a file, here or on Vertex AI."""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

from ..errors import UsageError
from ..messages import Json
from ..storage import Fetcher
from ..storage.publish import remove
from ..storage.uris import is_gcs
from .instances import Instances, Reading
from .output import Answer, check_resumable, open_output
from .rows import Row, Rows

# Where there is no terminal for a bar, a line says how far the run is this often.
_REPORT_SECONDS = 30

# Takes the rows that are left, and gives their answers in order, some at a time.
Answering = Callable[[Iterator[Row]], Iterator[list[Answer]]]


class Host(Protocol):
    """Where the model runs."""

    def identity(self) -> object:
        """JSON that changes whenever the model's answers may."""

    def start(self, rows: Rows, reading: Reading) -> AbstractContextManager[tuple[Instances, Answering]]:
        """Get ready to answer. The block ends once every answer is safe in the output."""


@dataclass(frozen=True)
class BatchReport:
    output: str
    rows: int
    failed: int
    first_error: str | None
    # The rows that an earlier run had answered.
    resumed: int
    carried_columns: list[str]
    # From the first row to the last, without the model's load.
    seconds: float


def run_batch(
    host: Host, source: str, target: str, reading: Reading, fetcher: Fetcher, force: bool = False
) -> BatchReport:
    """A fault of the whole input, or output that cannot be resumed, is refused before the model loads."""
    rows = Rows(source, fetcher, reading.input_columns)
    total = count_rows(rows)
    path = _place_of(target, fetcher, force)
    with rows.path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    identity: Json = {"input": content, "model": digest(host.identity())}
    identity["set of options"] = digest(asdict(reading))
    check_resumable(path, identity, force, [rows.path])
    with host.start(rows, reading) as (instances, answering), open_output(path, identity, force) as output:
        with closing(iter(rows)) as left, _progress(total) as show:
            output.skip_written(left)
            resumed, started = output.rows, time.monotonic()
            show(resumed)
            for answers in answering(left) if resumed < total else ():
                output.write(answers)
                show(output.rows)
        seconds = time.monotonic() - started
        if output.rows != total:
            raise UsageError(f"{source} changed while it was read; start again with --force")
    if is_gcs(target):
        from ..storage.push import upload_file

        upload_file(path, target, force)
        remove(path.parent)
    return BatchReport(
        target, total, output.failed, output.first_error, resumed, [*instances.carried], seconds
    )


def count_rows(rows: Rows) -> int:
    if total := sum(1 for _ in rows):
        return total
    raise UsageError(f"{rows.uri} holds no rows" + (" below its header" if rows.format == "csv" else ""))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _place_of(target: str, fetcher: Fetcher, force: bool) -> Path:
    """An object cannot grow, so output for a bucket is written in the cache and uploaded when it is whole."""
    if not target.lower().endswith((".jsonl", ".ndjson")):
        raise UsageError(f"the output is JSON Lines, so {target} must end in .jsonl")
    if not is_gcs(target):
        return Path(target).expanduser()
    from ..storage.push import find_object

    if find_object(target) and not force:
        raise UsageError(f"{target} exists. Choose another name, or replace it with --force.")
    return fetcher.cache.root / "batch" / digest(target)[:32] / "output.jsonl"


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many rows are done."""
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), "rows", bars.TimeRemainingColumn())
    bar = bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task, reported = bar.add_task("", total=total), time.monotonic()
    on_terminal = sys.stderr.isatty()

    def show(done: int) -> None:
        nonlocal reported
        if on_terminal:
            bar.update(task, completed=done)
        elif time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            print(f"{done:,} of {total:,} rows", file=sys.stderr, flush=True)

    with ExitStack() as stack:
        if on_terminal:
            stack.enter_context(bar)
        yield show
