"""Which task a model is for, by what the tasks' descriptions say of their models' files."""

import re
from collections.abc import Collection

from ..descriptions import BUILT_IN, TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION, Layout, TaskDescription
from ..errors import ModelError
from ..storage import Source, remedies
from .configs import ADAPTER_CONFIG, CONFIG, PIPELINE_CONFIG, Config, model_config, source_config

# The names that transformers gives to the head of a sequence classifier.
_HEADS = ("classifier", "score", "classification_head")
# PEFT's task types and transformers' classes with a head that is of use to one task alone.
HEAD_ADAPTER_TYPES = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_HEAD_CLASS = re.compile(
    r"For((Sequence|Token|Image|Audio|Video)Classification|MultipleChoice|QuestionAnswering)"
)
# Settings that only encoders of sound have.
_SOUND = ("num_mel_bins", "input_feat_per_channel")


def detect_task(model: Source, adapter: Source | None = None) -> str:
    """Read the task from the files of the model and its default adapter, never from a name."""
    config = model_config(model)
    if not config and (remedy := remedies.folders_inside(model)):
        raise ModelError(f"{model.uri} holds no model weights at its top level. {remedy}")
    if adapter is None:
        return task_of(model.uri, config, {}, model.files)
    return task_of(model.uri, config, source_config(adapter, ADAPTER_CONFIG), {*model.files, *adapter.files})


def is_pipeline(config: Config) -> bool:
    return "Pipeline" in str(config.get("_class_name"))


def architecture_of(config: Config) -> str | None:
    match config:
        case {"architectures": [str(name), *_]} | {"_class_name": str(name)}:
            return name
    return None


def is_encoder_decoder(config: Config) -> bool:
    return bool(config.get("is_encoder_decoder", "num_decoder_layers" in config))


def layout_of(config: Config) -> Layout:
    if is_pipeline(config):
        return "pipeline"
    if not is_encoder_decoder(config):
        return "image encoder" if "num_channels" in config and "vocab_size" not in config else "one stack"
    if config.get("model_type") == "speech-encoder-decoder" or any(key in config for key in _SOUND):
        return "speech encoder-decoder"
    sees = config.get("model_type") == "vision-encoder-decoder" or "vision_config" in config
    return "vision encoder-decoder" if sees else "encoder-decoder"


def has_foreign_head(task: TaskDescription, architecture: str | None) -> bool:
    """A tagger's head has the name and the shape of a classifier's, so only its class tells them apart."""
    return bool(_HEAD_CLASS.search(architecture or "")) and not _is_own_class(task, architecture)


def task_of(name: str, config: Config, adapter_config: Config, files: Collection[str] = ()) -> str:
    """`config` is the model's model_index.json if it has one, and else its config.json."""
    if not config:
        raise ModelError(f"{name} has no {CONFIG} or {PIPELINE_CONFIG}; give the folder that holds one")
    architecture, layout = architecture_of(config), layout_of(config)
    served = f"Marula serves {', '.join(BUILT_IN)}"
    remedy = f"{served}; if it does one of these, name it with --task"
    if layout == "pipeline" and not any(part.startswith("text_encoder") for part in config):
        raise ModelError(f"{name} is a {architecture}, which takes no prompt. {remedy}")
    adapter_type = adapter_config.get("task_type")
    if adapter_type not in HEAD_ADAPTER_TYPES and _saves_head(adapter_config):
        is_tagger = _is_own_class(TOKEN_CLASSIFICATION, architecture)
        adapter_type = (TOKEN_CLASSIFICATION if is_tagger else TEXT_CLASSIFICATION).adapter_type

    tasks = [each for each in BUILT_IN.values() if each.layouts is None or layout in each.layouts]
    by_adapter = [each for each in tasks if adapter_type and each.adapter_type == adapter_type]
    if adapter_type in HEAD_ADAPTER_TYPES and layout != "pipeline":
        if not by_adapter:
            raise ModelError(f"the adapter of {name} was trained for {adapter_type}. {served}")
        return by_adapter[0].name
    own_code = config["auto_map"] if isinstance(config.get("auto_map"), dict) else {}
    for each in (
        *(each for each in tasks if each.marker in files and not has_foreign_head(each, architecture)),
        *(each for each in tasks if _is_own_class(each, architecture)),
        *(each for each in tasks if each.auto_class in own_code and not each.head_modules),
        *by_adapter,
    ):
        return each.name
    if _HEAD_CLASS.search(architecture or ""):
        remedy = f"{served}, and its head was trained for none of these"
    raise ModelError(f"{name} is a {architecture or config.get('model_type')}. {remedy}")


def _is_own_class(task: TaskDescription, architecture: str | None) -> bool:
    return task.architectures is not None and bool(re.search(f"({task.architectures})$", architecture or ""))


def _saves_head(adapter_config: Config) -> bool:
    modules = adapter_config.get("modules_to_save")
    return isinstance(modules, list) and any(str(name).rpartition(".")[2] in _HEADS for name in modules)
