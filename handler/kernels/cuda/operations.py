"""The CUDA back end: it launches the Triton kernels. Rows are contiguous, and of the model's type."""

import functools

import torch
from torch import Tensor

from ...devices import made_current
from ..interface import ACTIVATION_TERMS, BLOCK, Activation, AttentionLayer, PackedBatch, Rope
from ..portable import block_bytes as block_bytes
from . import attention as kernels
from . import lora, rows
from .launching import pdl_options

SHORT_RUN = 8
TILE_TOKENS = 64

# Contexts are split until about this many programs share the work.
_ENOUGH_PROGRAMS = 256
_MAX_SPLITS = 16
# tl.dot's smallest side.
_MIN_SIDE = 16
_NO_ROTATION = (None, None, None, 0.0)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def activation_type(model_type: torch.dtype) -> torch.dtype:
    return model_type


def allocate(layer: AttentionLayer, blocks: int) -> None:
    shape = (2, blocks, layer.kv_heads, BLOCK, layer.head_dim)
    layer.keys, layer.values = torch.empty(shape, dtype=layer.dtype, device=layer.device)


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """Counters for split contexts. The kernel leaves them at zero."""
    return torch.zeros(_ENOUGH_PROGRAMS, dtype=torch.int32, device=device)


def attention(qkv: Tensor, layer: AttentionLayer, batch: PackedBatch, rotation: Rope | None) -> Tensor:
    queries, out = qkv.new_empty(2, len(qkv), layer.heads * layer.head_dim, dtype=layer.dtype)
    group, padded_dim = layer.heads // layer.kv_heads, max(_MIN_SIDE, _power_of_two(layer.head_dim))
    shape = {"KV_HEADS": layer.kv_heads, "GROUP": group, "DIM": layer.head_dim, "PADDED_DIM": padded_dim}
    turn = (
        (rotation.angles, rotation.query_norm, rotation.key_norm, rotation.eps) if rotation else _NO_ROTATION
    )
    # Wide heads get fewer keys at a time, so that they fit in the shared memory of older GPUs.
    keys = max(_MIN_SIDE, min(64, 16384 // (padded_dim * layer.dtype.itemsize)))
    with made_current(layer.device):
        kernels.rotate_and_store[len(qkv), layer.kv_heads](
            *(qkv, queries, layer.keys, layer.values, batch.slots, *turn),
            **shape,
            PADDED_GROUP=_power_of_two(group),
            PAIRS=rotation.angles.shape[2] if rotation else 0,
            num_warps=2,
            **pdl_options(layer.device),
        )
        for single, tiles in zip((True, False), batch.tiles.tensor_split([batch.single_tiles]), strict=True):
            if not len(tiles):
                continue
            lines = max(_MIN_SIDE, _power_of_two(group)) if single else TILE_TOKENS
            units = len(tiles) * layer.kv_heads
            splits = min(_MAX_SPLITS, max(1, _ENOUGH_PROGRAMS // units)) if single else 1
            partial = None
            if splits > 1:
                partial = qkv.new_empty(units, splits, lines, padded_dim + 4, dtype=torch.float32)
            kernels.attend[len(tiles), layer.kv_heads if single else layer.heads, splits](
                *(queries, layer.keys, layer.values, out, batch.positions, batch.block_table, tiles),
                *(partial, _arrivals(layer.device), splits, layer.scale, layer.softcap, layer.window),
                **shape,
                SINGLE=single,
                LINES=lines,
                # Few programs cannot hide the wait for memory, so each asks for more at a time.
                KEYS=keys * (2 if splits > 1 else 1),
                num_stages=2,
                **pdl_options(layer.device),
            )
    return out


def fused_add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    out, (count, width) = torch.empty_like(residual), residual.shape
    padded = _power_of_two(width)
    warps = min(16, max(1, padded // 256))
    rows.fused_add_rms_norm[(count,)](
        residual, update, weight, out, eps, width, padded, num_warps=warps, **pdl_options(out.device)
    )
    return out


def act_and_mul(gate_and_up: Tensor, activation: Activation) -> Tensor:
    count, width, piece = gate_and_up.shape[0], gate_and_up.shape[1] // 2, 1024
    out = gate_and_up.new_empty(count, width)
    rows.act_and_mul[count, -(-width // piece)](
        gate_and_up, out, *ACTIVATION_TERMS[activation], width, piece, **pdl_options(out.device)
    )
    return out


def repack_lora(a: Tensor, b: Tensor) -> None:
    a.data, b.data = a.clone(memory_format=torch.contiguous_format), b.T.contiguous().T


def add_lora(x: Tensor, out: Tensor, table: Tensor, runs: Tensor, max_rank: int) -> None:
    parts, rank, splits = table.shape[1], max(_MIN_SIDE, _power_of_two(max_rank)), 8
    piece = max(_MIN_SIDE, min(256, 8192 // rank))
    middle = x.new_empty(len(x), parts, splits, rank, dtype=torch.float32)
    shape = (parts, rank, splits, piece)
    lora.shrink[len(runs), parts, splits](
        x, middle, table, runs, x.shape[1], *shape, num_stages=2, **pdl_options(x.device)
    )
    lora.expand[len(runs), parts, -(-out.shape[1] // piece)](
        middle, out, table, runs, out.shape[1], *shape, **pdl_options(x.device)
    )
