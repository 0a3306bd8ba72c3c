"""One typed Settings. Flags win over the environment, which wins over an archive's defaults."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    Json,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from .descriptions import TASKS
from .errors import UsageError, first_fault
from .registry import QUANTIZATION_MODES
from .storage import Fetcher, default_cache_dir
from .storage.media import MAX_MEDIA_BYTES, MediaReader

GARDEN_TASKS = {
    "causal-language-modeling-lora": "text-generation",
    "instruct-lora": "text-generation",
    "sequence-classification-lora": "text-classification",
    "text-to-image-lora": "text-to-image",
}
# The names by which a request asks for the default adapter, and for no adapter at all.
DEFAULT_ADAPTER = "default"
BASE_MODEL = "base"
ADAPTER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")

_PRECISION_SPELLINGS = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
}
_PRECISIONS = ("auto", "float32", "bfloat16", "float16")
_PRECISIONS_THAT_QUANTIZE = ("8bit", "4bit")

# Variables that others named. Every setting is also MARULA_<NAME>, which comes first.
_FOREIGN_VARIABLES = {
    "model": ("AIP_STORAGE_DIR", "AIP_STORAGE_URI", "MODEL_ID", "BASE_MODEL_ID"),
    "task": ("TASK",),
    "adapter": ("FINETUNED_LORA_MODEL_PATH",),
    "precision": ("PRECISION_LOADING_MODE",),
    "quantization": ("QUANTIZATION",),
    "trust_remote_code": ("TRUST_REMOTE_CODE",),
    "hf_token": ("HF_TOKEN",),
    "log_level": ("LOG_LEVEL",),
    "port": ("AIP_HTTP_PORT",),
    "health_route": ("AIP_HEALTH_ROUTE",),
    "predict_route": ("AIP_PREDICT_ROUTE",),
}
_OWNED_BY_ARCHIVE = ("model", "adapter", "adapters", "task", "pins")
# An archive comes from elsewhere: it may say nothing else, so it cannot allow remote code or open a port.
ARCHIVE_SETTINGS = (*_OWNED_BY_ARCHIVE, "precision", "quantization", "max_model_len", "hooks")

_Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Settings(BaseModel):
    """Build one with `load_settings`. The constructor itself does not read the environment."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    model: str | None = None
    task: Annotated[str | None, _Lowercase] = None
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Annotated[str | None, _Lowercase] = None
    trust_remote_code: bool = False
    hooks: str | None = None
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], _Lowercase] = "auto"

    adapter: str | None = None
    adapters: dict[str, str] | Json[dict[str, str]] = {}
    adapter_root: str | None = None
    max_loaded_adapters: int = Field(32, ge=1)

    hf_token: SecretStr | None = None
    cache_dir: Path = Field(default_factory=default_cache_dir)
    # Whether every file of a model's folder in a bucket is fetched.
    fetch_all: bool = False
    # For each gs:// URI of a thin archive, the generation of each object under it.
    pins: dict[str, dict[str, int]] = {}

    # Instances that run together. Unset, each task picks a number that suits the device.
    max_batch: int | None = Field(None, ge=1)
    max_model_len: int | None = Field(None, ge=2)
    # Whether an embedder or a classifier cuts a long text, where a request does not say.
    truncate: bool = False
    kv_cache_size: ByteSize | None = None
    speculation: bool = True
    prefix_caching: bool = True

    backend: Annotated[Literal["auto", "torchserve", "embedded"], _Lowercase] = "auto"
    host: str = "127.0.0.1"
    port: int = Field(8080, ge=0, le=65535)
    health_route: str | None = Field(None, pattern=r"^/[^{}]*$")
    predict_route: str | None = Field(None, pattern=r"^/[^{}]*$")
    # The model must answer this before the server reports itself healthy.
    test_instance: dict[str, Any] | Json[dict[str, Any]] | None = None
    api_key: SecretStr | None = None
    # Names, besides localhost and IP addresses, by which the server may be reached. Commas part them.
    allowed_hosts: str = ""
    # The URL and gs:// prefixes under which a request may name an image or a sound. Commas part them.
    media_prefixes: str = ""
    # The largest body for a task that reads a file. The default is OpenAI's limit for a recording.
    max_upload_mib: int = Field(25, ge=1, le=MAX_MEDIA_BYTES >> 20)
    max_queue: int = Field(256, ge=1)
    client_timeout: float = Field(60, gt=0)
    step_timeout: float = Field(1800, gt=0)
    drain_timeout: float = Field(25, ge=0)
    log_level: Annotated[Literal["debug", "info", "warning", "error", "critical"], _Lowercase] = "info"
    log_format: Annotated[Literal["auto", "text", "json"], _Lowercase] = "auto"

    @property
    def task_name(self) -> str | None:
        """The registered task that `task` selects. None means that the model's files decide."""
        return GARDEN_TASKS.get(self.task, self.task) if self.task else None

    @property
    def named_adapters(self) -> dict[str, str]:
        """Every adapter's URI by the name that requests use, the default one included."""
        return ({DEFAULT_ADAPTER: self.adapter} if self.adapter else {}) | self.adapters

    def fetcher(self) -> Fetcher:
        token = self.hf_token.get_secret_value() if self.hf_token else None
        return Fetcher(cache_dir=self.cache_dir, hf_token=token, pins=self.pins, fetch_all=self.fetch_all)

    def media_reader(self) -> MediaReader:
        return MediaReader(self.media_prefixes)

    @model_validator(mode="before")
    @classmethod
    def _read_precision(cls, values: dict[str, Any]) -> dict[str, Any]:
        given = str(values.get("precision", "auto")).lower()
        precision = _PRECISION_SPELLINGS.get(given, given)
        if precision in _PRECISIONS_THAT_QUANTIZE:
            quantization = str(values.get("quantization") or precision).lower()
            if quantization != precision:
                raise ValueError(f"precision {precision} contradicts quantization {quantization}; set one")
            return values | {"precision": "auto", "quantization": precision}
        if precision not in _PRECISIONS:
            choices = ", ".join(_PRECISIONS + _PRECISIONS_THAT_QUANTIZE)
            raise ValueError(f"unknown precision {given!r}; choose from: {choices}")
        if precision == "auto" and str(values.get("task")).lower() == "instruct-lora":
            precision = "bfloat16"
        return values | {"precision": precision}

    @field_validator("task")
    @classmethod
    def _known_task(cls, task: str | None) -> str | None:
        return _one_of(task, TASKS.names() + list(GARDEN_TASKS))

    @field_validator("quantization")
    @classmethod
    def _known_quantization(cls, mode: str | None) -> str | None:
        return _one_of(mode, QUANTIZATION_MODES.names())

    @field_validator("media_prefixes")
    @classmethod
    def _usable_prefixes(cls, prefixes: str) -> str:
        MediaReader(prefixes)
        return prefixes

    @model_validator(mode="after")
    def _usable_adapter_names(self) -> Self:
        for name in self.adapters:
            if name in (BASE_MODEL, DEFAULT_ADAPTER):
                raise ValueError(f"the adapter name {name!r} is reserved; choose another")
            if not ADAPTER_NAME.fullmatch(name):
                raise ValueError(f"the adapter name {name!r} may hold only letters, digits, '.', '_' and '-'")
        return self


def _one_of(value: str | None, choices: list[str]) -> str | None:
    if value is not None and value not in choices:
        raise ValueError(f"unknown value {value!r}; choose from: {', '.join(choices)}")
    return value


def variables_of(setting: str) -> tuple[str, ...]:
    """The environment variables that give a setting, strongest first."""
    return (f"MARULA_{setting.upper()}", *_FOREIGN_VARIABLES.get(setting, ()))


def load_settings(
    flags: Mapping[str, Any] | None = None,
    archive: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Merge and check the settings. A flag that is None and a variable that is empty are unset.

    `archive` is what an opened archive says, with its paths made absolute. Its model replaces the
    archive's own location, wherever that was given.
    """
    packed = {name: value for name, value in (archive or {}).items() if name in ARCHIVE_SETTINGS and value}
    given = {name: value for name, value in (flags or {}).items() if value is not None}
    values, origins = dict(packed), dict.fromkeys(packed, "the archive")
    owns_model = "model" in packed or "adapter" in packed
    for name in Settings.model_fields:
        if owns_model and name in _OWNED_BY_ARCHIVE:
            continue
        variable = next((each for each in variables_of(name) if environ.get(each, "").strip()), None)
        if variable:
            values[name], origins[name] = environ[variable].strip(), variable
    if archive is not None:
        given.pop("model", None)
    values |= given
    origins |= {name: f"--{name.replace('_', '-')}" for name in given}
    try:
        settings = Settings(**values)
    except ValidationError as error:
        place, reason = first_fault(error)
        origin = origins.get(place.partition(".")[0])
        raise UsageError(f"{origin}: {reason}" if origin else reason) from None
    if "hooks" in packed and settings.hooks != packed["hooks"]:
        raise UsageError(f"the archive has hooks of its own; leave {origins['hooks']} out, or pack it again")
    if "hooks" in packed and not settings.trust_remote_code:
        raise UsageError(
            "the archive holds hooks, which are Python code. If you trust it, add --trust-remote-code or "
            "set TRUST_REMOTE_CODE=true"
        )
    return settings
