"""Which kernels a device has."""

import functools
import importlib
import logging
from typing import Any

import torch

from .interface import KernelBackend
from .recurrent import RecurrentBackend

log = logging.getLogger(__name__)


def _too_old_for_triton(device: torch.device) -> bool:
    """Triton supports compute capability 8.0 and up. A T4 has 7.5."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def native_backend(device: torch.device) -> KernelBackend | None:
    """Importing a back end imports Numba or Triton, so only the one in use is."""
    if device.type not in ("cpu", "cuda"):
        return None
    if _too_old_for_triton(device):
        raise NotImplementedError("Triton's kernels need a GPU of compute capability 8.0 or more")
    backend: KernelBackend = importlib.import_module(f".{device.type}.operations", __package__)
    return backend


def recurrent_backend(device: torch.device) -> RecurrentBackend:
    """Plain PyTorch stands in where a device has no kernels that work."""
    native = device.type == "cpu" or triton_gemm(device) is not None
    name = f".{device.type}.recurrent" if native else ".portable_recurrent"
    backend: RecurrentBackend = importlib.import_module(name, __package__)
    return backend


@functools.cache
def triton_gemm(device: torch.device) -> Any:
    """The module `cuda.gemm`, if Triton works on this device. It needs a C compiler, for one."""
    if device.type != "cuda" or _too_old_for_triton(device):
        return None
    try:
        from .cuda import gemm

        weights = torch.arange(-8.0, 8.0, device=device).view(4, 4)
        if torch.equal(gemm.gemv(weights[:1], weights, None), weights[:1] @ weights.T):
            return gemm
    except Exception as error:
        log.info("Triton does not work here, so GEMMs stay with torch: %s", type(error).__name__)
    return None
