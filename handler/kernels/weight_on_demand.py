"""The `weight` of a repacked layer, for model code that reads it instead of calling the layer."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ..torch_internals import no_torch_function, tensor_without_storage, tree_map_only


class WeightOnDemand(Tensor):
    """Knows its shape, type and device for free, which is all that T5 asks. Mamba computes with a layer's
    weight: then the values are unpacked, and kept."""

    _unpack: "weakref.WeakMethod[Callable[[], Tensor]]"
    _dense: Tensor | None

    def __new__(cls, unpack: Callable[[], Tensor], shape: tuple[int, int], like: Tensor) -> Self:
        weight: Self = tensor_without_storage(cls, shape, like)
        weight._unpack, weight._dense = weakref.WeakMethod(unpack), None
        return weight

    def _materialize(self) -> Tensor:
        if self._dense is None:
            unpack = self._unpack()
            assert unpack is not None, "the layer outlives its weight"
            # Kept for later calls, which may be outside inference mode.
            with torch.inference_mode(False), torch.no_grad():
                self._dense = unpack().contiguous()
        return self._dense

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._materialize, (args, kwargs or {}))
        return operation(*args, **kwargs)
