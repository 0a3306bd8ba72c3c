"""Which task a model is for."""

import re
from pathlib import Path

from ..errors import ModelError
from .configs import ADAPTER_CONFIG, CONFIG, PIPELINE_CONFIG, Config, read_config

# The names that transformers gives to the head of a sequence classifier.
_HEADS = ("classifier", "score", "classification_head")
_ADAPTER_TASKS = {"CAUSAL_LM": "text-generation", "SEQ_2_SEQ_LM": "seq2seq"}
_UNSERVED_ADAPTERS = ("TOKEN_CLS", "QUESTION_ANS")
_WRITES_TEXT = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# Settings that only encoders of sound or pictures have.
_NOT_TEXT_INPUT = ("num_mel_bins", "input_feat_per_channel", "vision_config")
_REMEDY = (
    "Marula serves text-generation, text-classification, seq2seq and text-to-image; "
    "if it does one of these, name it with --task"
)


def detect_task(model: Path, adapter: Path | None = None) -> str:
    """Read the task from the files of the model and its default adapter, never from a name."""
    config = read_config(model / PIPELINE_CONFIG) or read_config(model / CONFIG)
    return task_of(str(model), config, read_config(adapter / ADAPTER_CONFIG) if adapter else {})


def is_pipeline(config: Config) -> bool:
    return "Pipeline" in str(config.get("_class_name"))


def architecture_of(config: Config) -> str | None:
    match config:
        case {"architectures": [str(name), *_]} | {"_class_name": str(name)}:
            return name
    return None


def is_encoder_decoder(config: Config) -> bool:
    return bool(config.get("is_encoder_decoder", "num_decoder_layers" in config))


def task_of(name: str, config: Config, adapter_config: Config) -> str:
    """`config` is the model's model_index.json if it has one, and else its config.json."""
    if not config:
        raise ModelError(f"{name} has no {CONFIG} or {PIPELINE_CONFIG}; give the folder that holds one")
    architecture = architecture_of(config)
    adapter_type = str(adapter_config.get("task_type"))
    if is_pipeline(config):
        if not any(part.startswith("text_encoder") for part in config):
            raise ModelError(f"{name} is a {architecture}, which takes no prompt. {_REMEDY}")
        return "text-to-image"
    if adapter_type in _UNSERVED_ADAPTERS:
        raise ModelError(f"the adapter of {name} was trained for {adapter_type}. {_REMEDY}")
    if adapter_type == "SEQ_CLS" or _saves_head(adapter_config):
        return "text-classification"
    if architecture and architecture.endswith("ForSequenceClassification"):
        return "text-classification"
    task = _text_task(config, architecture) or _ADAPTER_TASKS.get(adapter_type)
    if task is None or (task == "seq2seq" and not _reads_text(config)):
        raise ModelError(f"{name} is a {architecture or config.get('model_type')}. {_REMEDY}")
    return task


def _saves_head(adapter_config: Config) -> bool:
    modules = adapter_config.get("modules_to_save")
    return isinstance(modules, list) and any(str(name).rpartition(".")[2] in _HEADS for name in modules)


def _text_task(config: Config, architecture: str | None) -> str | None:
    writes_text = architecture is None or architecture.endswith(_WRITES_TEXT)
    if is_encoder_decoder(config):
        # Translation models have class names such as MarianMTModel.
        return "seq2seq" if writes_text or not re.search("For|EncoderModel", str(architecture)) else None
    return "text-generation" if writes_text or "AutoModelForCausalLM" in str(config.get("auto_map")) else None


def _reads_text(config: Config) -> bool:
    composite = config.get("model_type") in ("vision-encoder-decoder", "speech-encoder-decoder")
    return not composite and not any(key in config for key in _NOT_TEXT_INPUT)
