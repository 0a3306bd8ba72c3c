"""From a row of a file to an instance of the task."""

import json
import typing
from dataclasses import dataclass, field
from typing import Any

from ..errors import BadRequest, UsageError
from ..messages import Json
from ..runtime.hooks import Hooks
from ..runtime.instances import check_instance, shown
from ..tasks.base import Task
from .rows import Row, Rows, column_key, known_fields

# A file whose rows each have their own keys would otherwise fill the memory.
_MOST_LISTED = 100


@dataclass(frozen=True)
class Reading:
    """How the user wants rows read."""

    # Options for the rows that do not set them.
    parameters: Json = field(default_factory=dict)
    # The column that holds the prompt, and whether that is a user's turn for the chat template.
    prompt_column: str = "prompt"
    chat: bool = False

    @property
    def input_columns(self) -> tuple[str, ...]:
        return (self.prompt_column, "messages")


class Instances:
    """Raises UsageError for a mistake that would fail every row."""

    def __init__(self, task: type[Task], reading: Reading, rows: Rows, hooks: Hooks | None = None) -> None:
        self._hooks = hooks or Hooks()
        self._options, self._reading, self._is_csv = task.options, reading, rows.format == "csv"
        self._fields = task.options.model_fields
        self._prompt = column_key(reading.prompt_column)
        self._columns = self._fields.keys() - {"prompt"} | {self._prompt}
        # The columns that are no options, in the order in which they were met.
        self.carried: dict[str, None] = {}
        if reading.chat and "messages" not in self._fields:
            raise UsageError("--chat needs a text-generation model")
        try:
            check_instance(task.options, task.warm_up_instance | reading.parameters)
        except BadRequest as error:
            if (error.field or "").partition(".")[0] in reading.parameters:
                raise UsageError(f"-p {error}; the options are: {', '.join(self._fields)}") from None
        first = next((row.value for row in rows if not row.error), None) if self._is_csv else None
        inputs = (self._prompt, "messages", "question") if "prompt" in self._fields else self._fields
        if first and not self._hooks.preprocess and not known_fields(first, inputs):
            raise UsageError(
                f"{rows.uri} has no column {reading.prompt_column!r}; it has: {shown(', '.join(first))}. "
                "Add a header line, or name the column with --prompt-column"
            )

    def of(self, row: Row) -> Json:
        """Raises BadRequest for a row that is no instance."""
        if row.error:
            raise BadRequest(row.error)
        if not isinstance(row.value, str | dict):
            raise BadRequest("a row must be an object or a string")
        if isinstance(value := self._hooks.before(row.value, 0), str):
            given: Json = {"prompt": value}
        else:
            given = dict(value) if self._hooks.preprocess else self._options_in(value)
        if self._reading.chat and "messages" not in given and "prompt" in given:
            given["messages"] = [{"role": "user", "content": given.pop("prompt")}]
        return self._reading.parameters | given

    def check(self, instance: Json) -> Json:
        """All that can be checked without the model."""
        check_instance(self._options, instance)
        return instance

    def _options_in(self, row: Json) -> Json:
        for name in row:
            if column_key(name) not in self._columns and len(self.carried) < _MOST_LISTED:
                self.carried[name] = None
        given = {}
        for name, value in known_fields(row, self._columns).items():
            option = "prompt" if name == self._prompt else name
            # Tables write an unset option as null, or as an empty cell.
            if value is not None and not (self._is_csv and not value.strip()):
                given[option] = self._from_cell(option, value) if self._is_csv else value
        return given

    def _from_cell(self, option: str, cell: str) -> Any:
        """Text stays as it is. A list or an object is written as JSON, and pydantic reads the rest."""
        kind = self._fields[option].annotation if option in self._fields else str
        if str in (kind, *typing.get_args(kind)) and typing.get_origin(kind) not in (list, dict):
            return cell
        if cell.lstrip().startswith(("[", "{")):
            try:
                return json.loads(cell)
            except (ValueError, RecursionError):
                pass
        return cell
