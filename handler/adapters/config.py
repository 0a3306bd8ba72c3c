"""What an adapter's adapter_config.json says, read without PEFT or torch."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from ..errors import ModelError, first_fault
from ..messages import without_nulls
from ..settings import DEFAULT_ADAPTER, Settings
from ..storage import FolderSource
from ..weights.configs import ADAPTER_CONFIG, Config, read_config
from ..weights.sets import read_headers, tensors_of, weight_sets

# The newest PEFT whose LoRA options are all listed here.
KNOWN_PEFT = (0, 22, 0)
# Options that matter only in training, or whose effect shows in the saved tensors.
_INERT_OPTIONS = {
    *("auto_mapping", "inference_mode", "peft_version", "runtime_config", "lora_dropout", "revision"),
    *("fan_in_fan_out", "bias", "modules_to_tie", "target_modules_to_tie"),
    *("megatron_core", "qalora_group_size", "velora_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_OPTIONS_TO_MERGE = (
    *("target_parameters", "layer_replication", "use_qalora"),
    *("use_bdlora", "kasa_config", "monteclora_config"),
)
_UNSUPPORTED_OPTIONS = ("alora_invocation_tokens", "arrow_config", "megatron_config")
# Every other initialization rewrites the base weights, in training and again when PEFT loads the adapter.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT saves these modules for a task type, whether or not the config lists them.
_HEADS: dict[str | None, list[str]] = {
    "SEQ_CLS": ["classifier", "score"],
    "TOKEN_CLS": ["classifier", "score"],
    "QUESTION_ANS": ["qa_outputs"],
}


class AdapterConfig(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    peft_type: str
    task_type: str | None = None
    base_model_name_or_path: str | None = None

    r: int = Field(8, ge=1)
    lora_alpha: float = 8
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    init_lora_weights: bool | str = True

    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, values: Any) -> Any:
        return without_nulls(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _patterns_compile(self) -> Self:
        try:
            for pattern in (
                self.target_modules,
                self.exclude_modules,
                *self.rank_pattern,
                *self.alpha_pattern,
            ):
                if isinstance(pattern, str):
                    re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{error.pattern!r} is not a regular expression") from None
        return self

    @property
    def _other_options(self) -> list[str]:
        return [name for name, value in (self.model_extra or {}).items() if value]

    def check_supported(self, folder: Path) -> None:
        """Refuse a LoRA option that can be neither applied nor merged, or that a newer PEFT brought.

        In a file from a known PEFT, an unknown key is a trainer's own note, which PEFT ignores too.
        """
        if self.peft_type != "LORA":
            return
        if refused := [name for name in self._other_options if name in _UNSUPPORTED_OPTIONS]:
            raise ModelError(
                f"the adapter in {folder} sets {', '.join(refused)}, which Marula does not support"
            )
        unknown = [
            name for name in self._other_options if name not in _INERT_OPTIONS.union(_OPTIONS_TO_MERGE)
        ]
        version = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", str(getattr(self, "peft_version", "")))
        if unknown and version and tuple(map(int, version.groups())) > KNOWN_PEFT:
            raise ModelError(
                f"the adapter in {folder} sets {', '.join(unknown)}, which may be an option of PEFT "
                f"{version[0]} that Marula does not know. If it is only a note, remove it from the config"
            )

    @property
    def reason_to_merge(self) -> str | None:
        """What in this adapter works only when it is merged into the base weights, if anything."""
        if self.peft_type != "LORA":
            return f"peft_type {self.peft_type}"
        if str(self.init_lora_weights).lower() not in _INITS_THAT_KEEP_THE_BASE:
            return f"init_lora_weights={self.init_lora_weights}"
        return next((name for name in self._other_options if name in _OPTIONS_TO_MERGE), None)

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def alpha(self, module: str) -> float:
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha)

    def scaling(self, module: str) -> float:
        rank = self.rank(module)
        return self.alpha(module) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Whether the adapter holds its own copy of `module`, or of a module around it."""
        heads = _HEADS.get(self.task_type, [])
        return any(f".{name}." in f".{module}." for name in self.modules_to_save + heads)

    def targets(self, module: str) -> bool:
        """Whether PEFT puts a LoRA on `module`."""
        if self.saves(module) or selects(self.exclude_modules, module):
            return False
        if isinstance(self.target_modules, str) or module in self.target_modules:
            return selects(self.target_modules, module)
        return selects(self.target_modules, module) and self._transforms_layer_of(module)

    def token_indices(self, module: str) -> list[int]:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((each for name, each in indices.items() if module.endswith(name)), [])

    def _transforms_layer_of(self, module: str) -> bool:
        layers = self.layers_to_transform
        if layers == []:
            return True
        stacks = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        stack = rf"(?:^|\.)(?:{'|'.join(stacks)})" if any(stacks) else r"\.[^.]*"
        found = re.search(rf"{stack}\.(?P<layer>\d+)\.", module)
        return found is not None and int(found["layer"]) in ([layers] if isinstance(layers, int) else layers)


def selects(selection: list[str] | str, module: str) -> bool:
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in selection)


def _by_pattern(values: Mapping[str, float], module: str, default: float) -> float:
    matches = (value for pattern, value in values.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matches, default)


def parse_adapter_config(values: Config, name: object) -> AdapterConfig:
    try:
        return AdapterConfig.model_validate(values)
    except ValidationError as error:
        place, reason = first_fault(error)
        option = f"{place.partition('.')[0]}: " if place else ""
        raise ModelError(f"{name}: {option}{reason}") from None


def read_adapter_config(folder: Path) -> AdapterConfig:
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        raise ModelError(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    return parse_adapter_config(read_config(path), path)


def reason_to_merge(folder: Path) -> str | None:
    """What works only when merged, in an adapter's config or in its tensors."""
    if reason := read_adapter_config(folder).reason_to_merge:
        return reason
    source = FolderSource(folder)
    sets = [each for each in weight_sets(source) if not (each.pickled or each.is_whole_model)]
    for tensor in (tensor for each in sets for tensor in tensors_of(read_headers(source, each))):
        if ".experts." in tensor.name:
            return "LoRA on single experts"
        if ".lora_A." in tensor.name and len(tensor.shape) > 2:
            return "LoRA on a convolution"
    return None


def adapter_to_merge(settings: Settings, adapters: Mapping[str, Path]) -> Path | None:
    """The default adapter's folder, if it works only when merged and no other adapter can be asked for."""
    if list(adapters) != [DEFAULT_ADAPTER] or settings.adapter_root or settings.quantization:
        return None
    folder = adapters[DEFAULT_ADAPTER]
    # A diffusion LoRA has no config.
    needed = (folder / ADAPTER_CONFIG).is_file() and reason_to_merge(folder)
    return folder if needed else None
