"""Layers that keep a state of fixed size in place of a KV cache: gated delta nets and short convolutions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...kernels import portable, portable_recurrent
from ...kernels.backends import recurrent_backend
from ...kernels.recurrent import ConvLayer, DeltaRuleLayer, RecurrentBackend, StateBatch
from .base import Part
from .context import ForwardContext
from .projection import Projections
from .trace import ModuleCall


class Recurrent(Part):
    """It always runs, as the module's own `forward` would mix the sequences of an unpadded batch."""

    def __init__(
        self, call: ModuleCall, context: ForwardContext, projections: Projections, silu: bool
    ) -> None:
        super().__init__(call, context)
        *inputs, output = filter(projections.fits, call.children)
        self._input, self._output = projections.of(*inputs), projections.of(output)
        self.device = self._input.device
        self._kernels: RecurrentBackend = (
            portable_recurrent if context.kernels is portable else recurrent_backend(self.device)
        )
        self._conv: Any = next(each for each in call.module.children() if isinstance(each, nn.Conv1d))
        dtype = call.input.dtype
        self._conv_layer = ConvLayer(**_conv_weights(self._conv), silu=silu, dtype=dtype, device=self.device)
        self.state_layers: list[Any] = [self._conv_layer]

    def _convolve(self, rows: Tensor) -> Tensor:
        def kernel(layer: ConvLayer, states: StateBatch) -> Tensor:
            return self._kernels.causal_conv1d(rows, layer, states)

        return self._for_each_adapter(kernel, self._conv_layer, self._conv, _conv_weights)

    def _for_each_adapter(
        self,
        kernel: Callable[[Any, StateBatch], Tensor],
        layer: Any,
        module: nn.Module,
        weights_of: Callable[[Any], dict[str, Any]],
    ) -> Tensor:
        """One call, unless adapters bring their own copies of `module`."""
        states = self.context.steps[self.device].states
        if module not in self.context.hooked:
            return kernel(layer, states)
        pieces, first = [], 0
        for adapter, rows in self.context.route:
            own = layer
            if adapter and module in adapter.edits:
                replacement: Any = adapter.edits[module].replacement
                own = replace(layer, **weights_of(replacement.__self__))
                own.state = layer.state
            runs = states.runs[(states.runs[:, 0] >= first) & (states.runs[:, 0] < first + rows)]
            pieces.append(kernel(own, replace(states, runs=runs))[first : first + rows])
            first += rows
        return torch.cat(pieces)


def _conv_weights(conv: Any) -> dict[str, Any]:
    return {"weight": conv.weight[:, 0], "bias": conv.bias}


def _norm_weights(norm: Any) -> dict[str, Any]:
    return {"norm_weight": norm.weight}


def _has_one_depthwise_conv(module: nn.Module) -> bool:
    convs = [each for each in module.children() if isinstance(each, nn.Conv1d)]
    return len(convs) == 1 and convs[0].groups == convs[0].out_channels and convs[0].dilation == (1,)


class ShortConv(Recurrent):
    """A convolution between two gates, as in LFM2."""

    @classmethod
    def find(cls, call: ModuleCall, context: ForwardContext, projections: Projections) -> Self | None:
        linears = [child for child in call.children if projections.fits(child)]
        if len(linears) != 2 or not _has_one_depthwise_conv(call.module) or call.constants:
            return None
        fits = linears[0].output.shape[-1] == 3 * linears[1].input.shape[-1]
        return cls(call, context, projections, silu=False) if fits else None

    def run(self, rows: Tensor) -> Tensor:
        before, after, x = self._input(rows).chunk(3, 1)
        return self._output(self._convolve(before * x).mul_(after))


class GatedDeltaNet(Recurrent):
    """Linear attention by the gated delta rule, as in Qwen3-Next and Qwen3.5."""

    def __init__(self, call: ModuleCall, context: ForwardContext, projections: Projections) -> None:
        super().__init__(call, context, projections, silu=True)
        module: Any = call.module
        self._norm, heads = module.norm, module.num_v_heads
        self._layer = DeltaRuleLayer(
            key_heads=module.num_k_heads,
            value_heads=heads,
            key_dim=module.head_k_dim,
            value_dim=module.head_v_dim,
            a_log=module.A_log,
            dt_bias=module.dt_bias,
            eps=module.norm.variance_epsilon,
            device=self.device,
            **_norm_weights(module.norm),
        )
        self.state_layers.append(self._layer)
        self._widths = [self._conv.out_channels, heads * module.head_v_dim, heads, heads]
        self._order = None
        # Qwen3-Next lists its projections' outputs head by head.
        if reorder := getattr(module, "fix_query_key_value_ordering", None):
            columns = torch.arange(sum(self._widths), device=self.device).view(1, 1, -1)
            self._order = torch.cat(
                [each.flatten() for each in reorder(*columns.split(self._input.widths, 2))]
            )

    @classmethod
    def find(cls, call: ModuleCall, context: ForwardContext, projections: Projections) -> Self | None:
        module: Any = call.module
        names = ("A_log", "dt_bias", "norm", "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim")
        if not (all(hasattr(module, name) for name in names) and _has_one_depthwise_conv(module)):
            return None
        activations = {getattr(each, "activation", "silu") for each in (module, module.norm)}
        return cls(call, context, projections) if activations <= {"silu", "swish"} else None

    def run(self, rows: Tensor) -> Tensor:
        projected = self._input(rows)
        if self._order is not None:
            projected = projected.index_select(1, self._order)
        qkv, z, b, a = projected.split(self._widths, 1)
        qkv = self._convolve(qkv)

        def kernel(layer: DeltaRuleLayer, states: StateBatch) -> Tensor:
            return self._kernels.gated_delta_rule(qkv, z, b, a, layer, states)

        return self._output(self._for_each_adapter(kernel, self._layer, self._norm, _norm_weights))
