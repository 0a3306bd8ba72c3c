"""What a model is and what it needs, from its config and headers alone."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..descriptions import BUILT_IN
from ..errors import ModelError
from ..storage import Source, remedies
from .configs import (
    ADAPTER_CONFIG,
    CONFIG,
    Config,
    model_config,
    quantization_name,
    source_config,
    stored_quantization,
)
from .counting import Count, count_parameters
from .gpus import GPUS, Gpu
from .kind import architecture_of, detect_task, is_encoder_decoder, is_pipeline, layout_of
from .sets import WeightSet, read_headers, tensors_of, weight_sets

# An estimate leaves room for a cache of this many tokens, and for activations.
CACHED_TOKENS = 8192
_HEADROOM = 1.05
_WORKING_BYTES = {"diffusion": 4 * 2**30}
_DEFAULT_WORKING_BYTES = 2**30

_DTYPE_NAMES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# NF4 keeps one float32 scale for every 64 weights.
_QUANTIZED_BYTES = {"8bit": 1, "int8": 1, "fp8": 1, "4bit": 0.5 + 4 / 64}
_DENOISERS = ("unet", "transformer")
_ENCODERS = ("bert", "electra", "mpnet", "xlm", "funnel", "longformer", "big_bird")


@dataclass(frozen=True)
class Facts:
    # None where Marula has no task for the model.
    task: str | None
    architecture: str | None
    # decoder-only, encoder-only, encoder-decoder or diffusion.
    structure: str
    parameters: int
    # Pickled weights have no header, so their count comes from their size.
    parameters_estimated: bool
    quantizable_parameters: int
    embedding_size: int | None
    dtype: str | None
    # The checkpoint's own.
    quantization: str | None
    shards: int
    weight_bytes: int
    context_length: int | None
    kv_values_per_token: int
    expert_parameters: int = 0

    def memory(self, precision: str, quantization: str | None = None) -> int:
        """About how many bytes serving takes: the weights, some KV cache and room to work."""
        width = 4 if precision == "float32" else 2
        experts = self.expert_parameters if quantization in ("int8", "fp8") else 0
        saved = (self.quantizable_parameters + experts) * (
            width - _QUANTIZED_BYTES.get(quantization or "", width)
        )
        weights = self.weight_bytes if self.quantization else self.parameters * width - saved
        cache = CACHED_TOKENS * self.kv_values_per_token * width
        return int(weights * _HEADROOM) + cache + _WORKING_BYTES.get(self.structure, _DEFAULT_WORKING_BYTES)

    def gpus(self, precision: str = "auto", quantization: str | None = None) -> list[Gpu]:
        """The GPUs of which one holds the model, smallest first."""

        def holds(gpu: Gpu) -> bool:
            if precision != "auto":
                runs = gpu.native_bfloat16 or precision != "bfloat16"
                return runs and self.memory(precision, quantization) <= gpu.memory
            halved = gpu.native_bfloat16 or self.dtype == "float16"
            return self.memory("float16" if halved else "float32", quantization) <= gpu.memory

        return [gpu for gpu in GPUS if holds(gpu)]


def read_facts(source: Source, adapter: Source | None = None) -> Facts:
    """No weights are downloaded. The default adapter matters only to the task."""
    source.require_model()
    config = model_config(source)
    try:
        task = detect_task(source, adapter)
    except ModelError:
        task = None
    # A model's own adapter may lie beside it.
    sets = [each for each in weight_sets(source) if "adapter_model" not in each.name]
    if not sets:
        raise ModelError(
            f"{source.uri} holds no model weights, only an adapter's. "
            + (
                remedies.folders_inside(source)
                or f"Name the folder that holds its {ADAPTER_CONFIG}, or a model's."
            )
        )
    counts = [_count(source, each) for each in sets]
    pipeline = is_pipeline(config)
    text = _text_config(source, config)
    dtypes = sum((count.dtypes for count in counts), Counter[str]()).most_common()
    return Facts(
        task=task,
        architecture=architecture_of(config),
        structure=_structure(config),
        parameters=sum(count.parameters for count in counts),
        parameters_estimated=any(each.pickled for each in sets),
        quantizable_parameters=sum(
            count.quantizable
            for each, count in zip(sets, counts, strict=True)
            if each.folder in ("", *_DENOISERS)
        ),
        expert_parameters=sum(count.experts for count in counts),
        embedding_size=_number(text, "hidden_size", "d_model", "n_embd", "dim"),
        dtype=next((_DTYPE_NAMES[name] for name, _ in dtypes if name in _DTYPE_NAMES), _stated_dtype(text)),
        quantization=_quantization(source, _DENOISERS if pipeline else [""]),
        shards=sum(len(each.files) for each in sets),
        weight_bytes=sum(source.files[name] for each in sets for name in each.files),
        context_length=_number(text, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
        kv_values_per_token=_kv_values(text) if task and BUILT_IN[task].output == "text" else 0,
    )


def _count(source: Source, weights: WeightSet) -> Count:
    config = source_config(source, posixpath.join(weights.folder, CONFIG))
    if not weights.pickled:
        return count_parameters(tensors_of(read_headers(source, weights)), config)
    width = 2 if _stated_dtype(config) in ("float16", "bfloat16") else 4
    parameters = sum(source.files[name] for name in weights.files) // width
    # Linear layers are the bulk of all but the smallest models.
    return Count(parameters, parameters * 9 // 10, Counter())


def _text_config(source: Source, config: Config) -> Config:
    """The config of the part that reads text."""
    if is_pipeline(config):
        return source_config(source, f"text_encoder/{CONFIG}")
    inner = config.get("text_config")
    return config | inner if isinstance(inner, dict) else config


def _structure(config: Config) -> str:
    if is_pipeline(config):
        return "diffusion"
    if is_encoder_decoder(config):
        return "encoder-decoder"
    if layout_of(config) == "image encoder" or (architecture_of(config) or "").endswith("ForCTC"):
        return "encoder-only"
    encoder = any(name in str(config.get("model_type")) for name in _ENCODERS) and not config.get(
        "is_decoder"
    )
    return "encoder-only" if encoder else "decoder-only"


def _number(config: Config, *keys: str) -> int | None:
    return next(
        (config[key] for key in keys if type(config.get(key)) is int and 0 < config[key] < 2**40), None
    )


def _stated_dtype(config: Config) -> str | None:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if isinstance(dtype, str) else None


def _quantization(source: Source, folders: Sequence[str]) -> str | None:
    stored = next(filter(None, (stored_quantization(source, folder) for folder in folders)), None)
    return quantization_name(stored) if stored else None


def _kv_values(config: Config) -> int:
    layers = _number(
        config, "num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "num_layers"
    )
    heads = _number(config, "num_attention_heads", "n_head", "num_heads", "decoder_attention_heads")
    width = _number(config, "hidden_size", "d_model", "n_embd")
    if not (layers and heads and width):
        return 0
    head_size = _number(config, "head_dim", "d_kv") or width // heads
    return 2 * layers * (_number(config, "num_key_value_heads") or heads) * head_size
