"""Which device a model runs on, in which precision, and with how much memory and how many threads."""

import gc
import math
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import psutil
import torch

from .errors import UsageError
from .torch_internals import has_avx512_bfloat16

_CGROUP = Path("/sys/fs/cgroup")


def choose_device(wanted: str, gpu_id: int | None = None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        wanted = next(kind for kind, present in available.items() if present)
    if not available[wanted]:
        cause = _why_no_cuda() if wanted == "cuda" else ""
        raise UsageError(f"device {wanted} was asked for, but torch {torch.__version__} finds none{cause}")
    return torch.device("cuda", gpu_id or 0) if wanted == "cuda" else torch.device(wanted)


def _why_no_cuda() -> str:
    """`is_available` hides the cause, such as a driver that is too old, and `init` raises it."""
    if not torch.version.cuda:
        return ": it was built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition(". ")[0].strip().rstrip(".")
        return f": {cause}. This torch needs a driver for CUDA {torch.version.cuda}"
    return ""


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """Triton kernels and CUDA graphs go to the thread's current GPU, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def runs_bfloat16_natively(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return has_avx512_bfloat16()


def choose_dtype(precision: str, device: torch.device, checkpoint_dtype: str | None) -> torch.dtype:
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if runs_bfloat16_natively(device):
        return torch.bfloat16
    return torch.float16 if device.type != "cpu" and checkpoint_dtype == "float16" else torch.float32


def _cgroup_numbers(*files: str) -> list[int]:
    """The numbers in those cgroup files that exist. A file that says "max" sets no limit."""
    words = [
        word for name in files if (_CGROUP / name).exists() for word in (_CGROUP / name).read_text().split()
    ]
    return [] if "max" in words or "-1" in words else [int(word) for word in words]


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take on `device`, within its container's limit."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    # The cgroup's own usage counts the page cache, which the kernel gives back.
    used = psutil.Process().memory_info().rss
    limits = _cgroup_numbers("memory.max", "memory/memory.limit_in_bytes")
    return min([int(psutil.virtual_memory().available), *(limit - used for limit in limits)])


def limit_threads() -> None:
    """Keep torch within the container's CPU quota, which it does not read itself."""
    quota = _cgroup_numbers("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if quota and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), max(1, math.floor(quota[0] / quota[1]))))


def memory_in_use(device: torch.device) -> dict[str, dict[str, int]]:
    """Allocated and reserved bytes for each device of `device`'s kind that this process uses."""
    if device.type == "cuda":
        return {
            f"cuda:{index}": {
                "allocated": torch.cuda.memory_allocated(index),
                "reserved": torch.cuda.memory_reserved(index),
            }
            for index in range(torch.cuda.device_count())
            if torch.cuda.memory_reserved(index)
        }
    if device.type == "mps":
        allocated, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
        return {"mps": {"allocated": allocated, "reserved": reserved}}
    # Address space that was never touched takes no memory.
    resident = psutil.Process().memory_info().rss
    return {"cpu": {"allocated": resident, "reserved": resident}}


def return_memory(device: torch.device) -> None:
    """Free what nothing refers to any more, and hand it back to the device."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
