"""What every part has, and what it is built from."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from .context import ForwardContext
from .trace import ModuleCall


class Part(ABC):
    """Does a module's work on [row, width] tensors, in place of its `forward`."""

    def __init__(self, call: ModuleCall, context: ForwardContext) -> None:
        self.module, self.context = call.module, context
        # The modules whose weights it reads without calling them. An adapter's hooks on those would not run.
        self.bypassed: set[nn.Module] = set()
        # Attention modules also return their weights, which nothing reads.
        self._extras = (None,) * (len(call.result) - 1) if isinstance(call.result, tuple) else None

    @abstractmethod
    def run(self, rows: Tensor) -> Tensor: ...

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        out = self.run(hidden_states.reshape(-1, hidden_states.shape[-1]).contiguous())
        out = out.view(*hidden_states.shape[:-1], -1)
        return out if self._extras is None else (out, *self._extras)


def replaced(owner: Any, name: str, value: Any) -> ExitStack:
    """Set an attribute until the stack is closed. A generator would also undo it when it is collected."""
    undo = ExitStack()
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
    return undo
