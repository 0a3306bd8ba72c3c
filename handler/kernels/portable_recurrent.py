"""The recurrent layers in plain PyTorch, for any device. They read the batch on the host."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .recurrent import L2_NORM_EPS, ConvLayer, DeltaRuleLayer, StateBatch

_CHUNK = 64


def _sequences(batch: StateBatch) -> Iterator[tuple[int, int, list[int]]]:
    """Each one's first row, the slot that it reads, and its rows' save slots."""
    save_slots = batch.save_slots.tolist()
    for first, count, slot in batch.runs.tolist():
        if count:
            yield first, slot, save_slots[first : first + count]


def causal_conv1d(x: Tensor, layer: ConvLayer, batch: StateBatch) -> Tensor:
    out, (width, channels) = x.new_zeros(x.shape), layer.taps.shape
    for first, slot, save_slots in _sequences(batch):
        rows = slice(first, first + len(save_slots))
        history = layer.state[slot] if slot >= 0 else x.new_zeros(width - 1, channels)
        inputs = torch.cat([history.float(), x[rows].float()])
        total = functional.conv1d(inputs.T, layer.weight[:, None], layer.bias, groups=channels).T
        out[rows] = functional.silu(total) if layer.silu else total
        for row, target in enumerate(save_slots):
            if target >= 0:
                layer.state[target] = inputs[row + 1 : row + width]
    return out


def gated_delta_rule(
    qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: DeltaRuleLayer, batch: StateBatch
) -> Tensor:
    key_width = layer.key_heads * layer.key_dim
    queries, keys, values = qkv.float().tensor_split([key_width, 2 * key_width], dim=1)
    queries, keys = _unit_heads(queries, layer) * layer.key_dim**-0.5, _unit_heads(keys, layer)
    values = values.unflatten(1, (layer.value_heads, -1)).transpose(0, 1)
    rates = b.float().sigmoid().T[..., None]
    log_decays = (-layer.a_log.exp() * functional.softplus(a.float() + layer.dt_bias)).T[..., None]
    out, states = torch.zeros_like(values), layer.state[:, :, : layer.value_dim]
    for first, slot, save_slots in _sequences(batch):
        state, start = states[slot] if slot >= 0 else states.new_zeros(states.shape[1:]), first
        for stop, target in enumerate(save_slots, first + 1):
            if target >= 0 or stop - start == _CHUNK:
                chunk = (each[:, start:stop] for each in (queries, keys, values, rates, log_decays))
                out[:, start:stop], state = _advance(state, *chunk)
                start = stop
            if target >= 0:
                states[target] = state
    normed = torch.rms_norm(out.transpose(0, 1), [layer.value_dim], layer.norm_weight, layer.eps)
    return (normed.flatten(1) * functional.silu(z.float())).to(qkv.dtype)


def _unit_heads(rows: Tensor, layer: DeltaRuleLayer) -> Tensor:
    """[value_heads, rows, key_dim], of length one."""
    heads = rows.unflatten(1, (layer.key_heads, -1)).transpose(0, 1)
    heads = heads * (heads.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
    return heads.repeat_interleave(layer.value_heads // layer.key_heads, dim=0)


def _advance(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, rates: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's outputs, and the state after it. Each row's correction depends linearly on those before."""
    since_start = log_decays.cumsum(1)
    # [head, t, s]: how much of row s is left at row t. Sums of its own keep a huge decay from hiding others.
    between = log_decays.expand(-1, -1, keys.shape[1]).tril(-1).cumsum(1).exp().tril()
    errors = rates * (values - since_start.exp() * (keys @ state.mT))
    overlaps = rates * between * (keys @ keys.mT)
    deltas = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    out = since_start.exp() * (queries @ state.mT) + (between * (queries @ keys.mT)) @ deltas
    return out, since_start[:, -1:].exp() * state + (deltas.mT * between[:, -1:]) @ keys
