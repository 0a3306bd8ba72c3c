"""The one comparison that a faster way of running a model must pass at start-up."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from ..errors import MarulaError

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Unsupported(Exception):
    """Why a faster way cannot run a model."""


def drift_of(found: Tensor, expected: Tensor) -> float:
    """The relative difference in the row where it is largest."""
    found, expected = found.float().cpu(), expected.float().cpu()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def require_same(found: Tensor, expected: Tensor, exact: bool, noise: float = 0) -> None:
    """Compare rows of outputs with the plain model's. `exact` is for float32 without quantization.

    `noise` is how far one rounding moves the plain model's own outputs. Unrelated rows differ by about 1.4.
    """
    drift = drift_of(found, expected)
    # Rounding is amplified where activations are 16-bit, or are rounded for an integer GEMM.
    if not drift <= (2e-3 if exact else max(0.1, min(2 * noise, 0.9))):
        raise Unsupported(f"its outputs differ from the plain model's by {drift:.1%}")


def first_working(ways: Iterable[Callable[[], Result]], reasons: list[str]) -> Result | None:
    """The result of the first way that does not fail. Each failure adds its reason to `reasons`."""
    for way in ways:
        try:
            return way()
        except (MarulaError, torch.OutOfMemoryError):
            raise
        except Unsupported as error:
            reasons.append(str(error))
        # Triton without a compiler, for one, fails in its own manner, and a slower way still serves.
        except Exception as error:
            log.debug("A faster way to run the model failed", exc_info=True)
            reasons.append(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
    return None
