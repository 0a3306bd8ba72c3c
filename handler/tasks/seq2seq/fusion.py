"""Fewer, larger operations in place of the many small ones in an encoder-decoder model's layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.cpu import operations
from ...kernels.linear import join_linears


def joined(*layers: Any) -> Callable[[Tensor], Tensor]:
    """The layers' outputs side by side: from one product, unless an adapter has hooks on any of them."""
    product = join_linears(layers)

    def apply(rows: Tensor) -> Tensor:
        if any(layer._forward_hooks for layer in layers):
            return torch.cat([layer(rows) for layer in layers], dim=1)
        return product(rows).to(rows.dtype)

    return apply


def fuse_t5_modules(model: Any) -> None:
    """On a CPU, run T5's norms and gated GELUs on the engine's kernels, in the encoder and the decoder."""
    if model.device.type != "cpu" or model.config.model_type not in ("t5", "mt5", "umt5"):
        return
    for module in model.modules():
        kind = type(module).__name__
        if kind.endswith("T5LayerNorm"):
            module.forward = partial(_norm, module.weight.float(), module.variance_epsilon, model.dtype)
        elif kind.endswith("T5DenseGatedActDense") and model.config.dense_act_fn == "gelu_new":
            # In float16, `wo` stays float32 because its sums overflow.
            dtype = module.wo.weight.dtype if module.wo.weight.is_floating_point() else model.dtype
            module.forward = partial(_gated_gelu, joined(module.wi_0, module.wi_1), module.wo, dtype)


def _norm(weight: Tensor, eps: float, dtype: torch.dtype, hidden: Tensor) -> Tensor:
    rows = hidden.reshape(-1, len(weight)).float().contiguous()
    return operations.fused_add_rms_norm(rows, None, weight, eps).view(hidden.shape).to(dtype)


def _gated_gelu(gate_and_up: Any, down: Any, dtype: torch.dtype, hidden: Tensor) -> Tensor:
    gated = operations.act_and_mul(gate_and_up(hidden.flatten(0, -2)).float().contiguous(), "gelu_tanh")
    return down(gated.view(*hidden.shape[:-1], -1).to(dtype))
