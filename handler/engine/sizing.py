"""How large the cache and the steps are on this device."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..devices import free_memory, runs_bfloat16_natively
from ..errors import UsageError
from ..kernels.interface import BLOCK, AttentionLayer
from ..models.paged_model import PagedModel
from .cache_groups import Reach
from .cache_manager import CacheLayout

# The share of free memory that the cache may take. The rest is for adapters and other processes.
_SHARE_OF_FREE = {"cpu": 0.6, "cuda": 0.9, "mps": 0.3}
# Cached prefixes are memory that a CPU's cache would otherwise not touch, so there they are bounded.
_EVICTABLE_BYTES, _EVICTABLE_TOKENS = 1 << 30, 32768
_MAX_BLOCKS_BETWEEN_SNAPSHOTS = 16


@dataclass(frozen=True)
class Sizes:
    cache: CacheLayout
    block_bytes: dict[Reach, int]
    cache_bytes: int
    max_batched_tokens: int
    # Up to this many rows, a step costs little more than reading the weights.
    speculation_budget: int
    max_draft: int
    # Whether the device works by itself while Python goes on.
    overlap_scheduling: bool


def reach_of(model: PagedModel, layer: AttentionLayer) -> Reach:
    return Reach(layer.window, layer.chunk, layer in model.attention.cross)


def step_limits(device: torch.device) -> tuple[int, int]:
    """The most prefill rows in a step that also decodes, and in one that does not."""
    if device.type == "cuda":
        # A step then takes about as long on a small card as on a large one: 2,048 rows on an H100.
        rows = max(2, torch.cuda.get_device_properties(device).multi_processor_count // 16) * 256
        return rows, 4 * rows
    rows = max(128, 32 * torch.get_num_threads())
    return rows, max(512, rows)


def choose_sizes(
    model: PagedModel,
    context_length: int,
    sequences: int,
    cache_bytes: int | None,
    speculation: bool,
    workspace_bytes: int,
) -> Sizes:
    """`workspace_bytes` is what the largest step needs on each device, beside the cache."""
    block_bytes: dict[Reach, int] = defaultdict(int)
    on_device: Counter[torch.device] = Counter()
    for layer in model.attention.layers.values():
        if layer not in model.attention.sources:
            block_bytes[reach_of(model, layer)] += model.kernels.block_bytes(layer)
            on_device[layer.device] += model.kernels.block_bytes(layer)
    state_bytes, device = sum(layer.state_bytes for layer in model.state_layers), model.devices[0]
    if cache_bytes is None:
        # Each device holds its layers' share, so the fullest one sets the total.
        cache_bytes = min(
            _room(each, workspace_bytes) * on_device.total() // size for each, size in on_device.items()
        )
    on_gpu, (max_batched_tokens, max_chunk) = device.type == "cuda", step_limits(device)
    max_chunk = max(max_chunk, model.vision.bidirectional_tokens if model.vision else 0)
    layout = _fit_cache(dict(block_bytes), state_bytes, context_length, sequences, max_chunk, cache_bytes)
    if on_gpu:
        layout = replace(
            layout, max_evictable_blocks=max(layout.blocks.values()), max_snapshots=layout.state_slots
        )
    speculation_budget = 64 if on_gpu else 24 if runs_bfloat16_natively(device) else 12
    return Sizes(
        cache=layout,
        block_bytes=dict(block_bytes),
        cache_bytes=_bytes_of(layout.blocks, block_bytes) + layout.state_slots * state_bytes,
        max_batched_tokens=max_batched_tokens,
        # A recurrent state cannot be taken back to before a rejected draft token.
        speculation_budget=speculation_budget if speculation and not state_bytes else 0,
        max_draft=7 if on_gpu else 15,
        overlap_scheduling=on_gpu,
    )


def _fit_cache(
    block_bytes: dict[Reach, int], state_bytes: int, context: int, sequences: int, max_chunk: int, budget: int
) -> CacheLayout:
    """First room for one sequence of the longest context that fits. The groups share the rest by tokens."""
    all_bytes = sum(block_bytes.values())
    evictable = min(_EVICTABLE_BYTES // all_bytes, _EVICTABLE_TOKENS // BLOCK)
    # Snapshots then take about as much memory as the keys and values between them.
    interval = min(_MAX_BLOCKS_BETWEEN_SNAPSHOTS, max(1, state_bytes // all_bytes))
    snapshots = min(_EVICTABLE_BYTES // state_bytes, evictable // interval) if state_bytes else 0
    state_slots = min(sequences + snapshots, max(1, budget // 2 // state_bytes)) if state_bytes else 0
    budget -= state_slots * state_bytes

    def for_one(width: int) -> dict[Reach, int]:
        return {
            reach: min(width, (reach.limit + max_chunk) // BLOCK + 2) if reach.limit else width
            for reach in block_bytes
        }

    width = _most_that_fits(
        -(-context // BLOCK), lambda width: _bytes_of(for_one(width), block_bytes), budget
    )
    if width < 1:
        raise UsageError(
            f"there is no room for the KV cache, one block of which takes {all_bytes + state_bytes:,} bytes; "
            "raise MARULA_KV_CACHE_SIZE, or use a larger machine or a smaller precision"
        )

    def for_all(share: int) -> dict[Reach, int]:
        return {
            reach: min(max(one, share), sequences * one + evictable) for reach, one in for_one(width).items()
        }

    share = _most_that_fits(
        sequences * width + evictable, lambda share: _bytes_of(for_all(share), block_bytes), budget
    )
    return CacheLayout(
        sequences=sequences,
        context_length=min(context, width * BLOCK),
        blocks=for_all(share),
        max_evictable_blocks=evictable,
        max_chunk=max_chunk,
        state_slots=state_slots,
        max_snapshots=snapshots,
        snapshot_interval=interval * BLOCK,
    )


def _bytes_of(blocks: dict[Reach, int], block_bytes: dict[Reach, int]) -> int:
    return sum(count * block_bytes[reach] for reach, count in blocks.items())


def _most_that_fits(limit: int, size_of: Callable[[int], int], budget: int) -> int:
    return bisect_right(range(1, limit + 1), budget, key=size_of)


def _room(device: torch.device, workspace_bytes: int) -> int:
    return int(max(0, free_memory(device) - workspace_bytes) * _SHARE_OF_FREE[device.type])
