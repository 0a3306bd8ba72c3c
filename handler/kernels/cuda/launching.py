"""Letting a kernel start while the one before it ends, on GPUs that can (programmatic dependent launch)."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def pdl_options(device: torch.device) -> dict[str, Any]:
    """The launch options of a kernel that calls `wait_for_inputs`."""
    can = (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)
    )
    return {"PDL": True, "launch_pdl": True} if can else {"PDL": False}


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Every program must call this before it writes, returns, or reads what another kernel wrote."""
    if PDL:
        # First, so that the next product fetches its weights while this kernel still waits.
        gdc_launch_dependents()
        gdc_wait()
