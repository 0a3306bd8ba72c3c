"""Reads rows one at a time from JSON Lines, CSV or lines of text, local or in a bucket."""

import csv
import itertools
import json
import math
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ..errors import UsageError
from ..messages import Json
from ..protocols.body import MAX_BODY_BYTES
from ..storage import Fetcher

# A row may be as large as a request.
MAX_ROW_CHARACTERS = MAX_BODY_BYTES
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_FORMATS |= {".txt": "text", ".text": "text"}
_DELIMITERS = ",;\t"
# How far down a CSV's header is looked for, under a title.
_TITLE_LINES = 20


@dataclass(frozen=True, slots=True)
class Row:
    # The line of the file on which the row starts, from 1.
    line: int
    # A JSON value, a CSV row's cells by column, or a line of text.
    value: Any
    # Why the row cannot be read. `value` is then its raw text or cells.
    error: str | None = None


class Rows:
    """A file of rows, which can be iterated many times. Blank rows are skipped.

    A fault in one row is that row's `error`. A fault of the whole file raises UsageError.
    `columns` are the names that the caller knows: a CSV's header is the first line that has one of them.
    """

    def __init__(self, uri: str, fetcher: Fetcher, columns: Collection[str] = ()) -> None:
        self.uri, self._columns = uri, columns
        suffix = Path(uri).suffix.lower()
        if suffix not in _FORMATS:
            raise UsageError(f"the name of {uri} must end in .jsonl, .csv, .tsv or .txt, to say its format")
        self.format = _FORMATS[suffix]
        self.path = fetcher.file(uri)

    def __iter__(self) -> Generator[Row, None, None]:
        read = {"jsonl": self._json_rows, "csv": self._csv_rows, "text": self._text_rows}[self.format]
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                yield from read(self._lines(file))
        except OSError as error:
            raise UsageError(f"cannot read {self.uri}: {error.strerror}") from None
        except UnicodeError:
            raise UsageError(f"{self.uri} is not UTF-8 text; save it as UTF-8") from None

    def _lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise UsageError(f"line {number} of {self.uri} is over {MAX_ROW_CHARACTERS:,} characters")
            if "\0" in line:
                raise UsageError(f"line {number} of {self.uri} holds a NUL, so it is not UTF-8 text")
            yield line

    def _text_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        return (Row(number, line.removesuffix("\n")) for number, line in enumerate(lines, 1) if line.strip())

    def _json_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        for index, row in enumerate(self._text_rows(lines)):
            if index == 0 and (row.value.strip() == "{" or row.value.lstrip().startswith("[")):
                raise UsageError(f"{self.uri} is not JSON Lines; write one object or string on each line")
            try:
                yield Row(row.line, _DECODER.decode(row.value.strip()))
            except json.JSONDecodeError as error:
                yield Row(row.line, row.value, f"not valid JSON: {error.msg} (column {error.colno})")
            except (ValueError, RecursionError) as error:
                yield Row(row.line, row.value, f"not valid JSON: {error}")

    def _csv_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        head = list(itertools.islice(lines, _TITLE_LINES))
        start, delimiter = self._find_header(head)
        spaced = f"{delimiter} " in "".join(head[start : start + 1])
        body = itertools.chain(head[start:], lines)
        # Without `strict`, a quote that never closes would swallow the rows after it.
        reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
        line = start + 1
        try:
            names = [name.strip() for name in next(reader, [])]
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise UsageError(f"{self.uri} has two columns named {twice[0]!r}; rename one")
            line = start + reader.line_num + 1
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield _csv_row(line, names, cells)
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"the row at line {line} of {self.uri} is not valid CSV ({error}); "
                'put a cell that holds a quote in quotes, and write that quote as ""'
            ) from None

    def _find_header(self, head: list[str]) -> tuple[int, str]:
        """The header's index among the first lines, and the delimiter that gives it the most columns."""
        known, first, widest = set(map(column_key, self._columns)), None, 0
        for index, line in enumerate(head):
            if line.strip(f"{_DELIMITERS} \n") and not line.lower().startswith("sep="):
                splits = {each: next(csv.reader([line], delimiter=each)) for each in _DELIMITERS}
                delimiter = max(splits, key=lambda each: len(splits[each]))
                names = [column_key(cell.strip(' "')) for cell in splits[delimiter] if cell.strip()]
                # Under a line that is as wide, a known name is only a cell's text.
                if known.intersection(names) and len(names) > widest:
                    return index, delimiter
                first, widest = first or (index, delimiter), max(widest, len(names))
        return first or (len(head), ",")


def column_key(name: str) -> str:
    """The same for `Max Tokens`, `max-tokens` and `max_tokens`."""
    return "_".join(name.lower().replace("-", " ").split())


def known_fields(row: Json, columns: Collection[str]) -> Json:
    """The row's values for those of `columns` that it has, however it spells their names."""
    fields = {name: value for name, value in row.items() if name in columns}
    for name, value in row.items():
        if name not in columns and (key := column_key(name)) in columns:
            fields.setdefault(key, value)
    return fields


def _csv_row(line: int, names: list[str], cells: list[str]) -> Row:
    if any(map(str.strip, cells[len(names) :])):
        fault = f"it has {len(cells)} cells for {len(names)} columns; quote a cell that holds the delimiter"
        return Row(line, cells, fault)
    # Spreadsheets pad with nameless empty columns, and pandas writes its index in a nameless one.
    pairs = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
    named = {name or f"column {at}": cell for at, (name, cell) in enumerate(pairs, 1) if name or cell}
    return Row(line, named)


def _finite(text: str) -> float:
    if math.isfinite(number := float(text)):
        return number
    raise ValueError(f"{text[:20]} is not a finite number")


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
