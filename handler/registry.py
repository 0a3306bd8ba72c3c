"""Tasks and quantization modes are found through entry points, the built-in ones too."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from .errors import UsageError


@dataclass(frozen=True)
class Registry:
    group: str
    kind: str

    def names(self) -> list[str]:
        return sorted(entry_points(group=self.group).names)

    def load(self, name: str) -> Any:
        """Import the class that is registered under `name`."""
        for entry in entry_points(group=self.group, name=name):
            return entry.load()
        raise UsageError(f"unknown {self.kind} {name!r}; choose from: {', '.join(self.names())}")


TASKS = Registry("marula.tasks", "task")
QUANTIZATION_MODES = Registry("marula.quantization", "quantization mode")
