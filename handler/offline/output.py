"""The output of `marula batch`: one line for each row, in order, in a file that can be resumed."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import BadRequest, MarulaError, UsageError
from ..messages import Json
from ..storage.publish import check_target, disk_errors, write_whole
from ..weights.configs import read_config
from .rows import Row

# A row, with its prediction or the reason why it has none.
Answer = tuple[Row, Any]


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.rows = self.failed = 0
        self.first_error: str | None = None

    def write(self, answers: Iterable[Answer]) -> None:
        lines = []
        for row, outcome in answers:
            if isinstance(outcome, MarulaError):
                error = _described(outcome, row)
                lines.append(_start(row) + b'"error": %b}\n' % _json(error))
                self._count_failure(error)
            else:
                lines.append(_start(row) + b'"prediction": %b}\n' % _json(outcome))
        with disk_errors(self.path.name, self.path.parent):
            self._file.writelines(lines)
            self._file.flush()
        self.rows += len(lines)

    def skip_written(self, rows: Iterator[Row]) -> None:
        """Take from `rows` those that an earlier run answered, and drop the line that it broke off in."""
        self._file.seek(end := 0)
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            row = next(rows, None)
            try:
                if row is None or not line.startswith(_start(row)):
                    raise ValueError
                if error := json.loads(line).get("error"):
                    self._count_failure(error)
            except ValueError:
                raise UsageError(
                    f"line {self.rows + 1} of {self.path} was changed or damaged. "
                    "Delete it and the lines after it, or start again with --force."
                ) from None
            self.rows, end = self.rows + 1, end + len(line)
        if self._file.seek(0, os.SEEK_END) > end:
            self._file.truncate(end)

    def _count_failure(self, error: Json) -> None:
        self.failed += 1
        self.first_error = self.first_error or f"line {error['line']}: {error['message']}"


def check_resumable(path: Path, identity: Json, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse an existing file that was not written for the same input, model and options."""
    check_target(path, True, inputs)
    if force or not (path.is_file() and path.stat().st_size):
        return
    unfinished, finished = _records_of(path)
    if not (recorded := read_config(unfinished) or read_config(finished)):
        raise UsageError(f"{path} exists. Choose another name, or replace it with --force.")
    if changed := [name for name in identity if recorded.get(name) != identity[name]]:
        raise UsageError(
            f"{path} was written with a different {' and '.join(changed)}, so it cannot be resumed. "
            "Choose another name, or start again with --force."
        )


@contextmanager
def open_output(path: Path, identity: Json, force: bool) -> Iterator[Output]:
    """Until the block ends without a fault, PATH.unfinished lies beside the file and holds `identity`."""
    unfinished, finished = _records_of(path)
    with disk_errors(path.name, path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another process is writing {path}; wait for it, or choose another name"
            ) from None
        # Another run may have written it while this one loaded its model.
        check_resumable(path, identity, force)
        with disk_errors(path.name, path.parent):
            if force:
                file.truncate(0)
            write_whole(unfinished, json.dumps(identity))
            finished.unlink(missing_ok=True)
        yield Output(path, file)
        with disk_errors(path.name, path.parent):
            os.fsync(file)
            unfinished.replace(finished)


def _records_of(path: Path) -> tuple[Path, Path]:
    return path.with_name(f"{path.name}.unfinished"), path.with_name(f".{path.name}.finished")


def _start(row: Row) -> bytes:
    return b'{"instance": %b, ' % _json(row.value)


def _described(error: MarulaError, row: Row) -> Json:
    if isinstance(error, BadRequest):
        error = BadRequest(error.reason, error.field)
    return {"code": error.status, "message": str(error), "line": row.line}


def _json(value: Any) -> bytes:
    # Half of a surrogate pair is not UTF-8, and gets the escape with which it was given.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
