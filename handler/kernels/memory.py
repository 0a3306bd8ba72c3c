"""CPU memory: reserving it for weights and caches, and deciding what goes back to the system."""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

_LIBC = ctypes.CDLL(None)
_CACHE_LINE = 64
_HUGE_PAGE = 2 * 1024 * 1024
# glibc's thresholds follow freed blocks of less than 32 MiB.
_LARGEST_COUNTED_BLOCK = 31 * 1024 * 1024
# Address space, which takes memory only as it is filled.
_SLAB = 1024 * 1024 * 1024
# What is left of the slab that is being filled.
_slab: ContextVar[Tensor | None] = ContextVar("slab", default=None)


def reserve(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that use memory only once written."""
    return _mapped(math.prod(shape) * dtype.itemsize, huge=False).view(dtype).view(shape)


def reserve_weights(rows: int, row_bytes: int) -> Tensor:
    """Zero bytes in huge pages, which stream faster."""
    size, slab = rows * row_bytes, _slab.get()
    if slab is None:
        return _mapped(size, huge=size >= _HUGE_PAGE).view(rows, row_bytes)
    if len(slab) < size:
        slab = _mapped(max(size, _SLAB), huge=True)
    _slab.set(slab[size + -size % _CACHE_LINE :])
    return slab[:size].view(rows, row_bytes)


@contextlib.contextmanager
def weights_end_to_end() -> Iterator[None]:
    """Lay one model's weights end to end, so that small ones share huge pages and neighbours join freely."""
    before = _slab.set(torch.empty(0, dtype=torch.uint8))
    try:
        yield
    finally:
        _slab.reset(before)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """The rows of reserved weights as one tensor. It is a copy unless they are neighbours."""
    first, rows = parts[0], sum(map(len, parts))
    if all(map(_is_followed_by, parts, parts[1:])):
        return first.as_strided((rows, first.shape[1]), first.stride())
    return torch.cat(list(parts), out=reserve_weights(rows, first.shape[1]))


def _is_followed_by(part: Tensor, following: Tensor) -> bool:
    in_one_slab = part.untyped_storage().data_ptr() == following.untyped_storage().data_ptr()
    return in_one_slab and part.data_ptr() + part.nbytes == following.data_ptr()


def _mapped(size: int, huge: bool) -> Tensor:
    huge = huge and sys.platform == "linux"
    region = mmap.mmap(-1, size + huge * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    data = torch.frombuffer(region, dtype=torch.uint8)
    start = -data.data_ptr() % _HUGE_PAGE if huge else 0
    if huge:
        # Kernels built without large pages refuse the advice.
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return data[start : start + size]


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
    """Unmap a weight that nothing will read again, if it lies in a mapped checkpoint file or in a slab.

    Either stays mapped while any of its tensors lives, and each page that was read counts as used.
    """
    if sys.platform != "linux" or weight.device.type != "cpu" or weight.untyped_storage().resizable():
        return
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
