"""Linear layers that keep their weights in four bits, and the choice of one for given weights."""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.backends import triton_gemm
from ..kernels.linear import PackedLinear, PanelLinear
from .int4 import Int4Weights, split_nibbles

log = logging.getLogger(__name__)

# The group sizes of torch's CUDA kernel are the powers of two between these.
_SMALLEST_GROUP, _LARGEST_GROUP = 32, 256
# Whether that kernel works, for each device, shape and group size that has been tried.
_verdicts: dict[tuple[torch.device, torch.Size, int], bool] = {}


def int4_linear(weights: Int4Weights, dtype: torch.dtype) -> PackedLinear:
    """The fastest layer for these weights, on the device that they are on."""
    if weights.order is not None:
        return ReorderedLinear(int4_linear(replace(weights, order=None), dtype), weights.order)
    like = weights.scales.new_empty(0, dtype=dtype)
    weights = replace(weights, bias=None if weights.bias is None else weights.bias.to(dtype))
    outputs, inputs = weights.codes.shape
    even_group = math.gcd(weights.group_size, inputs)
    if like.is_cpu and even_group % 4 == 0:
        from ..kernels.cpu.matrix import PanelMatrix

        even = weights.regrouped(even_group)
        matrix = PanelMatrix.of_int4(even.codes.contiguous(), even.scales, even.zeros, even_group, even.bias)
        return PanelLinear(matrix, even.bias, like)
    if like.is_cuda and even_group % _SMALLEST_GROUP == 0 and outputs % 8 == 0:
        even = weights.regrouped(math.gcd(even_group, _LARGEST_GROUP))
        case = (like.device, even.codes.shape, even.group_size)
        if case not in _verdicts:
            _verdicts[case] = _kernel_works(even)
        if _verdicts[case]:
            return TensorCoreLinear(even, like)
    return DequantizingLinear(weights, like)


class ReorderedLinear(PackedLinear):
    """Act-order: the inputs are sorted, so that those of each group lie together."""

    order: Tensor

    def __init__(self, layer: PackedLinear, order: Tensor) -> None:
        super().__init__(layer.in_features, layer.out_features, layer.bias, layer.weight)
        self.sorted = layer
        self.register_buffer("order", order)

    def multiply(self, x: Tensor) -> Tensor:
        return self.sorted.multiply(x.index_select(1, self.order))

    def dense_weight(self) -> Tensor:
        return self.sorted.dense_weight()[:, self.order.argsort()]


class DequantizingLinear(PackedLinear):
    """Dequantizes for each product, so it takes any shape on any device."""

    packed: Tensor
    scales: Tensor
    zeros: Tensor

    def __init__(self, weights: Int4Weights, like: Tensor) -> None:
        super().__init__(weights.codes.shape[1], len(weights.codes), weights.bias, like)
        self.group_size = weights.group_size
        self.register_buffer("packed", self.pack(weights.codes))
        self.register_buffer("scales", weights.scales.contiguous())
        self.register_buffer("zeros", weights.zeros.contiguous())

    def pack(self, codes: Tensor) -> Tensor:
        return codes[:, ::2] | codes[:, 1::2] << 4

    def unpack(self) -> Tensor:
        return split_nibbles(self.packed)

    def dense_weight(self) -> Tensor:
        return Int4Weights(self.unpack(), self.scales, self.zeros, self.group_size).dense(self.weight.dtype)

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), self.dense_weight(), self.bias)


class TensorCoreLinear(DequantizingLinear):
    """torch's CUDA kernel. Its layout is the only copy of the codes, and is undone for many rows."""

    scales_and_offsets: Tensor

    def __init__(self, weights: Int4Weights, like: Tensor) -> None:
        super().__init__(weights, like)
        # The kernel's time grows with the rows, so beyond these it is faster to dequantize.
        self.max_rows = 24 if triton_gemm(like.device) else 256
        # The kernel computes (code - 8) * scale + offset, in bfloat16 only.
        scales = weights.scales.float()
        pairs = torch.stack((scales.T, ((8 - weights.zeros.float()) * scales).T), dim=-1)
        self.register_buffer("scales_and_offsets", pairs.bfloat16().contiguous())

    def pack(self, codes: Tensor) -> Tensor:
        tiles = math.gcd(self.in_features, 128) // 16
        return torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), tiles)

    def unpack(self) -> Tensor:
        # A tile has 8 rows. Four threads share each run of 32 columns in a row: a thread's word holds one
        # pair out of each 8 columns, with the even columns first.
        row_tiles, column_tiles, _, words = self.packed.shape
        codes = split_nibbles(self.packed).view(row_tiles, column_tiles, 8, 4, words, 2, 4)
        return codes.permute(0, 2, 1, 4, 6, 3, 5).reshape(self.out_features, self.in_features)

    def dense_weight(self) -> Tensor:
        if not (products := triton_gemm(self.packed.device)):
            return super().dense_weight()
        dense: Tensor = products.unpack_int4(
            self.packed, self.scales, self.zeros, self.group_size, self.weight.dtype
        )
        return dense

    def multiply(self, x: Tensor) -> Tensor:
        if not 0 < len(x) <= self.max_rows:
            return super().multiply(x)
        rows = x.bfloat16().contiguous()
        out = torch._weight_int4pack_mm(rows, self.packed, self.group_size, self.scales_and_offsets)
        out = out.to(self.weight.dtype)
        return out if self.bias is None else out.add_(self.bias)


def _kernel_works(weights: Int4Weights) -> bool:
    """Try it on random codes: older GPUs lack the kernel, and AMD's have another layout."""
    device, shape = weights.codes.device, weights.codes.shape
    generator = torch.Generator(device).manual_seed(0)
    codes = torch.randint(16, shape, dtype=torch.uint8, device=device, generator=generator)
    probe = Int4Weights(codes, torch.ones_like(weights.scales), weights.zeros, weights.group_size)
    row = torch.randn(1, shape[1], device=device, generator=generator)
    try:
        if torch.cuda.get_device_capability(device) < (8, 0):
            raise RuntimeError("it needs compute capability 8.0")
        layer, expected = TensorCoreLinear(probe, row), row @ probe.dense(torch.float32).T
        if (
            not torch.equal(layer.dense_weight(), probe.dense(torch.float32))
            or (layer(row) - expected).norm() > 0.02 * expected.norm()
        ):
            raise RuntimeError("its layout is not the known one")
    except RuntimeError as error:
        log.info("Int4 layers of shape %s dequantize for each product. torch's kernel: %s", [*shape], error)
        return False
    return True
