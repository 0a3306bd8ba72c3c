"""What the parts know of the step that is running."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters.bank import Adapter
from ...kernels.interface import AttentionBatch, AttentionLayer, KernelBackend
from ...kernels.recurrent import StateBatch

# Runs of consecutive rows, each with its adapter.
Route = list[tuple[Adapter | None, int]]


@dataclass
class StepTensors:
    """The rows of one step on one device, with the sequences end to end. Every tensor is int32."""

    tokens: Tensor
    # [axis, row]: what RoPE is given. An image's tokens have a time, a height and a width.
    position_ids: Tensor
    # [row]: the length for which a RoPE that depends on one is scaled.
    rope_lengths: Tensor
    attention: AttentionBatch
    # The same rows, with those of an image attending to all of it. None where that makes no difference.
    image_attention: AttentionBatch | None
    # The same rows, each attending to all of its sequence's source.
    cross_attention: AttentionBatch
    states: StateBatch
    # The rows whose logits are wanted, or None for all.
    logit_rows: Tensor | None
    # [run, (adapter slot, first row, rows)], over all rows and over the logit rows.
    adapter_runs: Tensor
    logit_adapter_runs: Tensor


@dataclass
class ForwardContext:
    """transformers' own forward pass calls the parts, so what they need reaches them through this."""

    kernels: KernelBackend
    steps: dict[torch.device, StepTensors] = field(default_factory=dict)
    # The layers in which the tokens of an image attend to one another both ways.
    bidirectional: set[AttentionLayer] = field(default_factory=set)
    # The highest rank among the step's LoRAs, or 0 if it has none.
    lora_rank: int = 0
    # The modules that the step's adapters change through hooks, and whose rows those are.
    hooked: frozenset[nn.Module] = frozenset()
    route: Route = field(default_factory=list)
    # Whether only the logit rows are left.
    narrowed: bool = False
    # What the model's rotary embeddings have returned, in order.
    rope_outputs: list[Any] = field(default_factory=list)
    # What the layers share that follows from the step's positions, such as cos and sin.
    by_position: dict[object, Tensor] = field(default_factory=dict)
    # The last layer's result, as it returned it, as rows, and normed for the next layer.
    handover: tuple[Tensor, Tensor, Tensor] | None = None

    def begin(self, steps: dict[torch.device, StepTensors], lora_rank: int) -> None:
        self.steps, self.lora_rank, self.narrowed, self.handover = steps, lora_rank, False, None
        self.rope_outputs, self.by_position = [], {}

    def batch_of(self, layer: AttentionLayer) -> AttentionBatch:
        step = self.steps[layer.device]
        return (
            step.image_attention if step.image_attention and layer in self.bidirectional else step.attention
        )

    def narrow(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Keep only the logit rows of these, unless that has been done."""
        rows = None if self.narrowed else self.steps[tensors[0].device].logit_rows
        self.narrowed = True
        return tensors if rows is None else tuple(each.index_select(-2, rows) for each in tensors)
