"""What a reference must provide. Other packages register theirs under `marula.references`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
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
        # Why agreeing with this reference may prove nothing, such as tensors that it did not read.
        self.doubts: list[str] = []

    def tolerance(self, label: str) -> float:
        """For a precision or a quantization mode. One that is not listed gets the widest."""
        return self.tolerances.get(label, max(self.tolerances.values()))

    @abstractmethod
    def samples(self) -> list[Json]:
        """The instances to use when the user gives none."""

    def further_samples(self, predict: Callable[[list[Json]], list[Json]]) -> list[Json]:
        """Those for a use that only some models serve, which `predict` can tell."""
        return []

    def complete(self, instance: Json) -> Json:
        """Add the options that make the answer repeatable and comparable."""
        return instance

    def conventions(self) -> Json:
        """What the files fix for clients and a few answers may not show, by its name in a message.

        The archive's files must give the same as the source's. It must not load the weights.
        """
        return {}

    def probe(self, predict: Callable[[list[Json]], list[Json]]) -> str | None:
        """How the running server departs from the conventions, if it does. It must not load the weights."""
        return None

    @abstractmethod
    def compare(self, instance: Json, prediction: Json) -> Comparison: ...

    def drop_adapter(self) -> bool:
        """Make later comparisons go without the adapter, or return False if that cannot be done."""
        return False
