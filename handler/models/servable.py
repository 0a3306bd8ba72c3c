"""Whether a model can be served, from its configs and headers alone. It imports no torch.

`serve`, `inspect`, `pack` and `deploy` all ask here, so they refuse the same models in the same words.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from ..adapters.config import parse_adapter_config
from ..descriptions import EMBEDDING, TaskDescription, describe
from ..errors import ModelError, UsageError
from ..registry import QUANTIZATION_MODES
from ..settings import DEFAULT_ADAPTER, Settings
from ..storage import FolderSource, Source
from ..weights import known
from ..weights.checks import check_source
from ..weights.configs import (
    ADAPTER_CONFIG,
    CONFIG,
    PIPELINE_CONFIG,
    PREPROCESSOR_CONFIGS,
    Config,
    model_config,
    quantization_to_use,
    source_config,
    stored_quantization,
)
from ..weights.formats import (
    refuse_undescribed_scales,
    require_adapter,
    require_whole_model,
    stored_tensor_names,
)
from ..weights.kind import HEAD_ADAPTER_TYPES, architecture_of, detect_task, has_foreign_head
from ..weights.sentence_modules import read_embedder
from ..weights.sets import weight_sets
from .spec import ModelSpec

_TOKENIZER_FILE = re.compile(r"[^/]*(tokenizer|vocab|tekken)[^/]*|[^/]*\.(model|spm|tiktoken)", re.IGNORECASE)
# A pretrained base may have these too.
_SHARED_WITH_PRETRAINING = ("pooler", "head")


def check_spec(spec: ModelSpec) -> TaskDescription:
    adapters = {name: FolderSource(folder) for name, folder in spec.adapters.items()}
    return check_servable(spec.settings, FolderSource(spec.folder), adapters)


def check_servable(settings: Settings, model: Source, adapters: Mapping[str, Source]) -> TaskDescription:
    """The task that the settings or the files call for, or a refusal. No weights are downloaded."""
    chosen = describe(settings.task_name) if settings.task_name else None
    if chosen and not chosen.layouts:
        # Only the package that adds it knows which files it reads.
        return chosen
    check_source(model)
    task = chosen or describe(detect_task(model, adapters.get(DEFAULT_ADAPTER)))
    config = model_config(model)
    if not config:
        detect_task(model)
    is_pipeline = PIPELINE_CONFIG in model.files
    if task.layouts and is_pipeline != ("pipeline" in task.layouts):
        raise _cannot_do(model, config, task)
    if is_pipeline:
        for folder in {each.folder for each in weight_sets(model)}:
            refuse_undescribed_scales(model, folder)
    elif task.auto_class:
        _check_model(settings, model, config, task, bool(adapters or settings.adapter_root))
        for source in adapters.values():
            _check_adapter(source, task)
    if task is EMBEDDING:
        for source in (model, *adapters.values()):
            read_embedder(source)
    return task


def check_adapter_task(adapter_config: Config, place: object, task: TaskDescription) -> None:
    """Its head may fit another task's model, and still mean nothing there."""
    trained_for = adapter_config.get("task_type")
    if trained_for in HEAD_ADAPTER_TYPES and trained_for != task.adapter_type:
        raise ModelError(f"the adapter in {place} was trained for {trained_for}, and not for {task.name}")


def _check_model(
    settings: Settings, model: Source, config: Config, task: TaskDescription, has_adapters: bool
) -> None:
    require_whole_model(model, config)
    tensors = stored_tensor_names(model)
    own_code = config["auto_map"] if isinstance(config.get("auto_map"), dict) else {}
    if not (own_code and settings.trust_remote_code):
        _check_class(model, config, task, bool(own_code))
        refuse_undescribed_scales(model)
    stored = stored_quantization(model)
    mode = quantization_to_use(settings.quantization, stored)
    if stored and mode not in QUANTIZATION_MODES.names() and not known.knows_quantization(str(mode)):
        raise ModelError(f"{model.uri} is quantized with {mode}, which no installed package reads")
    if not has_adapters:
        refuse_foreign_head(config, model.uri, task)
        _require_head(model, tensors, task)
    if task.media and set(PREPROCESSOR_CONFIGS).isdisjoint(model.files):
        raise ModelError(
            f"{model.uri} has no {PREPROCESSOR_CONFIGS[0]}. Add it with processor.save_pretrained(folder)."
        )
    if "tokenizer" in task.preprocessors and not any(map(_TOKENIZER_FILE.fullmatch, model.files)):
        raise ModelError(
            f"{model.uri} holds no tokenizer. Add its files with tokenizer.save_pretrained(folder)."
        )


def _check_class(model: Source, config: Config, task: TaskDescription, has_own_code: bool) -> None:
    model_type = str(config.get("model_type") or "")
    is_known = bool(model_type) and known.knows_model_type(model_type)
    classes = filter(None, (task.auto_class, task.image_text_class, task.encoder_class))
    if is_known and any(known.has_class(each, model_type) for each in classes):
        return
    if has_own_code:
        raise ModelError(
            f"{model.uri} needs the Python code that comes with it. "
            "If you trust that code, set TRUST_REMOTE_CODE=true."
        )
    if not model_type:
        raise ModelError(f"{CONFIG} in {model.uri} has no model_type; save the model with save_pretrained")
    if not is_known:
        raise ModelError(
            f"the installed transformers does not know the model_type {model_type!r} of {model.uri}. "
            "If the model is new, upgrade transformers."
        )
    raise _cannot_do(model, config, task)


def refuse_foreign_head(config: Config, place: object, task: TaskDescription) -> None:
    if has_foreign_head(task, architecture := architecture_of(config)):
        raise ModelError(
            f"{place} is a {architecture}: its head was trained for another task than {task.name}"
        )


def _require_head(model: Source, tensors: list[str], task: TaskDescription) -> None:
    heads = set(task.head_modules).difference(_SHARED_WITH_PRETRAINING)
    if heads and tensors and all(heads.isdisjoint(name.split(".")) for name in tensors):
        raise ModelError(
            f"{model.uri} has no trained classification head. "
            "Serve a fine-tuned model, or add an adapter that was saved with its head."
        )


def _check_adapter(source: Source, task: TaskDescription) -> None:
    require_adapter(source)
    check_source(source)
    values = source_config(source, ADAPTER_CONFIG)
    check_adapter_task(values, source.uri, task)
    parse_adapter_config(values, f"{source.uri}/{ADAPTER_CONFIG}").check_supported(Path(source.uri))


def _cannot_do(model: Source, config: Config, task: TaskDescription) -> UsageError:
    kind = architecture_of(config) or f"{config.get('model_type')} model"
    return UsageError(
        f"{model.uri} is a {kind}, which cannot do {task.name}; leave --task out, or name another"
    )
