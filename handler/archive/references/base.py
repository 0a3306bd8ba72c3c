"""What a reference must provide. Other packages register theirs under `marula.references`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ...messages import Json
from ...tasks.base import ModelSpec


@dataclass(frozen=True)
class Comparison:
    """How one served prediction relates to the reference's."""

    # In the reference's `unit`. It must stay within the tolerance.
    drift: float
    # How many of the prediction's choices, such as tokens, are the reference's too. This is only reported.
    agreeing: int
    choices: int = 1
    # A difference that no rounding explains.
    fault: str | None = None


class Reference(ABC):
    """The source model with one adapter or none. Load it in `compare`, once the server has stopped."""

    unit: ClassVar[str]
    # The most drift that rounding explains, by precision and by quantization mode.
    tolerances: ClassVar[Mapping[str, float]]
    # The fields that a user's own instances may have.
    fields: ClassVar[tuple[str, ...]] = ("prompt",)

    def __init__(self, spec: ModelSpec, adapter: Path | None, served: Json) -> None:
        """`served` is how the server describes itself."""
        self.spec, self.adapter, self.served = spec, adapter, served

    @abstractmethod
    def samples(self) -> list[Json]:
        """The instances to use when the user gives none."""

    def complete(self, instance: Json) -> Json:
        """Add the options that make the answer repeatable and comparable."""
        return instance

    @abstractmethod
    def compare(self, instance: Json, prediction: Json) -> Comparison: ...
