"""The activation functions that sentence-transformers names in its configs."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import ModelError


def activation_named(name: object, place: Path) -> nn.Module:
    """A class of torch.nn that has no weights. Nothing is imported by a name from a file."""
    path = str(name)
    kind: Any = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
    if kind is nn.Identity or getattr(kind, "__module__", None) == nn.Tanh.__module__:
        # Some need arguments.
        with suppress(TypeError):
            module: nn.Module = kind()
            if not module.state_dict():
                return module.eval()
    raise ModelError(f"{place} names the activation {name!r:.100}, which is not a plain one of torch.nn")
