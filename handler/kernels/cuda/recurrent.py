"""The recurrent layers on CUDA: it launches the Triton kernels. Only shapes decide how."""

import functools
from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...devices import made_current
from ..autotune import fastest
from ..recurrent import L2_NORM_EPS, ConvLayer, DeltaRuleLayer, StateBatch
from . import convolution, delta_rule
from .launching import pdl_options

# The float32 values of a state that one warp keeps: 64 registers for each thread.
_WARP_STATE = 2048
# A chunk of 2**4 rows and 32 values fits in registers. A short run would leave most of one empty.
_CHUNK_LEVELS, _CHUNK_VALUES, _SHORT_RUN = 4, 32, 8
# tl.dot's smallest side.
_MIN_SIDE = 16
_TRIAL_SEQUENCES, _TRIAL_LENGTH = 2, 512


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
    heads, padded_dim = layer.value_heads, next_power_of_2(layer.value_dim)
    out, piece = qkv.new_empty(z.shape), min(next_power_of_2(heads), max(1, 1024 // padded_dim))
    with made_current(layer.device):
        chunked = len(qkv) > max(_SHORT_RUN, len(batch.runs)) and _chunks_win(layer, qkv.dtype)
        delta_rule.gated_rms_norm[len(z), cdiv(heads, piece)](
            *(recur(qkv, b, a, layer, batch, chunked), z, layer.norm_weight, out, z.stride(0), layer.eps),
            *(heads, layer.value_dim, padded_dim, piece),
            **pdl_options(layer.device),
        )
    return out


def recur(
    qkv: Tensor, b: Tensor, a: Tensor, layer: DeltaRuleLayer, batch: StateBatch, chunked: bool
) -> Tensor:
    """The float32 outputs before the norm. If `chunked`, long sequences go through matrix products."""
    heads, value_dim = layer.value_heads, layer.value_dim
    out = qkv.new_empty(len(qkv), heads * value_dim, dtype=torch.float32)
    padded_key_dim = max(_MIN_SIDE, next_power_of_2(layer.key_dim))
    launches = [(0, min(next_power_of_2(value_dim), max(1, _WARP_STATE // padded_key_dim)), 1)]
    launches += [(_CHUNK_LEVELS, _CHUNK_VALUES, 4)] * chunked
    for levels, values, warps in launches:
        delta_rule.recur[cdiv(value_dim, values), heads, len(batch.runs)](
            *(qkv, b, a, out, layer.state, layer.a_log, layer.dt_bias, batch.runs, batch.save_slots),
            *(qkv.stride(0), b.stride(0), a.stride(0), *layer.state.stride()[:2], L2_NORM_EPS),
            *(_SHORT_RUN * chunked, layer.key_heads, heads, layer.key_dim, value_dim, padded_key_dim),
            *(values, levels, "ieee" if qkv.dtype == torch.float32 else "tf32"),
            num_warps=warps,
            **pdl_options(layer.device),
        )
    return out


def _chunks_win(layer: DeltaRuleLayer, dtype: torch.dtype) -> bool:
    """Timed at the first prefill of each shape, which is the start-up check's."""

    @functools.cache
    def sample() -> tuple[Tensor, Tensor, Tensor, DeltaRuleLayer, StateBatch]:
        scratch, heads = replace(layer), layer.value_heads
        scratch.allocate(_TRIAL_SEQUENCES)
        widths = [2 * layer.key_heads * layer.key_dim + heads * layer.value_dim, heads, heads]
        rows = torch.randn(_TRIAL_SEQUENCES * _TRIAL_LENGTH, sum(widths), dtype=dtype, device=layer.device)
        runs = [(slot * _TRIAL_LENGTH, _TRIAL_LENGTH, -1) for slot in range(_TRIAL_SEQUENCES)]
        saves = [each for slot in range(_TRIAL_SEQUENCES) for each in [-1] * (_TRIAL_LENGTH - 1) + [slot]]
        numbers = (torch.tensor(each, dtype=torch.int32, device=layer.device) for each in (runs, saves))
        qkv, b, a = rows.split(widths, 1)
        return qkv, b, a, scratch, StateBatch(*numbers)

    key = ("gated delta rule", layer.key_heads, layer.value_heads, layer.key_dim, layer.value_dim, dtype)
    ways = {False: lambda: recur(*sample(), False), True: lambda: recur(*sample(), True)}
    return fastest(key, layer.device, ways)
