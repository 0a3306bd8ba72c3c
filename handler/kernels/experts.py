"""A mixture's experts as two grouped GEMMs. No value is read on the host, so a CUDA graph can hold them."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .autotune import can_time, fastest
from .backends import triton_gemm
from .device_gemm import sample_rows
from .device_matrix import DeviceMatrix
from .formats import Weights
from .gating import Gate

# Rows, the experts that each chose, and their shares of its output.
Run = Callable[[Tensor, Tensor, Tensor], Tensor]

# Each number of tokens stands for all above the one before. The last also stands for any more.
_TOKEN_COUNTS = (1, 8, 32, 128, 512, 2048)
# Plain PyTorch copies the weights that it multiplies by, about this many at a time.
_COPIED_WEIGHTS = 2**26


class PackedExperts(nn.Module):
    """Called as transformers calls its experts. In `gate_up`, each expert's gates come before its `up`s."""

    def __init__(self, gate_up: Weights, down: Weights, gate: Gate, count: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.num_experts = count
        self._run: Run
        self.matrices: tuple[object, object]
        if down.codes.is_cpu:
            from .cpu.experts import run_experts
            from .cpu.matrix import PanelMatrix

            first, second = (PanelMatrix.of(each, dtype, count) for each in (gate_up, down))
            if first and second:
                self.matrices = first, second
                self._run = functools.partial(run_experts, gate_up=first, down=second, gate=gate)
                return
        self.matrices = matrices = DeviceMatrix.of(gate_up, dtype, count), DeviceMatrix.of(down, dtype, count)
        self._run = DeviceExperts(*matrices, gate)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not len(hidden_states):
            return hidden_states
        return self._run(hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)


class DeviceExperts:
    """The first call on a GPU times the ways for every number of tokens, so that no later one has to."""

    def __init__(self, gate_up: DeviceMatrix, down: DeviceMatrix, gate: Gate) -> None:
        self._gate_up, self._down, self._gate = gate_up, down, gate
        self._chosen: list[Run] = []

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        if not self._chosen and can_time(x.device):
            self._chosen = [self._choose(tokens, chosen.shape[1], shares.dtype) for tokens in _TOKEN_COUNTS]
        if not self._chosen:
            return self.in_torch(x, chosen, shares)
        size = min(bisect_left(_TOKEN_COUNTS, len(x)), len(_TOKEN_COUNTS) - 1)
        return self._chosen[size](x.to(self._down.dtype), chosen, shares)

    def _choose(self, tokens: int, top_k: int, share_type: torch.dtype) -> Run:
        gate_up, down, device = self._gate_up, self._down, self._down.codes.device
        ways: dict[Hashable, Run] = {"torch": self.in_torch}
        if triton_gemm(device):
            from .cuda.experts import run_experts, tilings

            for tiling in tilings(tokens * top_k, down):
                ways[tiling] = functools.partial(
                    run_experts, gate_up=gate_up, down=down, gate=self._gate, tiling=tiling
                )

        # Made on demand, as most blocks have a shape that has been timed.
        @functools.cache
        def sample() -> tuple[Tensor, Tensor, Tensor]:
            scores = (1e4 * sample_rows(tokens, down.experts, torch.float32, device)).sin()
            shares, chosen = scores.topk(top_k)
            return sample_rows(tokens, gate_up.in_features, down.dtype, device), chosen, shares.to(share_type)

        trials = {name: functools.partial(lambda way: way(*sample()), way) for name, way in ways.items()}
        return ways[fastest(("experts", gate_up.kind, down.kind, top_k, tokens), device, trials)]

    def in_torch(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Batched GEMMs over tiles of (token, expert) pairs. A tile has one expert, and may be part empty."""
        (tokens, top_k), experts = chosen.shape, self._down.experts
        places, owners, rows = _tiles(chosen.flatten().clamp(0, experts - 1), experts)
        tiles = x.new_zeros(len(owners), rows, x.shape[1])
        tiles.flatten(0, 1).index_copy_(0, places, x[:, None].expand(-1, top_k, -1).flatten(0, 1))
        step = max(1, _COPIED_WEIGHTS // (self._gate_up.in_features * self._gate_up.out_features))
        for part, owner in zip(tiles.split(step), owners.split(step), strict=True):
            inner = self._gate(*_batched_gemm(part, self._gate_up, owner).chunk(2, -1))
            part.copy_(_batched_gemm(inner.to(x.dtype), self._down, owner))
        outputs = tiles.flatten(0, 1).index_select(0, places).view(tokens, top_k, -1)
        return (outputs * shares[..., None]).sum(1).to(x.dtype)


def _tiles(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, int]:
    """Each pair's row among all the tiles, each tile's expert, and the rows of a tile."""
    index = torch.arange(len(chosen), device=chosen.device)
    if len(chosen) <= 2 * experts:
        return index, chosen, 1
    rows = -(-len(chosen) // experts)
    ordered, order = chosen.sort(stable=True)
    before = torch.searchsorted(ordered, ordered)
    # The tiles from `before // rows + expert` on are always enough for an expert.
    places = (before // rows + ordered) * rows + index - before
    owners = chosen.new_zeros(2 * experts).scatter_(0, places // rows, ordered)
    return torch.empty_like(places).scatter_(0, order, places), owners, rows


def _batched_gemm(tiles: Tensor, matrix: DeviceMatrix, owners: Tensor) -> Tensor:
    outputs = matrix.out_features
    weights = matrix.unpack(
        (owners[:, None] * outputs + torch.arange(outputs, device=owners.device)).flatten()
    )
    out = tiles @ weights.dense(tiles.dtype).unflatten(0, (-1, outputs)).mT
    return out if weights.bias is None else out + weights.bias.view(-1, 1, outputs).to(out.dtype)


class InputScaledMoe(nn.Module):
    """Llama 4's kind of block: the router scores every expert, and a score scales that expert's input."""

    def __init__(self, block: Any, experts: nn.Module) -> None:
        super().__init__()
        self.router, self.shared_expert, self.experts = block.router, block.shared_expert, experts
        self.top_k = block.top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        all_scores, logits = self.router(x)
        scores, chosen = (each.reshape(-1, 1) for each in all_scores.topk(self.top_k))
        inputs = x[:, None].expand(-1, self.top_k, -1).flatten(0, 1) * scores
        routed = self.experts(inputs, chosen, torch.ones_like(scores))
        return self.shared_expert(x) + routed.unflatten(0, (-1, self.top_k)).sum(1), logits
