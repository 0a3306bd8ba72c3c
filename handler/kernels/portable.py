"""Paged attention in plain PyTorch, for devices that have no kernels of their own."""

import torch
from torch import Tensor

from .interface import BLOCK, AttentionLayer, PackedBatch, Rope

SHORT_RUN = 1
TILE_TOKENS = 256


def block_bytes(layer: AttentionLayer) -> int:
    return 2 * BLOCK * layer.kv_heads * layer.head_dim * layer.dtype.itemsize


def allocate(layer: AttentionLayer, blocks: int) -> None:
    shape = (2, blocks, BLOCK, layer.kv_heads, layer.head_dim)
    layer.keys, layer.values = torch.empty(shape, dtype=layer.dtype, device=layer.device)


def attention(qkv: Tensor, layer: AttentionLayer, batch: PackedBatch, rotation: Rope | None) -> Tensor:
    assert rotation is None, "only transformers' own layers run here, and they rotate"
    heads = qkv.unflatten(1, (-1, layer.head_dim))
    queries, keys, values = heads.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
    layer.keys.flatten(0, 1)[batch.slots] = keys
    layer.values.flatten(0, 1)[batch.slots] = values
    out = torch.empty_like(queries)
    singles, positions, width = batch.tiles[: batch.single_tiles], batch.positions, batch.block_table.shape[1]
    if len(singles):
        rows = singles[:, 1]
        table = batch.block_table[singles[:, 0] // width]
        out[rows] = _attend(queries[rows, None], positions[rows, None], table, layer)[:, 0]
    for start, row, count in batch.tiles[batch.single_tiles :].tolist():
        run, sequence = slice(row, row + count), start // width
        out[run] = _attend(
            queries[None, run], positions[None, run], batch.block_table[None, sequence], layer
        )[0]
    return out.flatten(1)


def _attend(queries: Tensor, positions: Tensor, table: Tensor, layer: AttentionLayer) -> Tensor:
    """`queries` is [sequence, token, head, head_dim]."""
    keys, values = (cache[table].flatten(1, 2) for cache in (layer.keys, layer.values))
    distance = positions[..., None] - torch.arange(keys.shape[1], device=keys.device)
    hidden = (distance < 0) | (distance >= layer.window) if layer.window else distance < 0
    grouped = queries.unflatten(2, (layer.kv_heads, -1))
    scores = torch.einsum("stkgd,sckd->skgtc", grouped * layer.scale, keys).float()
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    weights = scores.masked_fill_(hidden[:, None, None], -torch.inf).softmax(-1).to(values.dtype)
    # Places that were never written may hold NaN, which a weight of zero would not remove.
    values = values.masked_fill_(hidden.all(1)[..., None, None], 0)
    return torch.einsum("skgtc,sckd->stkgd", weights, values).flatten(2, 3)
