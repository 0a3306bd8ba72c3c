"""The recurrent layers on a CPU: tensors in, addresses to the Numba kernels. Rows are float32."""

import torch
from torch import Tensor

from ..recurrent import ConvLayer, DeltaRuleLayer, StateBatch
from . import convolution, delta_rule
from .target import thread_count


def _readable(rows: Tensor) -> Tensor:
    return rows.float() if rows.stride(1) == 1 else rows.float().contiguous()


def _addresses(batch: StateBatch) -> tuple[int, int, int]:
    return batch.runs.data_ptr(), batch.runs.shape[0], batch.save_slots.data_ptr()


def causal_conv1d(x: Tensor, layer: ConvLayer, batch: StateBatch) -> Tensor:
    x, out = _readable(x), torch.empty(x.shape, dtype=torch.float32)
    bias = 0 if layer.bias is None else layer.bias.data_ptr()
    convolution.causal_conv1d(
        (x.data_ptr(), 4 * x.stride(0)),
        out.data_ptr(),
        _addresses(batch),
        (layer.taps.data_ptr(), bias, layer.state.data_ptr(), *layer.taps.shape, int(layer.silu)),
        thread_count(),
    )
    return out


def gated_delta_rule(
    qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: DeltaRuleLayer, batch: StateBatch
) -> Tensor:
    inputs, out = [_readable(each) for each in (qkv, z, b, a)], torch.empty(z.shape, dtype=torch.float32)
    delta_rule.gated_delta_rule(
        tuple(number for each in inputs for number in (each.data_ptr(), 4 * each.stride(0))),
        out.data_ptr(),
        _addresses(batch),
        layer.state.data_ptr(),
        (layer.key_heads, layer.value_heads, layer.key_dim, layer.value_dim, layer.state.shape[2]),
        (layer.a_log.data_ptr(), layer.dt_bias.data_ptr(), layer.norm_weight.data_ptr()),
        float(layer.eps),
        thread_count(),
    )
    return out
