"""What the loading pipeline is given. Importing it does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..settings import Settings

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ModelSpec:
    """A model whose files are on disk, and how it is to be loaded."""

    folder: Path
    settings: Settings
    device: "torch.device"
    dtype: "torch.dtype"
    # The folders of the adapters that are known at start-up, by name.
    adapters: dict[str, Path]
