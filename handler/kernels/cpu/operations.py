"""The CPU back end: tensors in, addresses to the Numba kernels. Rows are contiguous float32."""

import torch
from torch import Tensor

from ..interface import ACTIVATION_TERMS, BLOCK, Activation, AttentionBatch, AttentionLayer, Rope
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


def _value_stride(layer: AttentionLayer) -> int:
    return layer.value_dim + -layer.value_dim % PANEL


def block_bytes(layer: AttentionLayer) -> int:
    return BLOCK * layer.kv_heads * (layer.head_dim + _value_stride(layer)) * _cache_type(layer).itemsize


def allocate(layer: AttentionLayer, blocks: int) -> None:
    layer.keys = reserve((blocks, layer.kv_heads, layer.head_dim, BLOCK), _cache_type(layer))
    layer.values = reserve((blocks, layer.kv_heads, BLOCK, _value_stride(layer)), _cache_type(layer))


def attention(qkv: Tensor, layer: AttentionLayer, batch: AttentionBatch, rope: Rope | None) -> Tensor:
    qkv = qkv.float()
    out = qkv.new_empty(qkv.shape[0], layer.heads * layer.value_dim)
    _store_and_attend(qkv, out.data_ptr(), layer.heads, batch.tiles.shape[0], layer, batch, rope)
    return out


def store_kv(kv: Tensor, layer: AttentionLayer, batch: AttentionBatch) -> None:
    _store_and_attend(kv.float(), 0, 0, 0, layer, batch, None)


def _store_and_attend(
    qkv: Tensor,
    out: int,
    heads: int,
    tiles: int,
    layer: AttentionLayer,
    batch: AttentionBatch,
    rope: Rope | None,
) -> None:
    """Rows hold `heads` queries. The casts keep Numba from compiling another kernel for an int or a bool."""
    count, width = qkv.shape
    cos_sin, pairs, interleaved, query_norm, key_norm, eps = 0, 0, 0, 0, 0, 0.0
    if rope is not None:
        query_norm, key_norm, eps = _address(rope.query_norm), _address(rope.key_norm), float(rope.eps)
        if rope.cos_sin is not None:
            cos_sin, pairs, interleaved = (
                rope.cos_sin.data_ptr(),
                rope.cos_sin.shape[2],
                int(rope.interleaved),
            )
    bias = layer.relative_bias
    biases = (0, 0) if bias is None else (bias.data_ptr(), bias.shape[1])
    attention_kernel(2 if layer.dtype == torch.bfloat16 else 4)(
        (qkv.data_ptr(), 4 * width, out, count, batch.tiles.data_ptr(), tiles),
        (batch.positions.data_ptr(), batch.kv_lengths.data_ptr(), batch.table_offsets.data_ptr()),
        (heads, layer.kv_heads, layer.head_dim, layer.value_dim),
        (layer.keys.data_ptr(), layer.values.data_ptr(), layer.block_table.data_ptr()),
        (cos_sin, pairs, interleaved, query_norm, key_norm, eps),
        (layer.window, layer.chunk, _address(layer.sinks), *biases, float(layer.scale), float(layer.softcap)),
        thread_count(),
    )


def fused_add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, update_scale: float = 1
) -> Tensor:
    thread_count()
    out = torch.empty_like(residual)
    addresses = (residual.data_ptr(), _address(update), weight.data_ptr(), out.data_ptr())
    rows.fused_add_rms_norm(*addresses, *out.shape, float(eps), float(update_scale))
    return out


def act_and_mul(gate_and_up: Tensor, activation: Activation) -> Tensor:
    count, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    out = torch.empty(count, width, dtype=torch.float32)
    rows.act_and_mul(gate_and_up.data_ptr(), out.data_ptr(), count, width, *ACTIVATION_TERMS[activation])
    return out


def fused_add_layer_norm(
    residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """The layer norm of their sum. It may be written over `update`."""
    if residual.shape != update.shape or not update.shape[1:] == weight.shape == bias.shape:
        raise ValueError("the rows and the norm do not fit each other")
    residual, update, weight, bias = (each.float().contiguous() for each in (residual, update, weight, bias))
    addresses = (residual.data_ptr(), update.data_ptr(), weight.data_ptr(), bias.data_ptr())
    rows.fused_add_layer_norm(*addresses, *update.shape, float(eps))
    return update


def gelu(x: Tensor) -> Tensor:
    """It may be written over `x`."""
    x = x.float().contiguous()
    rows.gelu(x.data_ptr(), *x.shape)
    return x


def repack_lora(a: Tensor, b: Tensor) -> None:
    # One buffer with room to spare, because a tile reads a whole panel, past the end of `a`.
    memory = torch.zeros(a.numel() + b.numel() + PANEL, dtype=torch.float32)
    for matrix, place in zip((a, b), memory.split([a.numel(), b.numel(), PANEL]), strict=False):
        matrix.data = place.view(matrix.shape[::-1]).T.copy_(matrix)


def lora_address(tensor: Tensor) -> int:
    return tensor.data_ptr()


def add_lora(x: Tensor, out: Tensor, table: Tensor, runs: Tensor, max_rank: int) -> None:
    lora.add_lora(
        (x.data_ptr(), 4 * x.shape[1]),
        (out.data_ptr(), 4 * out.shape[1]),
        (table.data_ptr(), table.shape[1]),
        (runs.data_ptr(), runs.shape[0]),
        max_rank,
        thread_count(),
    )
