"""The back end in plain PyTorch, for any device and float type. It reads each step's layout on the host."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional

from .interface import BLOCK, Activation, AttentionBatch, AttentionLayer, Rope

SHORT_RUN = 1
TILE_TOKENS = 256

# Attention goes in pieces, so that no temporary has many more elements than this.
_MAX_ELEMENTS = 2**26
_lora_tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def activation_type(model_type: torch.dtype) -> torch.dtype:
    return model_type


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(_widened(x), x.shape[-1:], eps=eps) * weight


def block_bytes(layer: AttentionLayer) -> int:
    return BLOCK * layer.kv_heads * (layer.head_dim + layer.value_dim) * layer.dtype.itemsize


def allocate(layer: AttentionLayer, blocks: int) -> None:
    layer.keys, layer.values = (
        torch.empty(blocks, BLOCK, layer.kv_heads, size, dtype=layer.dtype, device=layer.device)
        for size in (layer.head_dim, layer.value_dim)
    )


def norm_and_rope(heads: Tensor, norm: Tensor | None, rope: Rope) -> None:
    x = _widened(heads) if norm is None else _rms_norm(heads, norm, rope.eps)
    if rope.cos_sin is not None:
        cos, sin = rope.cos_sin[:, None].unbind(2)
        rotary = x[..., : 2 * cos.shape[2]]
        a, b = (rotary[..., ::2], rotary[..., 1::2]) if rope.interleaved else rotary.tensor_split(2, -1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    heads.copy_(x)


def _kv_slots(layer: AttentionLayer, table_offsets: Tensor, places: Tensor) -> Tensor:
    return layer.block_table[table_offsets + places // BLOCK].long() * BLOCK + places % BLOCK


def store_kv(kv: Tensor, layer: AttentionLayer, batch: AttentionBatch) -> None:
    rows = (batch.table_offsets >= 0).nonzero()[:, 0]
    slots = _kv_slots(layer, batch.table_offsets[rows], batch.positions[rows])
    halves = kv[rows].tensor_split([layer.kv_heads * layer.head_dim], 1)
    for cache, half in zip((layer.keys, layer.values), halves, strict=True):
        cache.flatten(0, 1).flatten(1)[slots] = half


def attention(qkv: Tensor, layer: AttentionLayer, batch: AttentionBatch, rope: Rope | None) -> Tensor:
    queries, kv = qkv.tensor_split([layer.heads * layer.head_dim], 1)
    queries = queries.unflatten(1, (layer.heads, -1))
    if rope is not None:
        norm_and_rope(queries, rope.query_norm, rope)
    if layer.writes_cache:
        if rope is not None:
            keys = kv[:, : layer.kv_heads * layer.head_dim].unflatten(1, (layer.kv_heads, -1))
            norm_and_rope(keys, rope.key_norm, rope)
        store_kv(kv, layer, batch)

    starts = torch.zeros_like(batch.positions)
    if layer.window:
        starts = starts.maximum(batch.positions + 1 - layer.window)
    if layer.chunk:
        starts = starts.maximum(batch.positions // layer.chunk * layer.chunk)
    # Tiles of like size go together, so that a long context pads no short one.
    alike, first_keys, kv_lengths = defaultdict(list), starts.tolist(), batch.kv_lengths.tolist()
    for row, count in batch.tiles.tolist():
        if count:
            span = kv_lengths[row + count - 1] - first_keys[row]
            alike[count, (span // BLOCK).bit_length()].append((row, span))
    out = qkv.new_zeros(len(qkv), layer.heads, layer.value_dim)
    for (count, _), tiles in alike.items():
        first_rows, spans = zip(*tiles, strict=True)
        rows = (torch.tensor(first_rows)[:, None] + torch.arange(count)).to(qkv.device)
        span = max(spans)
        tokens = min(count, max(1, _MAX_ELEMENTS // (span * layer.heads)))
        per_tile = span * max(tokens * layer.heads, layer.kv_heads * layer.head_dim)
        for some in rows.split(max(1, _MAX_ELEMENTS // per_tile)):
            for piece in some.split(tokens, 1):
                out[piece] = _attend(queries[piece], piece, starts[piece], span, layer, batch)
    return out.flatten(1)


def _attend(
    queries: Tensor, rows: Tensor, starts: Tensor, span: int, layer: AttentionLayer, batch: AttentionBatch
) -> Tensor:
    """`rows` and `starts` are [tile, token]. A tile's keys lie within `span` of its first start."""
    stops, places = batch.kv_lengths[rows], starts[:, :1] + torch.arange(span, device=rows.device)
    # A place that was never written may hold NaN, so the last key stands in for it.
    slots = _kv_slots(layer, batch.table_offsets[rows[:, :1]], places.minimum(stops[:, -1:] - 1))
    keys, values = (cache.flatten(0, 1)[slots] for cache in (layer.keys, layer.values))
    grouped = queries.unflatten(2, (layer.kv_heads, -1)) * layer.scale
    scores = _widened(torch.einsum("stkgd,sckd->skgtc", grouped, keys)).flatten(1, 2)
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    places = places[:, None]
    if (bias := layer.relative_bias) is not None:
        distances = (batch.positions[rows][..., None] - places).clamp(0, bias.shape[1] - 1)
        scores += bias[:, distances].transpose(0, 1)
    scores.masked_fill_(((places < starts[..., None]) | (places >= stops[..., None]))[:, None], -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., :span].to(values.dtype).unflatten(1, (layer.kv_heads, -1))
    return torch.einsum("skgtc,sckd->stkgd", weights, values).flatten(2, 3)


def fused_add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, update_scale: float = 1
) -> Tensor:
    if update is not None:
        residual.add_(update, alpha=update_scale)
    return _rms_norm(residual, weight, eps).to(residual.dtype)


def act_and_mul(gate_and_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_and_up.chunk(2, 1)
    return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up


def repack_lora(a: Tensor, b: Tensor) -> None:
    """PyTorch multiplies them as they lie."""


def lora_address(tensor: Tensor) -> int:
    _lora_tensors[id(tensor)] = tensor
    return id(tensor)


def add_lora(x: Tensor, out: Tensor, table: Tensor, runs: Tensor, max_rank: int) -> None:
    rows_by_slot: dict[int, list[int]] = defaultdict(list)
    for slot, first_row, count in runs.tolist():
        if count:
            rows_by_slot[slot] += range(first_row, first_row + count)
    entries = table.tolist()
    for slot, listed in rows_by_slot.items():
        rows = torch.tensor(listed, device=x.device)
        inputs = x[rows]
        for a, b, rank, first, outputs, scale, shift in entries[slot]:
            if not outputs:
                continue
            total = out[rows, first : first + outputs]
            if rank:
                shrunk = functional.linear(inputs, _lora_tensors[a].to(x.dtype))
                total = total + functional.linear(shrunk, _lora_tensors[b].to(x.dtype))
            if scale:
                total = total * _lora_tensors[scale]
            if shift:
                total = total + _lora_tensors[shift]
            out[rows, first : first + outputs] = total.to(out.dtype)
