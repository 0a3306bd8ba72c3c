"""`modelopt`: FP8 checkpoints from NVIDIA's Model Optimizer."""

from typing import Any

from ..weights.configs import unreadable_modelopt
from .base import Load
from .fp8 import Fp8Checkpoint


class ModelOpt(Fp8Checkpoint):
    def variant(self) -> str | None:
        """Other algorithms are refused when the mode is chosen."""
        return None

    def _leave_to_transformers(self, load: Load, reason: str) -> Any:
        raise unreadable_modelopt(reason)
