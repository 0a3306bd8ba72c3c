"""The CPU back end: tensors in, addresses to the Numba kernels. Rows are contiguous float32."""

import torch
from torch import Tensor

from ..interface import ACTIVATION_TERMS, BLOCK, Activation, AttentionLayer, PackedBatch, Rope
from ..memory import reserve
from . import lora, rows
from .attention import attention_kernel
from .target import PANEL, thread_count

SHORT_RUN = 1
TILE_TOKENS = 24


def activation_type(model_type: torch.dtype) -> torch.dtype:
    return torch.float32


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _cache_type(layer: AttentionLayer) -> torch.dtype:
    return torch.bfloat16 if layer.dtype == torch.bfloat16 else torch.float32


def _value_dim(layer: AttentionLayer) -> int:
    return layer.head_dim + -layer.head_dim % PANEL


def block_bytes(layer: AttentionLayer) -> int:
    return BLOCK * layer.kv_heads * (layer.head_dim + _value_dim(layer)) * _cache_type(layer).itemsize


def allocate(layer: AttentionLayer, blocks: int) -> None:
    layer.keys = reserve((blocks, layer.kv_heads, layer.head_dim, BLOCK), _cache_type(layer))
    layer.values = reserve((blocks, layer.kv_heads, BLOCK, _value_dim(layer)), _cache_type(layer))


def attention(qkv: Tensor, layer: AttentionLayer, batch: PackedBatch, rotation: Rope | None) -> Tensor:
    qkv = qkv.float()
    count, item_bytes = qkv.shape[0], layer.keys.element_size()
    out = torch.empty(count, layer.heads * layer.head_dim, dtype=torch.float32)
    tiles = (batch.tiles.data_ptr(), batch.tiles.shape[0])
    table = (batch.block_table.data_ptr(), batch.block_table.shape[1])
    turn, eps = (0, 0, 0, 0), 0.0
    if rotation:
        angles, eps = rotation.angles, rotation.eps
        turn = (
            angles.data_ptr(),
            angles.shape[2],
            _address(rotation.query_norm),
            _address(rotation.key_norm),
        )
    attention_kernel(item_bytes)(
        count,
        batch.slots.data_ptr(),
        (qkv.data_ptr(), out.data_ptr(), batch.positions.data_ptr(), *tiles, *table),
        (layer.heads, layer.kv_heads, layer.head_dim, _value_dim(layer)),
        (layer.keys.data_ptr(), layer.values.data_ptr(), item_bytes),
        turn,
        (layer.window, layer.scale, layer.softcap, eps),
        thread_count(),
    )
    return out


def fused_add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    thread_count()
    out = torch.empty_like(residual)
    rows.fused_add_rms_norm(
        residual.data_ptr(), _address(update), weight.data_ptr(), out.data_ptr(), *out.shape, eps
    )
    return out


def act_and_mul(gate_and_up: Tensor, activation: Activation) -> Tensor:
    count, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    out = torch.empty(count, width, dtype=torch.float32)
    rows.act_and_mul(gate_and_up.data_ptr(), out.data_ptr(), count, width, *ACTIVATION_TERMS[activation])
    return out


def repack_lora(a: Tensor, b: Tensor) -> None:
    # One buffer with room to spare, because a tile reads a whole panel, past the end of `a`.
    memory = torch.zeros(a.numel() + b.numel() + PANEL, dtype=torch.float32)
    for matrix, place in zip((a, b), memory.split([a.numel(), b.numel(), PANEL]), strict=False):
        matrix.data = place.view(matrix.shape[::-1]).T.copy_(matrix)


def add_lora(x: Tensor, out: Tensor, table: Tensor, runs: Tensor, max_rank: int) -> None:
    lora.add_lora(
        (x.data_ptr(), 4 * x.shape[1]),
        (out.data_ptr(), 4 * out.shape[1]),
        (table.data_ptr(), table.shape[1]),
        (runs.data_ptr(), runs.shape[0]),
        max_rank,
        thread_count(),
    )
