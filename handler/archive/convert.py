"""Turns .bin and .pt weights into safetensors. Only tensors are unpickled, so no code in them runs."""

import tempfile
import zipfile
from pathlib import Path

from ..errors import ModelError


def convert(scratch: Path, root: Path, names: list[str]) -> Path:
    """A new folder in `scratch` that holds each named file of `root` in safetensors form."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _convert_file(root / name, folder / name)
    return folder


def _convert_file(path: Path, target: Path) -> None:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        # torch's own message advises loading it unsafely.
        raise ModelError(
            f"{path} is damaged, or holds Python objects besides tensors ({type(error).__name__}). "
            "Save the model's state_dict() alone, or use save_pretrained."
        ) from None
    # Training loops wrap the weights together with the optimizer and the step.
    for key in ("state_dict", "model_state_dict", "model", "module"):
        if isinstance(saved, dict) and isinstance(saved.get(key), dict):
            saved = saved[key]
    if not (isinstance(saved, dict) and saved):
        raise ModelError(f"{path} holds no state_dict; save the model's state_dict() or use save_pretrained")
    tensors, storages = {}, set()
    for name, tensor in saved.items():
        if not (
            isinstance(name, str) and isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        ):
            raise ModelError(f"{name!r} in {path} is not a dense tensor, so safetensors cannot hold it")
        # Tied weights are stored under each name. Only the model's class knows which one it loads.
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.detach().clone() if storage in storages else tensor.detach()).contiguous()
        storages.add(storage)
    try:
        save_file(tensors, target, metadata={"format": "pt"})
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot convert {path} to safetensors: {error}") from None
