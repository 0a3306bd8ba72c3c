"""Which kernels a device has."""

import importlib

import torch

from .interface import Backend


def native_backend(device: torch.device) -> Backend | None:
    """Importing a back end imports Numba or Triton, so only the one in use is."""
    if device.type not in ("cpu", "cuda"):
        return None
    backend: Backend = importlib.import_module(f".{device.type}.operations", __package__)
    return backend
