"""RMS norms."""

from typing import Self

import torch
from torch import Tensor

from .base import Part
from .context import ForwardContext
from .trace import ModuleCall, same


class RmsNorm(Part):
    def __init__(self, call: ModuleCall, context: ForwardContext, weight: Tensor, eps: float) -> None:
        super().__init__(call, context)
        self.weight, self.eps = weight, eps
        self.bypassed = {call.module}

    @classmethod
    def find(cls, call: ModuleCall, context: ForwardContext) -> Self | None:
        module = call.module
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not isinstance(eps, float) or call.children or call.tensor_arguments != 1:
            return None
        if call.output.dtype != call.input.dtype:
            return None
        if isinstance(module, torch.nn.LayerNorm) or dict(module.named_parameters()).keys() - {"weight"}:
            return None
        width, device = call.input.shape[-1], call.input.device
        own = getattr(module, "weight", None)
        weight = torch.ones(width, device=device) if own is None else own.float()
        if weight.shape != (width,):
            return None
        # A mean tells it from a layer norm, and values as small as eps show where that goes.
        x = (torch.arange(width, device=device).sin() + 1).mul(eps**0.5).view(1, 1, width)
        expected, normed = module(x), torch.rms_norm(x, [width], eps=eps)
        # Gemma's norms store their weights less one.
        found = [each for each in (weight, weight + 1) if same(normed * each, expected)]
        return cls(call, context, found[0].contiguous(), eps) if found else None

    def run(self, rows: Tensor) -> Tensor:
        return self.context.kernels.fused_add_rms_norm(rows, None, self.weight, self.eps)
