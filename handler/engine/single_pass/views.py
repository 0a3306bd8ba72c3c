"""Views of a model: the same weights and code with some modules swapped, while the model stays as it is."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ...transformers_internals import hook_like


class StandIn(nn.Module):
    """It has a module's attributes, and runs `run(module, ...)` in its place."""

    def __init__(self, module: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.original, self._run = module, run

    def __getattr__(self, name: str) -> Any:
        original = self._modules.get("original")
        return original if name == "original" and original is not None else getattr(original, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.original, *args, **kwargs)


def view_of(module: nn.Module, swaps: Mapping[nn.Module, nn.Module | None]) -> Any:
    """Only the modules on the way to a swap are copied, and those shallowly."""
    if module in swaps:
        return swaps[module]
    children = {
        name: None if child is None else view_of(child, swaps) for name, child in module._modules.items()
    }
    if all(children[name] is child for name, child in module._modules.items()):
        return module
    view = copy.copy(module)
    view._modules = children
    hook_like(module, view)
    return view
