"""Runs the server's own start-up checks on a model that has its real shapes and no weights."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from ..adapters.bank import AdapterBank
from ..adapters.config import adapter_to_merge
from ..descriptions import SEQ2SEQ, describe
from ..errors import MarulaError
from ..messages import Json
from ..models.dry_run import dry_run
from ..models.files import load_config
from ..quantization.base import choose_mode, stored_config
from ..settings import DEFAULT_ADAPTER, Settings
from ..storage import Source
from ..storage.selection import is_weights
from ..weights.configs import CONFIG, source_config
from .base import ModelSpec
from .pipelines.preprocessors import load_preprocessors
from .seq2seq.languages import Languages


def rehearse(settings: Settings, task: str, model: Source, adapters: Mapping[str, Source]) -> Json:
    """Raise what the server would, or return the options that a request to this model must have."""
    sources = [model, *adapters.values()]
    # A model's own code is trusted to run on the server, which does not mean on this machine.
    if not describe(task).auto_class or (settings.trust_remote_code and any(map(_has_code, sources))):
        return {}
    settings = settings.model_copy(update={"trust_remote_code": False})
    with tempfile.TemporaryDirectory() as scratch:
        folders = [_copy(each, Path(scratch, f"{n}.files")) for n, each in enumerate(sources)]
        named = dict(zip(adapters, folders[1:], strict=True))
        spec = ModelSpec(folders[0], settings, torch.device("cpu"), torch.float32, named)
        try:
            return _check(spec, task, model)
        except MarulaError as error:
            message = str(error)
            for folder, source in zip(folders, sources, strict=True):
                message = message.replace(str(folder), source.uri)
            raise type(error)(message) from error


def _has_code(source: Source) -> bool:
    return any("auto_map" in source_config(source, name) for name in (CONFIG, "tokenizer_config.json"))


def _copy(source: Source, folder: Path) -> Path:
    """All at its top level but a model's weights."""
    folder.mkdir()
    for name in source.files:
        if "/" not in name and (name.startswith("adapter_model.") or not is_weights(name)):
            (folder / name).write_bytes(source.read(name))
    return folder


def _check(spec: ModelSpec, task: str, model: Source) -> Json:
    config = load_config(spec)
    choose_mode(spec.settings.quantization, stored_config(config), spec.dtype)
    preprocessors = load_preprocessors(describe(task), spec.folder, spec)
    if default := spec.adapters.get(DEFAULT_ADAPTER):
        preprocessors = load_preprocessors(describe(task), default, spec, preprocessors)
    hollow = _hollow_model(dry_run(describe(task), config, model), config)
    if not adapter_to_merge(spec.settings, spec.adapters):
        for name, folder in spec.adapters.items():
            AdapterBank(hollow).load(name, folder)
    tokenizer = preprocessors.get("tokenizer")
    languages = Languages(tokenizer, transformers.GenerationConfig()).names if task == SEQ2SEQ.name else []
    return {"target_lang": languages[0]} if languages else {}


def _hollow_model(auto_class: Any, config: Any) -> Any:
    """Each tensor is a view of one number: it takes no memory, yet unlike a meta tensor it can be read."""
    with torch.device("meta"):
        model = auto_class.from_config(config, dtype=torch.float32)
    own = {"recurse": False, "remove_duplicate": False}
    for module in model.modules():
        for name, tensor in [*module.named_parameters(**own), *module.named_buffers(**own)]:
            filled = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            setattr(module, name, torch.nn.Parameter(filled, False) if is_parameter else filled)
    return model
