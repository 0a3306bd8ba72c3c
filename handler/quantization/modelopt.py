"""`modelopt`: FP8 checkpoints from NVIDIA's Model Optimizer."""

from typing import Any

from ..errors import ModelError
from .base import Load
from .fp8 import Fp8Checkpoint

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


class ModelOpt(Fp8Checkpoint):
    def variant(self) -> str | None:
        algorithm = str(self.stored.get("quant_algo")).upper()
        return None if algorithm in _ALGORITHMS else f"the algorithm {algorithm}"

    def _leave_to_transformers(self, load: Load, reason: str) -> Any:
        raise ModelError(
            f"this ModelOpt checkpoint has {reason}, which neither Marula nor transformers reads. "
            f"Export it with {' or '.join(_ALGORITHMS)}, or give the plain model."
        )
