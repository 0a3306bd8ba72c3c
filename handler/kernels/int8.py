"""8-bit weights on a GPU."""

import torch
from torch import Tensor

from .backends import triton_gemm
from .linear import PackedLinear


class Int8Linear(PackedLinear):
    """One scale for each output. Inputs keep their precision."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias, weight)
        self.scales = weight.abs().amax(1).float().div(127).clamp(min=torch.finfo().tiny)
        self.codes = weight.div(self.scales[:, None]).round_().to(torch.int8).contiguous()

    def dense_weight(self) -> Tensor:
        out = torch.empty_like(self.codes, dtype=self.weight.dtype)
        return torch.mul(self.codes, self.scales[:, None], out=out)

    def multiply(self, x: Tensor) -> Tensor:
        products = triton_gemm(x.device)
        if products and 0 < len(x) <= products.MAX_INT8_ROWS:
            out: Tensor = products.multiply(x, self.codes, self.scales, self.bias)
            return out
        return torch.nn.functional.linear(x, self.dense_weight(), self.bias)
