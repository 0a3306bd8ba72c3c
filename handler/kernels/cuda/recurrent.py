"""The recurrent layers on CUDA: it launches the Triton kernels. Only shapes decide how."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...devices import made_current
from ..recurrent import L2_NORM_EPS, ConvLayer, DeltaRuleLayer, StateBatch
from . import convolution, delta_rule
from .launching import pdl_options

# The float32 values of a state that one warp keeps: 64 registers for each thread.
_WARP_STATE = 2048


def _readable(rows: Tensor) -> Tensor:
    return rows if rows.stride(1) == 1 else rows.contiguous()


def causal_conv1d(x: Tensor, layer: ConvLayer, batch: StateBatch) -> Tensor:
    x, out, (width, channels) = _readable(x), x.new_empty(x.shape), layer.taps.shape
    rows, piece = (1, 256) if len(x) <= len(batch.runs) else (32, 64)
    with made_current(layer.device):
        convolution.causal_conv1d[len(batch.runs), cdiv(channels, piece)](
            *(x, out, layer.taps, layer.bias, layer.state, batch.runs, batch.save_slots, x.stride(0)),
            *(channels, width, next_power_of_2(width), layer.silu, rows, piece),
            num_stages=1,
            **pdl_options(layer.device),
        )
    return out


def gated_delta_rule(
    qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: DeltaRuleLayer, batch: StateBatch
) -> Tensor:
    qkv, z, b, a = (_readable(each) for each in (qkv, z, b, a))
    unnormed, out = z.new_empty(z.shape, dtype=torch.float32), qkv.new_empty(z.shape)
    heads, value_dim = layer.value_heads, layer.value_dim
    padded_key_dim, padded_value_dim = next_power_of_2(layer.key_dim), next_power_of_2(value_dim)
    values = min(padded_value_dim, max(1, _WARP_STATE // padded_key_dim))
    piece = min(next_power_of_2(heads), max(1, 1024 // padded_value_dim))
    with made_current(layer.device):
        delta_rule.recur[cdiv(value_dim, values), heads, len(batch.runs)](
            *(qkv, b, a, unnormed, layer.state, layer.a_log, layer.dt_bias, batch.runs, batch.save_slots),
            *(qkv.stride(0), b.stride(0), a.stride(0), *layer.state.stride()[:2], L2_NORM_EPS),
            *(layer.key_heads, heads, layer.key_dim, value_dim, padded_key_dim, values),
            num_warps=1,
            **pdl_options(layer.device),
        )
        delta_rule.gated_rms_norm[len(z), cdiv(heads, piece)](
            *(unnormed, z, layer.norm_weight, out, z.stride(0), layer.eps),
            *(heads, value_dim, padded_value_dim, piece),
            **pdl_options(layer.device),
        )
    return out
