"""What sentence-transformers does around a model, read from the files that it saves. It imports no torch."""

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from ..errors import ModelError, first_fault
from ..storage import Source
from .configs import CONFIG, Config, check_config_size, source_config

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
# What the library saves beside a model.
MODULE_FILE = re.compile(
    r"(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)"
)
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_T = TypeVar("_T")

# Earlier releases have a switch for each mode, and join the vectors in this order.
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TRANSFORMER_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
_VECTOR = "sentence_embedding"


class _Entry(BaseModel):
    type: str
    path: str = ""


class _Modality(BaseModel):
    method: str
    method_output_name: Any = None
    format: str = "auto"


class TransformerSettings(BaseModel):
    """sentence_bert_config.json"""

    model_config = ConfigDict(extra="allow")

    max_seq_length: int | None = Field(default=None, ge=1)
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}
    # Named so that they are not refused as unknown. Neither changes a vector.
    module_output_name: str | None = None
    unpad_inputs: bool | None = None


class ModelSettings(BaseModel):
    """config_sentence_transformers.json"""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = Field(default=None, ge=1)
    activation_fn: str | None = None


@dataclass(frozen=True)
class Module:
    kind: str
    path: str
    config: Config


@dataclass(frozen=True)
class SentenceModules:
    transformer: TransformerSettings = field(default_factory=TransformerSettings)
    settings: ModelSettings = field(default_factory=ModelSettings)
    pooling: tuple[PoolingMode, ...] = ()
    include_prompt: bool = True
    after_pooling: tuple[Module, ...] = ()

    @property
    def prompts(self) -> Mapping[str, str]:
        """The library knows `query` and `document` for every model."""
        named = {name: text or "" for name, text in self.settings.prompts.items()}
        return {"query": "", "document": ""} | named

    def prompt(self, name: str | None = None) -> str:
        """The one of that name, or else the default, if there is one."""
        return self.prompts.get(name or self.settings.default_prompt_name or "", "")


def read_embedder(source: Source) -> SentenceModules | None:
    """None if the folder lists no modules. One that Marula cannot run is refused."""
    if MODULES not in source.files:
        return None
    modules = _listed(source)
    kinds = [each.kind for each in modules]
    for index, kind in enumerate(kinds + ["nothing"] * (2 - len(kinds))):
        if kind not in (("Transformer",), ("Pooling",), _AFTER_POOLING)[min(index, 2)]:
            raise ModelError(
                f"{MODULES} in {source.uri} has {kind} as module {index}. Marula runs a Transformer, then "
                f"Pooling, then any of {', '.join(_AFTER_POOLING)}."
            )
    for each in modules[1:]:
        if each.kind in ("Pooling", "Dense", "LayerNorm") and not each.config:
            raise ModelError(f"{source.uri} lacks {each.path}/{CONFIG}, which {MODULES} calls for")
        if each.kind in ("Dense", "LayerNorm") and not weights_of(each, source):
            raise ModelError(f"{source.uri} lacks the weights of {each.path}, which {MODULES} calls for")
        if {each.config.get(f"module_{end}_name") for end in ("input", "output")} - {None, _VECTOR}:
            raise ModelError(f"{each.path} in {source.uri} works on something else than the pooled vector")
    config = modules[1].config
    switched = [mode for name, mode in _POOLING_SWITCHES.items() if config.get(name)]
    modes = config.get("pooling_mode") or switched or "mean"
    place = f"{modules[1].path}/{CONFIG} in {source.uri}"
    return replace(
        _around(source, "feature-extraction", "last_hidden_state"),
        pooling=_checked(tuple[PoolingMode, ...], [modes] if isinstance(modes, str) else modes, place),
        include_prompt=bool(config.get("include_prompt", True)),
        after_pooling=tuple(modules[2:]),
    )


def read_reranker(source: Source) -> SentenceModules | None:
    """As `read_embedder`, for what a CrossEncoder saved. It ignores the modules of any other model."""
    if (
        MODULES not in source.files
        or source_config(source, MODEL_SETTINGS).get("model_type") != "CrossEncoder"
    ):
        return None
    if (kinds := [each.kind for each in _listed(source)]) != ["Transformer"]:
        raise ModelError(f"{MODULES} in {source.uri} lists {', '.join(kinds)}, and not a Transformer alone")
    return _around(source, "sequence-classification", "logits")


def weights_of(module: Module, source: Source) -> str | None:
    names = (posixpath.join(module.path, each) for each in ("model.safetensors", "pytorch_model.bin"))
    return next((name for name in names if name in source.files), None)


def _listed(source: Source) -> list[Module]:
    place = f"{MODULES} in {source.uri}"
    check_config_size(place, source.files[MODULES])
    try:
        entries = _checked(list[_Entry], json.loads(source.read(MODULES)), place)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{place} is not valid JSON: {error}") from None
    if entries and entries[0].path.strip("./") and entries[0].type.endswith(".Transformer"):
        raise ModelError(f"{place} has its model in a sub-folder. Save it again with sentence-transformers.")
    return [
        Module(
            each.type.rpartition(".")[2] if each.type.startswith("sentence_transformers.") else each.type,
            each.path,
            source_config(source, posixpath.join(each.path, CONFIG)),
        )
        for each in entries
    ]


def _around(source: Source, task: str, output: str) -> SentenceModules:
    """The settings of the Transformer module, which must give `output`, and those of the whole model."""
    names = [f"sentence_{family}_config.json" for family in _TRANSFORMER_FAMILIES]
    name = next((each for each in names if each in source.files), names[0])
    place = f"{name} in {source.uri}"
    own = _checked(TransformerSettings, {"transformer_task": task} | source_config(source, name), place)
    extra = (own.model_extra or {}).items()
    unknown = [key for key, value in extra if value and value != {"trust_remote_code": True}]
    unknown += [key for key, value in own.processing_kwargs.items() if value and key != "chat_template"]
    text = own.modality_config.get("message") or own.modality_config.get("text")
    if own.transformer_task != task:
        unknown.append("transformer_task")
    if own.modality_config and (not text or (text.method, text.method_output_name) != ("forward", output)):
        unknown.append("modality_config")
    if unknown:
        raise ModelError(f"{place} sets {', '.join(unknown)} in a way that Marula cannot follow")
    place = f"{MODEL_SETTINGS} in {source.uri}"
    modules = SentenceModules(own, _checked(ModelSettings, source_config(source, MODEL_SETTINGS), place))
    if modules.settings.default_prompt_name not in (None, *modules.prompts):
        raise ModelError(f"default_prompt_name of {place} is none of its prompts")
    return modules


def _checked(shape: type[_T], value: Any, place: str) -> _T:
    try:
        return TypeAdapter(shape).validate_python(value)
    except ValidationError as error:
        field, reason = first_fault(error)
        raise ModelError(f"{place} cannot be used: {field}: {reason}") from None
