"""Views of a model: the same weights and code with some modules swapped, while the model stays as it is."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ...torch_internals import children_of, with_children
from ...transformers_internals import hook_like


class StandIn(nn.Module):
    """It has a module's attributes, and runs `run(module, ...)` in its place."""

    def __init__(self, module: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.original, self._run = module, run

    def __getattr__(self, name: str) -> Any:
        original = super().__getattr__("original")
        return original if name == "original" else getattr(original, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.original, *args, **kwargs)


def view_of(module: nn.Module, swaps: Mapping[nn.Module, nn.Module | None]) -> Any:
    """Only the modules on the way to a swap are copied, and those shallowly."""
    if module in swaps:
        return swaps[module]
    changed = {
        name: own for name, child in children_of(module) if (own := view_of(child, swaps)) is not child
    }
    if not changed:
        return module
    view = with_children(module, changed)
    hook_like(module, view)
    return view
