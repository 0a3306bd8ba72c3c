"""The fast parts that stand in for an encoder's layers on a CPU."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ...adapters.bank import Adapter
from ...kernels.cpu import operations
from ...models.parts.context import ForwardContext
from ...models.parts.encoder_layer import Attend, EncoderLayer
from ...models.parts.projection import Projections
from ...models.parts.trace import Tracer


class FusedLayers:
    """All of the given layers, or none of them if one is of another kind."""

    def __init__(
        self, model: Any, layers: Sequence[nn.Module], forward: Callable[[Attend], object], attend: Attend
    ) -> None:
        """`forward` runs the plain `model` on one short text, with the attention that it is given."""
        tracer = Tracer()
        trace = tracer.run(model, lambda: forward(lambda *qkv: tracer.attend(None, *qkv[:3], scaling=qkv[3])))
        calls = [call for call in trace.walk() if call.module in layers]
        self._context, self._dtype = ForwardContext(operations), model.dtype
        projections = Projections(self._context, trace.input.shape[1], model.dtype, adapter_slots=0)
        found = [EncoderLayer.find(call, self._context, projections, attend) for call in calls]
        parts = [part for part in found if part] if all(found) and len(found) == len(layers) else []
        self.parts = {part.module: part for part in parts}
        self._last = parts[-1] if parts else None
        self._bypassed = {module for part in parts for module in part.bypassed}
        # Whether they run the batch that has begun.
        self.active = True

    def suit(self, adapter: Adapter | None) -> bool:
        """An adapter's hooks run on the linear layers. One that changes a norm needs the plain layers."""
        return adapter is None or self._bypassed.isdisjoint(adapter.edits)

    def begin(self, adapters: Iterable[Adapter | None]) -> None:
        distinct = {adapter for adapter in adapters if adapter}
        self._context.hooked = frozenset(module for adapter in distinct for module in adapter.edits)
        self.active = all(map(self.suit, distinct))

    def run(self, layer: nn.Module, states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return layer(states, *args, **kwargs)
        part = self.parts[layer]
        out = part.forward(states)
        return out.to(self._dtype) if part is self._last else out
