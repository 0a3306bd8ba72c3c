"""Freeing a loaded model from its files.

On a CPU, the libraries leave weights in a memory map of the checkpoint, so `cp` over that file would change
the answers or crash the process. The map keeps peak memory low while layers are repacked. What still lies in
it afterwards is copied, one tensor at a time.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.memory import release_mapped_pages
from ..torch_internals import viewed_tensor

_PIECE = 2**22


class MappedFiles:
    def __init__(self) -> None:
        # They are held, so that no other memory takes the address of one.
        self._storages: dict[int, torch.UntypedStorage] = {}

    def note(self, model: nn.Module) -> None:
        """Call it on what `from_pretrained` returns, before any of its layers is replaced."""
        for tensor in _tensors_in(model, set()):
            if not (storage := tensor.untyped_storage()).resizable():
                self._storages[storage.data_ptr()] = storage

    def detach(self, model: nn.Module) -> None:
        copies: dict[tuple[Any, ...], Tensor] = {}
        tensors = list(_tensors_in(model, set()))
        for tensor in tensors:
            if tensor.untyped_storage().data_ptr() in self._storages:
                mapped = tensor.detach()
                # Tied weights stay one tensor.
                place = (mapped.data_ptr(), mapped.dtype, mapped.shape, mapped.stride())
                if place not in copies:
                    copies[place] = _copy(mapped)
                tensor.data = copies[place]
        # A view keeps the tensor that it was made from alive, and that would keep the file mapped.
        for base in map(viewed_tensor, tensors):
            if base is not None and base.untyped_storage().data_ptr() in self._storages:
                base.data = base.new_empty(0)
        self._storages.clear()


def _copy(mapped: Tensor) -> Tensor:
    """Piece by piece, so that a large embedding is never in memory twice."""
    if not mapped.is_contiguous():
        return mapped.clone()
    copy = torch.empty_like(mapped)
    for target, piece in zip(*(each.view(-1).split(_PIECE) for each in (copy, mapped)), strict=True):
        target.copy_(piece)
        release_mapped_pages(piece)
    return copy


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Those on the CPU. A quantized layer also keeps some outside its parameters and buffers."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor) and value.device.type == "cpu" and _has_storage(value):
        yield value
    if isinstance(value, dict):
        parts = list(value.values())
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        holds_state = isinstance(value, nn.Module | Tensor) or type(value).__name__.endswith("State")
        parts = list(vars(value).values()) if holds_state or _is_record(value) else []
    for part in parts:
        yield from _tensors_in(part, seen)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__")


def _has_storage(tensor: Tensor) -> bool:
    """oneDNN's tensors have none, and nor do subclasses that only pose as a tensor."""
    return tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
