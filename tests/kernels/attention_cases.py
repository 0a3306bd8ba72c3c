"""Paged attention against dense attention in float64."""

import itertools
import random
from dataclasses import dataclass, field, replace

import torch

from marula.kernels.interface import BLOCK, AttentionBatch, AttentionLayer, Rope

# A table entry that crashes whatever follows it.
STALE = 2**30


@dataclass
class Case:
    lengths: tuple = (70,)
    # Each step takes the next list, and each sequence one of its sizes.
    chunk_sizes: tuple = ([1, 1, 3, 30, 1000],)
    kv_heads: int = 1
    group: int = 2
    head_dim: int = 16
    value_dim: int = 16
    window: int = 0
    chunk: int = 0
    softcap: float = 0
    sinks: bool = False
    distances: int = 0
    pairs: int = 0
    interleaved: bool = False
    norms: tuple = (False, False)
    # The tokens in [first, last) see each other.
    image: tuple = (0, 0)
    # "shared": a second layer reads the first one's cache. "cross": the keys are an encoder's.
    kind: str = "self"
    padding: int = 0
    seed: int = 0


def random_case(seed, longest):
    rng = random.Random(seed)
    head_dim, kind = rng.choice([8, 21, 24, 64]), rng.choice(["self", "self", "self", "shared", "cross"])
    first = rng.randrange(longest)
    case = Case(
        lengths=[rng.randint(1, longest) for _ in range(rng.randint(1, 3))],
        kv_heads=rng.choice([1, 2]),
        group=rng.choice([1, 3, 8]),
        head_dim=head_dim,
        value_dim=rng.choice([head_dim, head_dim, 5, 40]),
        window=rng.choice([0, 0, 5, 40]),
        chunk=rng.choice([0, 0, 0, 7, 64]),
        softcap=rng.choice([0, 3.0]),
        sinks=rng.random() < 0.3,
        distances=rng.choice([0, 0, 20]),
        pairs=rng.choice([0, head_dim // 2, head_dim // 4]),
        interleaved=rng.random() < 0.5,
        norms=(rng.random() < 0.5, rng.random() < 0.5),
        image=(first, first + rng.choice([0, 0, 4, 70])),
        kind=kind,
        padding=rng.choice([0, 2]),
        seed=seed,
    )
    return replace(case, window=0, chunk=0) if kind == "cross" else case


def first_visible(layer, position):
    return max(
        position + 1 - layer.window if layer.window else 0,
        position // layer.chunk * layer.chunk if layer.chunk else 0,
        0,
    )


def norm_and_rope(x, norm, rope):
    if norm is not None:
        x = torch.rms_norm(x, x.shape[-1:], norm.double(), rope.eps)
    if rope.cos_sin is None:
        return x
    pairs = rope.cos_sin.shape[2]
    real = torch.arange(pairs) * (2 if rope.interleaved else 1)
    imaginary = real + (1 if rope.interleaved else pairs)
    turned = torch.complex(x[..., real], x[..., imaginary])
    turned *= torch.complex(*rope.cos_sin[: len(x), None].double().unbind(2))
    x = x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def dense_attention(queries, kv, kv_lengths, layer, rope, keys_get_rope):
    q = norm_and_rope(queries.double().unflatten(1, (layer.heads, -1)), rope.query_norm, rope)
    k, v = (
        half.unflatten(1, (layer.kv_heads, -1)).repeat_interleave(layer.heads // layer.kv_heads, 1)
        for half in kv.double().tensor_split([layer.kv_heads * layer.head_dim], 1)
    )
    if keys_get_rope:
        k = norm_and_rope(k, rope.key_norm, rope)
    scores = torch.einsum("thd,chd->htc", q, k) * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    if layer.relative_bias is not None:
        distance = torch.arange(len(q))[:, None] - torch.arange(len(k))
        scores += layer.relative_bias.cpu()[:, distance.clamp(0, layer.relative_bias.shape[1] - 1)]
    weights = scores.exp()
    for position, kv_length in enumerate(kv_lengths):
        weights[:, position, : first_visible(layer, position)] = 0
        weights[:, position, kv_length:] = 0
    sinks = 0 if layer.sinks is None else layer.sinks.cpu().double().exp()[:, None, None]
    return torch.einsum("htc,chd->thd", weights / (weights.sum(-1, True) + sinks), v).flatten(1)


@dataclass
class Sequence:
    queries: torch.Tensor
    kv: torch.Tensor
    kv_lengths: list
    table_offset: int
    computed: int = 0
    outputs: list = field(default_factory=list)


def make_batch(backend, runs, padding, device):
    """`runs` holds (sequence, first position, rows). The padding rows come last."""
    rows, singles, tiles = [], [], []
    for sequence, first, count in runs:
        size = 1 if count <= backend.SHORT_RUN else backend.TILE_TOKENS
        (singles if size == 1 else tiles).extend(
            (len(rows) + at, min(size, count - at)) for at in range(0, count, size)
        )
        lengths = sequence.kv_lengths + [0] * count
        rows += [(at, lengths[at], sequence.table_offset) for at in range(first, first + count)]
    singles += [(0, 0)] * padding
    tiles += [(0, 0)] * (padding if tiles else 0)
    columns = (*zip(*rows, *[(0, 0, -1)] * padding, strict=True), singles + tiles)
    return AttentionBatch(
        *(torch.tensor(each, dtype=torch.int32, device=device) for each in columns), len(singles)
    )


def check_attention(backend, dtype, device, case):
    """Feed the sequences in chunks, through shuffled blocks of a cache that is full of NaN."""
    rng, device = random.Random(case.seed), torch.device(device)
    torch.manual_seed(case.seed)
    heads, row_type, cross = case.kv_heads * case.group, backend.activation_type(dtype), case.kind == "cross"
    shape = (heads, case.kv_heads, case.head_dim, case.value_dim)
    layer = AttentionLayer(*shape, case.head_dim**-0.5, dtype, device, case.window, case.chunk, case.softcap)
    layer.sinks = torch.randn(heads).to(device) + 1 if case.sinks else None
    layer.relative_bias = torch.randn(heads, case.distances).to(device) if case.distances else None
    angles = torch.rand(max(case.lengths), case.pairs) * 6
    norms = [torch.rand(case.head_dim) + 0.5 if wanted else None for wanted in case.norms]
    cos_sin = torch.stack([angles.cos(), angles.sin()], 1) if case.pairs else None
    rope = Rope(cos_sin, case.interleaved, *norms, 1e-2)

    sequences, blocks = [], 0
    for length in case.lengths:
        keys, (first, last) = rng.randint(1, 2 * length) if cross else length, case.image
        kv_lengths = [min(last, length) if first <= at < last else at + 1 for at in range(length)]
        queries = torch.randn(length, heads * case.head_dim).to(dtype)
        kv = torch.randn(keys, case.kv_heads * (case.head_dim + case.value_dim)).to(dtype)
        sequences.append(Sequence(queries, kv, [keys] * length if cross else kv_lengths, blocks))
        blocks += -(-keys // BLOCK)
    backend.allocate(layer, blocks)
    assert layer.keys.nbytes + layer.values.nbytes == blocks * backend.block_bytes(layer)
    layer.keys.fill_(torch.nan)
    layer.values.fill_(torch.nan)
    layer.block_table = torch.randperm(blocks, dtype=torch.int32).to(device)
    reader = AttentionLayer(*shape, layer.scale, dtype, device)
    vars(reader).update(vars(layer), writes_cache=False)

    def rows_of(parts):
        padding = torch.full((case.padding, parts[0].shape[1]), torch.nan)
        return torch.cat([*parts, padding]).to(device, row_type)

    if cross:
        batch = make_batch(backend, [(each, 0, len(each.kv)) for each in sequences], case.padding, device)
        backend.store_kv(rows_of([each.kv for each in sequences]), reader, batch)
    sizes = itertools.cycle(case.chunk_sizes)
    while live := [each for each in sequences if each.computed < len(each.queries)]:
        choices, runs = next(sizes), []
        for each in live:
            stop = min(len(each.queries), each.computed + rng.choice(choices))
            # A chunk ends at the end of its image.
            runs.append((each, each.computed, (stop if cross else each.kv_lengths[stop - 1]) - each.computed))
            layer.block_table[each.table_offset :][: first_visible(layer, each.computed) // BLOCK] = STALE
        batch = make_batch(backend, runs, case.padding, device)
        tensors = [None if cos_sin is None else cos_sin[batch.positions.cpu()], *norms]
        tensors = [None if each is None else each.to(device) for each in tensors]
        step_rope = Rope(tensors[0], case.interleaved, *tensors[1:], rope.eps)
        step_rope = step_rope if case.pairs or any(case.norms) else None
        queries = rows_of([each.queries[first:][:count] for each, first, count in runs])
        if not cross:
            kv = rows_of([each.kv[first:][:count] for each, first, count in runs])
            out = backend.attention(torch.cat([queries, kv], 1), layer, batch, step_rope)
        if case.kind != "self":
            out = backend.attention(queries, reader, batch, step_rope)
        assert out.dtype == row_type
        *outputs, padding = out.cpu().split([*(count for _, _, count in runs), case.padding])
        assert not padding.any()
        for each, rows in zip(live, outputs, strict=True):
            each.outputs.append(rows)
            each.computed += len(rows)

    tolerance = {torch.bfloat16: 0.06, torch.float16: 0.01}.get(dtype, 1e-5)
    for each in sequences:
        expected = dense_attention(each.queries, each.kv, each.kv_lengths, layer, rope, not cross)
        error = (torch.cat(each.outputs) - expected).norm(dim=1) / expected.norm(dim=1)
        assert error.max() < tolerance


LONG = {"lengths": (1150, 3), "chunk_sizes": ([500], [1], [640], [3], [1], [1000]), "group": 1}
NAMED_CASES = {
    "long": Case(**LONG, sinks=True, image=(480, 560), pairs=8),
    "long window": Case(**LONG, window=600, distances=9),
    "long chunk": Case(**LONG, chunk=530),
    "deepseek": Case(lengths=(40,), group=1, head_dim=192, value_dim=128, pairs=32, interleaved=True),
    "widest": Case(lengths=(40,), head_dim=512, value_dim=512, pairs=64, norms=(True, True)),
    "many queries": Case(lengths=(40,), group=71),
}
