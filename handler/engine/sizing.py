"""How large the KV cache and the steps are on this device."""

from collections import Counter
from dataclasses import dataclass

import torch

from ..devices import free_memory, runs_bfloat16_natively
from ..errors import UsageError
from ..kernels.interface import BLOCK
from .paged_model import PagedModel

# The share of free memory that the cache may take. The rest is for activations, adapters and other processes.
_SHARE_OF_FREE = {"cpu": 0.6, "cuda": 0.85, "mps": 0.3}
_GPU_WORKSPACE = 1 << 30
# Cached prefixes are memory that a CPU's cache would otherwise not touch, so there they are bounded.
_IDLE_BYTES, _IDLE_TOKENS = 1 << 30, 32768


@dataclass(frozen=True)
class Sizes:
    context_length: int
    blocks: int
    block_bytes: int
    idle_blocks: int
    max_batched_tokens: int
    max_prefill_only_tokens: int
    # Up to this many rows, a step costs little more than reading the weights.
    speculation_budget: int
    max_draft: int
    # Whether the device works by itself while Python goes on.
    overlap_scheduling: bool


def choose_sizes(
    model: PagedModel, context_length: int, sequences: int, cache_bytes: int | None, speculation: bool
) -> Sizes:
    on_device: Counter[torch.device] = Counter()
    for layer in model.layers:
        on_device[layer.device] += model.backend.block_bytes(layer)
    block_bytes, device = on_device.total(), model.layers[0].device
    fitting = min(_room_for_cache(each) // size for each, size in on_device.items())
    idle = min(_IDLE_BYTES // block_bytes, _IDLE_TOKENS // BLOCK)
    useful = sequences * -(-context_length // BLOCK) + idle
    blocks = min(useful, fitting if cache_bytes is None else cache_bytes // block_bytes)
    if blocks < 1:
        raise UsageError(
            f"there is no room for the KV cache, one block of which takes {block_bytes:,} bytes; "
            "raise MARULA_KV_CACHE_SIZE, or use a larger machine or a smaller precision"
        )
    on_gpu = device.type == "cuda"
    max_batched_tokens = 768 if on_gpu else max(128, 32 * torch.get_num_threads())
    speculation_budget = 64 if on_gpu else 24 if runs_bfloat16_natively(device) else 12
    return Sizes(
        context_length=min(context_length, blocks * BLOCK),
        blocks=blocks,
        block_bytes=block_bytes,
        idle_blocks=blocks if on_gpu else idle,
        max_batched_tokens=max_batched_tokens,
        max_prefill_only_tokens=4096 if on_gpu else max(512, max_batched_tokens),
        speculation_budget=speculation_budget if speculation else 0,
        max_draft=7 if on_gpu else 15,
        overlap_scheduling=on_gpu,
    )


def _room_for_cache(device: torch.device) -> int:
    share = max(0, free_memory(device)) * _SHARE_OF_FREE[device.type]
    return int(share - min(_GPU_WORKSPACE if device.type == "cuda" else 0, share / 2))
