"""The text-classification task: encoders and decoders, with a head from the base or from each adapter."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from ...adapters.bank import Adapter, AdapterBank
from ...adapters.tensors import some
from ...descriptions import TEXT_CLASSIFICATION
from ...engine.single_pass.executor import SinglePassExecutor
from ...engine.single_pass.inputs import Readout, Text
from ...errors import BadRequest, MarulaError, ModelError
from ...messages import Event, Json
from ...models.loading import load_for
from ...models.servable import check_adapter_task
from ...text.truncation import encode_truncated, enough_of
from ...weights.configs import ADAPTER_CONFIG, read_config
from ..adapter_files import adapter_tokenizer
from ..base import Job, ModelSpec, Options, Task
from ..loading import load_tokenizer
from .labels import Labels

MAX_CHARACTERS = 1_000_000
_MOST_COUNTED = 100_000
# For a model that states no limit of its own.
DEFAULT_CONTEXT = 8192
_SAMPLES = (
    ("Good", "No"),
    ("A slow, dull and overlong film", "It was not short"),
    ("See you at noon", "Why?"),
)


class ClassificationOptions(Options):
    prompt: str = Field(max_length=MAX_CHARACTERS)
    text_pair: str | None = Field(None, max_length=MAX_CHARACTERS)
    truncate: bool = False


@dataclass(frozen=True)
class _Variant:
    """The base, or the base with one adapter."""

    adapter: Adapter | None
    tokenizer: Any
    labels: Labels


class TextClassification(Task):
    options = ClassificationOptions
    prepare_threads = "many"
    warm_up_instance: ClassVar[Json] = {"prompt": "Hello", "truncate": True}

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        loaded = load_for(TEXT_CLASSIFICATION, spec)
        model, self.lacking = loaded.model, loaded.lacking
        if self.lacking and not (spec.adapters or spec.settings.adapter_root):
            raise ModelError(
                f"{spec.folder} has no trained classification head: it lacks {some(self.lacking)}. "
                "Serve a fine-tuned model, or add an adapter that was saved with its head."
            )
        self.parameter_count = loaded.parameter_count
        self.capacity = spec.settings.max_batch or (128 if spec.device.type == "cpu" else 512)
        self.vocabulary = len(model.get_input_embeddings().weight)
        self.takes_type_ids = "token_type_ids" in inspect.signature(model.forward).parameters
        labels = Labels.of(model.config.id2label, model.config.problem_type)
        self.base = _Variant(None, load_tokenizer(spec.folder, spec), labels)
        self.context = _context_length(model, self.base.tokenizer, spec.settings.max_model_len)

        self.bank = AdapterBank(model, loaded.merged)
        samples = [self._encode(self.base, *each, True) for each in _SAMPLES]
        logits = Readout(lambda output: output.logits)
        self.executor = SinglePassExecutor[Job](model, self.bank, logits, samples, loaded.quantization)
        self.variants: dict[str, _Variant] = {}
        self.tokens_read = 0

    def describe(self) -> Json:
        return {"context_length": self.context} | self.executor.describe()

    def stats(self) -> dict[str, float]:
        return self.executor.stats() | {"prompt_tokens_total": self.tokens_read}

    def prepare(self, options: ClassificationOptions) -> tuple[Text, Labels]:
        if options.adapter is None and self.lacking:
            raise BadRequest("the base model has no trained head, so name an adapter", "adapter")
        variant = self.variants[options.adapter] if options.adapter else self.base
        text = self._encode(variant, options.prompt, options.text_pair, options.truncate)
        if len(text) > self.context:
            raise BadRequest(
                f"it has {len(text)} tokens, and the model reads {self.context}; shorten it or set truncate",
                "prompt",
            )
        if not text.ids:
            raise BadRequest("it holds no tokens", "prompt")
        if max(text.ids) >= (getattr(variant.adapter, "input_size", None) or self.vocabulary):
            raise BadRequest("it holds a token that the tokenizer knows and the model does not", "prompt")
        return text, variant.labels

    def add(self, job: Job) -> None:
        self.executor.add(job, job.work[0])

    def remove(self, job: Job) -> None:
        self.executor.remove(job)

    def step(self) -> list[Event]:
        return [self._event(job, logits) for job, logits in self.executor.step()]

    def load_adapter(self, name: str, folder: Path) -> None:
        check_adapter_task(read_config(folder / ADAPTER_CONFIG), folder, TEXT_CLASSIFICATION)
        tokenizer = adapter_tokenizer(folder, self.base.tokenizer, self.spec)
        adapter = self.bank.load(name, folder)
        try:
            if untrained := [tensor for tensor in self.lacking if tensor not in adapter.supplies]:
                raise ModelError(
                    f"neither the base nor the adapter in {folder} has {some(untrained)}, so the head would "
                    "be random. Train with task_type SEQ_CLS, and with those modules in modules_to_save."
                )
            labels = self.base.labels.for_adapter(folder, adapter.output_size)
            self.variants[name] = _Variant(adapter, tokenizer, labels)
        except ModelError:
            self.bank.unload(name)
            raise

    def unload_adapter(self, name: str) -> None:
        self.bank.unload(name)
        del self.variants[name]

    def _encode(self, variant: _Variant, prompt: str, pair: str | None, truncate: bool) -> Text:
        if truncate:
            encoded = encode_truncated(variant.tokenizer, prompt, pair, self.context)
        else:
            # Counting all the tokens of such a text would take hundreds of megabytes.
            for field, text in (("prompt", prompt), ("text_pair", pair or "")):
                if len(text) > _MOST_COUNTED and enough_of(variant.tokenizer, text, self.context) != text:
                    reason = f"it has far more tokens than the {self.context} that the model reads"
                    raise BadRequest(f"{reason}; shorten it or set truncate", field)
            encoded = variant.tokenizer(prompt, pair, verbose=False)
        type_ids = encoded.get("token_type_ids") if self.takes_type_ids else None
        return Text(encoded["input_ids"], type_ids, variant.adapter)

    def _event(self, job: Job, logits: Tensor | MarulaError) -> Event:
        text, labels = job.work
        self.tokens_read += len(text)
        job.prompt_tokens = len(text)
        if isinstance(logits, MarulaError):
            return job.event(error=logits)
        try:
            return job.event(result=labels.result(logits))
        except ModelError as error:
            return job.event(error=error)


def _context_length(model: Any, tokenizer: Any, wanted: int | None) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        # RoBERTa's family counts positions from after the pad id.
        positions -= getattr(table, "padding_idx", 0) + 1
    # A tokenizer without a limit says 1e30, and XLNet's config says -1.
    stated = [int(each) for each in (positions, tokenizer.model_max_length) if 0 < each < 1e9]
    return min([*stated, wanted] if wanted else stated, default=DEFAULT_CONTEXT)
