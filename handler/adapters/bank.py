"""The adapters of one model, applied through forward hooks to the rows that ask for them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from ..errors import ModelError
from .adapter import Adapter, LowRank
from .base_model import BaseModel
from .building import build_adapter
from .config import read_adapter_config
from .layouts import for_this_class
from .merging import MergedAdapter
from .tensors import read_tensors, sort_tensors

__all__ = ["Adapter", "AdapterBank", "LowRank"]

Run = tuple[Adapter | None, int]


class AdapterBank:
    """It never replaces a module or changes a weight. Outside `route`, the model is the base model."""

    def __init__(self, model: Any, merged: MergedAdapter | None = None) -> None:
        self._base, self._merged = BaseModel(model), merged
        self._adapters: dict[str, Adapter] = {}
        self._hooks: dict[nn.Module, list[RemovableHandle]] = {}
        self._runs: list[Run] = []
        # What `_clamp_ids` leaves for the `_edit_output` of the same call.
        self._unclamped_ids: dict[nn.Module, Tensor] = {}

    def __getitem__(self, name: str) -> Adapter:
        return self._adapters[name]

    def __contains__(self, name: object) -> bool:
        return name in self._adapters

    def __iter__(self) -> Iterator[Adapter]:
        return iter(self._adapters.values())

    def load(self, name: str, folder: Path) -> Adapter:
        """Load an adapter, in place of any of that name, or raise ModelError and change nothing."""
        adapter = self._read(name, Path(folder))
        self._adapters[name] = adapter
        self._update_hooks()
        return adapter

    def unload(self, name: str) -> None:
        del self._adapters[name]
        self._update_hooks()

    @contextmanager
    def route(self, runs: Iterable[Run]) -> Iterator[None]:
        """Give each run of consecutive rows its adapter. A row is a packed token, or a whole sequence."""
        joined: list[Run] = []
        for adapter, rows in runs:
            if joined and joined[-1][0] is adapter:
                rows += joined.pop()[1]
            if rows:
                joined.append((adapter, rows))
        outer, self._runs = self._runs, joined
        try:
            yield
        finally:
            self._runs = outer

    def _read(self, name: str, folder: Path) -> Adapter:
        if self._merged and self._merged.folder == folder:
            return Adapter(name, folder, supplies=self._merged.supplies)
        config = read_adapter_config(folder)
        config.check_supported(folder)
        if reason := config.reason_to_merge:
            raise ModelError(
                f"the adapter in {folder} uses {reason}, which works only when merged. Serve it as the "
                "default and only adapter on unquantized weights, or use marula export --merge"
            )
        changes, tensors = for_this_class(config, read_tensors(folder), self._base)
        config = config.model_copy(update=changes)
        saved = sort_tensors(tensors, config, self._base.current_name)
        return build_adapter(name, folder, config, saved, self._base)

    def _update_hooks(self) -> None:
        touched = {module for adapter in self for module in adapter.edits}
        for module in self._hooks.keys() - touched:
            for handle in self._hooks.pop(module):
                handle.remove()
        for module in touched - self._hooks.keys():
            self._hooks[module] = [module.register_forward_hook(self._edit_output, with_kwargs=True)]
            if isinstance(module, nn.Embedding):
                self._hooks[module].append(module.register_forward_pre_hook(self._clamp_ids))

    def _clamp_ids(self, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The base's table runs before the edit does, and would fail on an adapter's added tokens."""
        self._unclamped_ids.pop(module, None)
        resized = any(adapter and adapter.input_size and module in adapter.edits for adapter, _ in self._runs)
        if len(args) != 1 or not resized:
            return None
        self._unclamped_ids[module] = args[0]
        return (args[0].clamp(max=len(module.weight) - 1),)

    def _edit_output(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        edits = [adapter.edits.get(module) if adapter else None for adapter, _ in self._runs]
        if not any(edits):
            return None
        if module in self._unclamped_ids:
            args = (self._unclamped_ids.pop(module),)
        if len(edits) == 1 and edits[0]:
            return edits[0].apply(output, *args, **kwargs)

        x, leading = args[0], output.shape[:-1]
        sizes = [rows for _, rows in self._runs]
        axis = _row_axis(output, sum(sizes))
        if axis is None:
            each, rest = divmod(math.prod(leading), sum(sizes))
            if rest:
                raise ModelError(
                    f"a {type(module).__name__} that does not work row by row cannot mix adapters"
                )
            x, output = x.flatten(0, len(leading) - 1), output.flatten(0, -2)
            axis, sizes = 0, [rows * each for rows in sizes]
        parts = zip(edits, output.split(sizes, axis), x.split(sizes, axis), strict=True)
        pieces = [edit.apply(out, rows, *args[1:], **kwargs) if edit else out for edit, out, rows in parts]
        if any(edit and edit.replacement for edit in edits):
            output = _join(pieces, axis, output.dtype)
        return output.reshape(*leading, -1)


def _row_axis(output: Tensor, rows: int) -> int | None:
    """The axis that has one entry for each row, if there is one."""
    if output.shape[0] != 1:
        return 0 if output.shape[0] == rows and output.ndim > 1 else None
    # Packed tokens. Some models norm them as a [1, heads, tokens, size] view: the widest stride tells which.
    axes = [axis for axis in range(1, output.ndim - 1) if output.shape[axis] == rows]
    return max(axes, key=output.stride, default=None)


def _join(pieces: list[Tensor], axis: int, dtype: torch.dtype) -> Tensor:
    """Heads may differ in width. A token or label that a row's head lacks gets -inf."""
    width = max(piece.shape[-1] for piece in pieces)
    padded = [functional.pad(piece, (0, width - piece.shape[-1]), value=-math.inf) for piece in pieces]
    return torch.cat(padded, axis).to(dtype)
