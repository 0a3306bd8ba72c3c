"""The activation functions that sentence-transformers names in its configs."""

import inspect
from pathlib import Path

from torch import nn

from ..errors import ModelError


def activation_named(name: object, place: Path) -> nn.Module:
    """A class of torch.nn that has no weights. Nothing is imported by a name from a file."""
    kind = getattr(nn, str(name).rpartition(".")[2], None) if str(name).startswith("torch.nn.") else None
    if kind is nn.Identity or (inspect.isclass(kind) and kind.__module__ == nn.Tanh.__module__):
        try:
            module: nn.Module = kind()
            if not module.state_dict():
                return module.eval()
        except TypeError:
            pass
    raise ModelError(f"{place} names the activation {name!r:.100}, which is not a plain one of torch.nn")
