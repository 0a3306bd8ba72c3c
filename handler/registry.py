"""Tasks and quantization modes are found by name. An installed package wins over a built-in of that name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from .errors import UsageError


@dataclass(frozen=True)
class Registry:
    group: str
    kind: str
    # Marula's own, as "module:Class".
    built_in: Mapping[str, str | None] = field(default_factory=dict)

    def names(self) -> list[str]:
        return sorted(self._entries())

    def is_added(self, name: str) -> bool:
        """Whether another package registers it."""
        return any(map(_is_added, entry_points(group=self.group, name=name)))

    def load(self, name: str) -> Any:
        """Import what is registered under `name`."""
        if entry := self._entries().get(name):
            return entry.load()
        raise UsageError(f"unknown {self.kind} {name!r}; choose from: {', '.join(self.names())}")

    def _entries(self) -> dict[str, EntryPoint]:
        own = [EntryPoint(name, place, self.group) for name, place in self.built_in.items() if place]
        return {each.name: each for each in sorted([*entry_points(group=self.group), *own], key=_is_added)}


def _is_added(entry: EntryPoint) -> bool:
    return entry.dist is not None and entry.dist.name != "marula"


_MODES = {
    "4bit": "four_bit:FourBit",
    "8bit": "eight_bit:EightBit",
    "awq": "awq:Awq",
    "compressed-tensors": "compressed_tensors:CompressedTensors",
    "fp8": "fp8:Fp8",
    "gptq": "gptq:Gptq",
    "int8": "int8:Int8",
    "modelopt": "modelopt:ModelOpt",
    "mxfp4": "mxfp4:Mxfp4",
}
QUANTIZATION_MODES = Registry(
    "marula.quantization",
    "quantization mode",
    {name: f"marula.quantization.{at}" for name, at in _MODES.items()},
)
