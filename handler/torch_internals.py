"""The private parts of torch that Marula uses. They have no public equal in every supported release."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

no_torch_function: Any = torch._C._disabled_torch_function_impl


def tensor_without_storage(cls: Any, shape: tuple[int, ...], like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def viewed_tensor(view: Tensor) -> Tensor | None:
    """The tensor that a view was made from, and keeps alive."""
    return view._base


def copy_with_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A shallow copy with some other parameters or buffers. The original keeps its own."""
    twin = copy.copy(module)
    twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
    for name, tensor in tensors.items():
        setattr(twin, name, nn.Parameter(tensor, False) if name in twin._parameters else tensor)
    return twin


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, it lists a shared child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def with_children(module: nn.Module, children: Mapping[str, nn.Module | None]) -> nn.Module:
    """A shallow copy with some other children. The original keeps its own."""
    twin = copy.copy(module)
    twin._modules = {**module._modules, **children}
    return twin


def has_avx512_bfloat16() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


def onednn_has_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_amx() -> bool:
    """Whether oneDNN may use this CPU's matrix units."""
    allowed = torch.backends.cpu.get_cpu_capability() == "AVX512" and onednn_has_bfloat16()
    return bool(allowed and torch.cpu._init_amx())


def onednn_repack(weight: Tensor) -> Tensor:
    repacked: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
    return repacked


def onednn_linear(x: Tensor, repacked: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, repacked, bias, "none", [], "")
    return out


def int4_mm(x: Tensor, words: Tensor, group_size: int, scales_and_offsets: Tensor) -> Tensor:
    """bfloat16 rows times `(code - 8) * scale + offset`, on CUDA. The pairs are [group, output, 2]."""
    return torch._weight_int4pack_mm(x, words, group_size, scales_and_offsets)


def fp8_mm(x: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """FP8 rows with [rows, 1] scales, times [out, in] FP8 weights with [1, out] scales, as bfloat16."""
    return torch._scaled_mm(x, codes.T, x_scales, scales, bias=bias, out_dtype=torch.bfloat16)
