"""CPU memory that is taken from the system page by page, and given straight back."""

import contextlib
import ctypes
import math
import mmap
import sys

import torch
from torch import Tensor

_LIBC = ctypes.CDLL(None)
_HUGE_PAGE = 2 * 1024 * 1024
# glibc's thresholds follow freed blocks of less than 32 MiB.
_LARGEST_COUNTED_BLOCK = 31 * 1024 * 1024


def reserve(shape: tuple[int, ...], dtype: torch.dtype, huge: bool = False) -> Tensor:
    """Zeros that use memory only once written. `huge` asks for large pages, which stream faster."""
    size = math.prod(shape) * dtype.itemsize
    huge = huge and size >= _HUGE_PAGE and sys.platform == "linux"
    region = mmap.mmap(-1, size + huge * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    data = torch.frombuffer(region, dtype=torch.uint8)
    start = -data.data_ptr() % _HUGE_PAGE if huge else 0
    if huge:
        # Kernels built without large pages refuse the advice.
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return data[start : start + size].view(dtype).view(shape)


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed activations, up to 62 MiB of it.

    It gives the system whatever exceeds twice the largest block that was ever freed, as mallopt(3) says.
    That happens after nearly every layer, and the page faults take a quarter of a small model's time.
    """
    torch.empty(_LARGEST_COUNTED_BLOCK, dtype=torch.uint8)


def trim_heap() -> None:
    """glibc keeps, and seldom reuses, the memory of freed tensors of a few megabytes."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def release_mapped_pages(weight: Tensor) -> None:
    """Unmap a weight that nothing will read again, if it lies in a mapped checkpoint file.

    The file stays mapped while any of its tensors lives, and each page that was read counts as used.
    """
    if sys.platform != "linux" or weight.device.type != "cpu" or weight.untyped_storage().resizable():
        return
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
