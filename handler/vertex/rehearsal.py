"""Runs the server's own start-up checks on a model that has its real shapes and no weights."""

import tempfile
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
from ..tasks.base import ModelSpec
from ..tasks.pipelines.preprocessors import load_preprocessors
from ..tasks.seq2seq.languages import Languages


def rehearse(settings: Settings, task: str, model: Source) -> Json:
    """Raise what the container would, or return the options that a request to this model must have."""
    # A model's own code is trusted to run in the container, which does not mean on this machine.
    if not describe(task).auto_class or settings.trust_remote_code:
        return {}
    adapters = {name: settings.fetcher().model(uri) for name, uri in settings.named_adapters.items()}
    with tempfile.TemporaryDirectory() as folder:
        for name in model.files:
            if "/" not in name and not is_weights(name):
                Path(folder, name).write_bytes(model.read(name))
        spec = ModelSpec(Path(folder), settings, torch.device("cpu"), torch.float32, adapters)
        try:
            return _check(spec, task, model)
        except MarulaError as error:
            raise type(error)(str(error).replace(folder, model.uri)) from error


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
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    filled = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
                    tensors[name] = (
                        torch.nn.Parameter(filled, False) if tensors is module._parameters else filled
                    )
    return model
