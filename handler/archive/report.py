"""What `marula verify` found."""

from dataclasses import dataclass, field
from typing import Literal

from ..messages import Json


@dataclass(frozen=True)
class Check:
    # `unchecked` says what could not be proved. `note` is neither that nor a fault.
    status: Literal["ok", "note", "unchecked", "failed"]
    subject: str
    detail: str
    figures: Json = field(default_factory=dict)
