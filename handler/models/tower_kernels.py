"""Quicker equals, on a CPU, of the PyTorch functions in which a vision tower spends its time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..kernels.interface import ACTIVATION_TERMS, BLOCK, AttentionBatch, AttentionLayer, KernelBackend

# Below this, setting the kernel up costs what it saves.
_FEWEST_PATCHES = 128


class TowerKernels(TorchFunctionMode):
    """Keys and values are rounded to `dtype`. Each equal returns None for a call that it cannot take."""

    def __init__(self, kernels: KernelBackend, dtype: torch.dtype) -> None:
        super().__init__()
        self._kernels, self._dtype = kernels, dtype
        self._plans: dict[tuple[torch.Size, float], tuple[AttentionLayer, AttentionBatch]] = {}
        self._equals: dict[Any, Callable[..., Tensor | None]] = {
            functional.scaled_dot_product_attention: self._attention,
            functional.gelu: _gelu,
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, equal = kwargs or {}, self._equals.get(function)
        result = equal(*args, **kwargs) if equal and args and args[0].dtype == torch.float32 else None
        return function(*args, **kwargs) if result is None else result

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *others: Any,
        scale: float | None = None,
        **options: Any,
    ) -> Tensor | None:
        if any((*others, *options.values())) or not query.shape == key.shape == value.shape:
            return None
        if query.ndim != 4 or query.shape[2] < _FEWEST_PATCHES:
            return None
        # Pixtral gives a mask that hides nothing.
        if attn_mask is not None and (attn_mask.dtype == torch.bool or attn_mask.any()):
            return None
        images, heads, patches, size = query.shape
        case = query.shape, scale or size**-0.5
        if case not in self._plans:
            self._plans[case] = self._plan(*case)
        qkv = torch.cat([each.transpose(1, 2) for each in (query, key, value)], 2).view(images * patches, -1)
        out = self._kernels.attention(qkv, *self._plans[case], None)
        return out.view(images, patches, heads, size).transpose(1, 2)

    def _plan(self, shape: torch.Size, scale: float) -> tuple[AttentionLayer, AttentionBatch]:
        """A cache that all layers use in turn, and rows that each attend to their whole image."""
        images, heads, patches, size = shape
        layer = AttentionLayer(heads, heads, size, size, scale, self._dtype, torch.device("cpu"))
        blocks, tile = -(-patches // BLOCK), self._kernels.TILE_TOKENS
        self._kernels.allocate(layer, images * blocks)
        layer.block_table = torch.arange(images * blocks, dtype=torch.int32)
        rows = torch.arange(images * patches, dtype=torch.int32)
        positions = rows % patches
        firsts = rows[positions % tile == 0]
        tiles = torch.stack((firsts, (patches - firsts % patches).clamp(max=tile)), 1)
        return layer, AttentionBatch(
            positions, torch.full_like(rows, patches), rows // patches * blocks, tiles, 0
        )


def _gelu(x: Tensor, approximate: str = "none") -> Tensor | None:
    """PyTorch's tanh is several times slower than its sigmoid."""
    if approximate != "tanh":
        return None
    linear, cubic = ACTIVATION_TERMS["gelu_tanh"]
    return torch.addcmul(x.new_tensor(linear), x, x, value=cubic).mul_(x).sigmoid_().mul_(x)
