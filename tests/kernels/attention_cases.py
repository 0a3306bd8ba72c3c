import itertools
import random

import torch

from marula.engine.batching import HostBatch
from marula.engine.sampling import SamplingParams
from marula.engine.sequence import Chunk, Sequence
from marula.kernels.interface import BLOCK, AttentionLayer, Rope


def textbook(qkv, layer, angles, norms):
    """One whole sequence, in float64."""
    q, k, v = (
        qkv.double()
        .unflatten(1, (-1, layer.head_dim))
        .split([layer.heads, layer.kv_heads, layer.kv_heads], 1)
    )
    if norms:
        q, k = (
            torch.rms_norm(x, [layer.head_dim], w.double(), 1e-6) for x, w in zip((q, k), norms, strict=True)
        )
    if angles is not None:
        cos, sin, pairs = angles[:, None, 0], angles[:, None, 1], angles.shape[2]
        halves = [x.tensor_split([pairs, 2 * pairs], -1) for x in (q, k)]
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1) for a, b, rest in halves)
    k, v = (x.repeat_interleave(layer.heads // layer.kv_heads, 1) for x in (k, v))
    scores = torch.einsum("thd,chd->htc", q, k) * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores[:, (distance < 0) | (distance >= (layer.window or len(q)))] = -torch.inf
    return torch.einsum("htc,chd->thd", scores.softmax(-1), v).flatten(1)


def check_attention(backend, dtype, device, seed, rotates=True, longest=150, shape=None, chunk_sizes=None):
    """Feed a few sequences in random chunks, through shuffled blocks of a cache that is full of NaN."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, group, head_dim = shape or (rng.choice([1, 2]), rng.choice([1, 3, 8]), rng.choice([8, 24, 64]))
    window, softcap = rng.choice([0, 0, 5, 40]), rng.choice([0.0, 3.0])
    layer = AttentionLayer(
        kv_heads * group, kv_heads, head_dim, 0.3, window, softcap, dtype, torch.device(device)
    )
    lengths = [rng.randint(1, longest) for _ in range(rng.randint(1, 3))]
    if chunk_sizes:
        lengths, layer.window = [longest], 0
    blocks = list(range(sum(-(-length // BLOCK) for length in lengths)))
    backend.allocate(layer, len(blocks))
    layer.keys.fill_(torch.nan)
    layer.values.fill_(torch.nan)
    rng.shuffle(blocks)
    turns = torch.rand(longest, head_dim // rng.choice([2, 4])) * 6
    angles = torch.stack([turns.cos(), turns.sin()], 1) if rotates and rng.random() < 0.8 else None
    norms = torch.rand(2, head_dim) + 0.5 if angles is not None and rng.random() < 0.5 else None
    norms = [] if norms is None else list(norms)
    row_type = backend.activation_type(dtype) if rotates else dtype

    inputs, outputs = {}, {}
    for length in lengths:
        sequence = Sequence(
            [0] * length, 1, SamplingParams(), blocks=[blocks.pop() for _ in range(-(-length // BLOCK))]
        )
        inputs[sequence] = torch.randn(length, (layer.heads + 2 * kv_heads) * head_dim).to(dtype)
        outputs[sequence] = []
    sizes = itertools.cycle(chunk_sizes or [[1, 1, 3, 30, longest]])
    while live := [each for each in inputs if each.uncomputed]:
        choices = next(sizes)
        chunks = [Chunk(each, min(each.uncomputed, rng.choice(choices))) for each in live]
        batch = HostBatch.of(chunks, backend, {}).to(layer.device)
        qkv = torch.cat([inputs[each.sequence][each.sequence.computed :][: each.count] for each in chunks])
        rotation = None
        if angles is not None:
            weights = [each.to(device) for each in norms] or [None, None]
            rotation = Rope(angles.to(device)[batch.positions], *weights, 1e-6)
        out = backend.attention(qkv.to(device, row_type), layer, batch, rotation).cpu()
        for chunk, rows in zip(chunks, out.split([each.count for each in chunks]), strict=True):
            outputs[chunk.sequence].append(rows)
            chunk.sequence.computed += chunk.count

    for sequence, qkv in inputs.items():
        expected = textbook(qkv, layer, None if angles is None else angles[: len(qkv)], norms)
        error = (torch.cat(outputs[sequence]) - expected).norm(dim=1) / expected.norm(dim=1)
        assert error.max() < (1e-5 if dtype == torch.float32 else 0.06)
