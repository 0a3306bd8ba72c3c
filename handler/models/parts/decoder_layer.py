"""The pre-norm decoder layer, with each residual sum fused into the norm that follows it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from .attention import FusedAttention
from .base import Part
from .context import ForwardContext
from .norm import RmsNorm
from .recurrent import Recurrent
from .trace import ModuleCall, identical


@dataclass(frozen=True)
class _Sublayer:
    """`residual += scale * output_norm(function(input_norm(residual)))`"""

    input_norm: RmsNorm
    function: Callable[[Tensor], Tensor]
    output_norm: RmsNorm | None

    def update(self, normed: Tensor) -> Tensor:
        out = self.function(normed)
        return self.output_norm.run(out) if self.output_norm else out


class DecoderLayer(Part):
    def __init__(
        self, call: ModuleCall, context: ForwardContext, mixer: _Sublayer, mlp: _Sublayer, scale: float
    ) -> None:
        super().__init__(call, context)
        self._mixer, self._mlp, self._scale = mixer, mlp, scale
        self._next_norm: RmsNorm | None = None
        # Past the last layer's attention, only the logit rows matter.
        self.is_last = False

    @classmethod
    def find(cls, call: ModuleCall, context: ForwardContext, parts: dict[Any, Part]) -> Self | None:
        scales = set(call.constants) or {1.0}
        arithmetic = ["add", "add"] + ["mul", "mul"] * bool(call.constants)
        if sorted(call.operations) != arithmetic or len(scales) > 1 or not isinstance(call.result, Tensor):
            return None
        if len(call.children) not in (4, 6):
            return None
        half, scale = len(call.children) // 2, scales.pop()
        mixing, feeding = call.children[:half], call.children[half:]
        if not isinstance(parts.get(mixing[1].module), FusedAttention | Recurrent):
            return None
        mixer = _sublayer(mixing, call.input, feeding[0].input, scale, parts)
        mlp = _sublayer(feeding, feeding[0].input, call.output, scale, parts)
        if not (mixer and mlp and feeding[1].tensor_arguments == 1):
            return None
        layer = cls(call, context, mixer, mlp, scale)
        for part in filter(None, (parts.get(child.module) for child in call.children)):
            layer.bypassed |= part.bypassed
        return layer

    def hand_over_to(self, following: Self) -> None:
        self._next_norm = following._mixer.input_norm
        self.bypassed.add(self._next_norm.module)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        context, handover = self.context, self.context.handover
        if handover and handover[0] is hidden_states:
            _, residual, normed = handover
        else:
            # The residual stream is updated in place, and the model may still need what it passed.
            residual = hidden_states[0].clone()
            hidden_states, normed = residual[None], self._mixer.input_norm.run(residual)
        update = self._mixer.update(normed)
        if self.is_last and not context.hooked:
            residual, update = context.narrow(residual, update)
            hidden_states = residual[None]
        update = self._mlp.update(self._add_and_norm(residual, update, self._mlp.input_norm))
        if self._next_norm:
            context.handover = hidden_states, residual, self._add_and_norm(residual, update, self._next_norm)
        else:
            context.handover = None
            residual.add_(update, alpha=self._scale)
        return hidden_states

    def run(self, rows: Tensor) -> Tensor:
        return self.forward(rows[None])[0]

    def _add_and_norm(self, residual: Tensor, update: Tensor, norm: RmsNorm) -> Tensor:
        return self.context.kernels.fused_add_rms_norm(residual, update, norm.weight, norm.eps, self._scale)


def _sublayer(
    calls: list[ModuleCall], before: Tensor, after: Tensor, scale: float, parts: dict[Any, Part]
) -> _Sublayer | None:
    norms = [parts.get(call.module) for call in calls[::2]]
    rms_norms = [norm for norm in norms if isinstance(norm, RmsNorm)]
    inputs = [before, *(call.output for call in calls[:-1])]
    if len(rms_norms) < len(norms) or not all(map(identical, inputs, (call.input for call in calls))):
        return None
    update = calls[-1].output
    if update.numel() != before.numel() or not identical(before + scale * update.view_as(before), after):
        return None
    part = parts.get(calls[1].module)
    function = part.run if part else _on_rows(calls[1].module)
    return _Sublayer(rms_norms[0], function, rms_norms[1] if len(rms_norms) > 1 else None)


def _on_rows(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """A module as transformers wrote it, such as a router with its experts."""

    def run(rows: Tensor) -> Tensor:
        out = module(rows[None])
        first: Tensor = out[0] if isinstance(out, tuple) else out
        return first.reshape(rows.shape).to(rows.dtype).contiguous()

    return run
