"""What a GPU allows: its limits, from which tiles are sized, and programmatic dependent launch (PDL)."""

import functools
import os
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The kernels count on fused multiply-adds, which Triton 3.10 makes only on request.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


class DeviceLimits(NamedTuple):
    capability: tuple[int, int]
    # The bytes that one program may use.
    shared_memory: int
    multiprocessors: int


# Triton's interpreter runs on a CPU, and gets the tiles of an L4.
_INTERPRETER = DeviceLimits((8, 9), 101_376, 58)


@functools.cache
def _read_limits(device: torch.device) -> DeviceLimits:
    if device.type != "cuda":
        return _INTERPRETER
    # Torch's type stubs lack the opt-in limit, which is the one that Triton holds kernels to.
    card: Any = torch.cuda.get_device_properties(device)
    shared_memory = card.shared_memory_per_block if torch.version.hip else card.shared_memory_per_block_optin
    return DeviceLimits((card.major, card.minor), shared_memory, card.multi_processor_count)


def device_limits(device: torch.device) -> DeviceLimits:
    """Launchers learn about the GPU only here, so that a test can compile their kernels for any card."""
    return _read_limits(device)


def pdl_options(device: torch.device) -> dict[str, Any]:
    """The launch options of a kernel that calls `wait_for_inputs`, and so may start before the last ends."""
    if device_limits(device).capability >= (9, 0) and not torch.version.hip:
        return {"PDL": True, "launch_pdl": True}
    return {"PDL": False}


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Every program must call this before it writes, returns, or reads what another kernel wrote."""
    if PDL:
        # First, so that the next GEMM fetches its weights while this kernel still waits.
        gdc_launch_dependents()
        gdc_wait()
