"""What the tasks on the single-pass executor share: loading, adapters, tokenizing and running jobs."""

import inspect
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from ..adapters.bank import Adapter, AdapterBank
from ..descriptions import TaskDescription
from ..engine.single_pass.executor import SinglePassExecutor
from ..engine.single_pass.inputs import Readout, Text
from ..errors import BadRequest, MarulaError, ModelError
from ..messages import Event, Json
from ..models.loading import load_for
from ..models.servable import check_adapter_task
from ..settings import DEFAULT_ADAPTER
from ..text.truncation import encode_truncated, enough_of
from ..weights.configs import ADAPTER_CONFIG, read_config
from .adapter_files import adapter_tokenizer
from .base import Job, ModelSpec, Options, Task
from .heads import HeadCheck
from .loading import load_tokenizer

Head = TypeVar("Head")

MAX_CHARACTERS = 1_000_000
_MOST_COUNTED = 100_000
# For a model that states no limit of its own.
DEFAULT_CONTEXT = 8192
# A job with many texts queues only so many at a time, so that other jobs get their turns.
_TEXTS_AT_A_TIME = {"cpu": 8, "mps": 16, "cuda": 64}
_SAMPLES = (
    ("Good", "No"),
    ("A slow, dull and overlong film", "It was not short"),
    ("See you at noon", "Why?"),
)


@dataclass(frozen=True)
class Variant(Generic[Head]):
    """The base, or the base with one adapter."""

    adapter: Adapter | None
    tokenizer: Any
    context: int
    # What the task needs to turn the model's outputs into a result, such as labels.
    head: Head


@dataclass(frozen=True)
class Work:
    """The texts of one instance, and how their outputs become its result. They may be made on demand."""

    texts: Iterable[Text]
    result: Callable[[list[Tensor]], Json]


@dataclass
class _Progress:
    unsent: Iterator[Text]
    # One for each text that was sent, and None until it has run.
    outputs: list[Any] = field(default_factory=list)
    running: int = 0


class SinglePassTask(Task, Generic[Head]):
    description: ClassVar[TaskDescription]
    readout: ClassVar[Readout]
    # An embedder has none: it never runs the head modules, so a checkpoint may lack them.
    has_head: ClassVar[bool] = True
    prepare_threads = "many"

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        loaded = load_for(self.description, spec)
        self.model = loaded.model
        self.heads = HeadCheck(self.description, loaded.lacking if self.has_head else [])
        self.heads.check_start(spec)
        self.parameter_count = loaded.parameter_count
        self.capacity = spec.settings.max_batch or (128 if spec.device.type == "cpu" else 512)
        self.vocabulary = len(self.model.get_input_embeddings().weight)
        self.takes_type_ids = "token_type_ids" in inspect.signature(self.model.forward).parameters
        self.base = self.read_variant(spec.folder, None, load_tokenizer(spec.folder, spec))
        self.variants: dict[str, Variant[Head]] = {}

        self.bank = AdapterBank(self.model, loaded.merged)
        samples = [self.encode(self.base, *each, truncate=True) for each in _SAMPLES]
        self.executor = SinglePassExecutor[tuple[Job, int]](
            self.model, self.bank, self.readout, samples, loaded.quantization
        )
        self._jobs: dict[Job, _Progress] = {}
        self._tokens_read = 0

    @abstractmethod
    def read_variant(self, folder: Path, adapter: Adapter | None, tokenizer: Any) -> Variant[Head]:
        """From the base's folder, or from an adapter's once `base` is set."""

    def describe(self) -> Json:
        facts = {"context_length": self.default_variant.context} | self.executor.describe()
        return facts | ({"serves_base": False} if self.heads.lacking else {})

    def stats(self) -> dict[str, float]:
        return self.executor.stats() | {"prompt_tokens_total": self._tokens_read}

    @property
    def default_variant(self) -> Variant[Head]:
        return self.variants.get(DEFAULT_ADAPTER, self.base)

    def variant_for(self, options: Options) -> Variant[Head]:
        self.heads.check_request(options)
        return self.variants[options.adapter] if options.adapter else self.base

    def context_of(self, tokenizer: Any, own_limit: int | None = None) -> int:
        """`own_limit` replaces the tokenizer's."""
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 0
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        if getattr(table, "padding_idx", None) is not None:
            # RoBERTa's family counts positions from after the pad id.
            positions -= getattr(table, "padding_idx", 0) + 1
        # A tokenizer without a limit says 1e30, and XLNet's config says -1.
        limits = (positions, own_limit or tokenizer.model_max_length, self.spec.settings.max_model_len or 0)
        return min((int(each) for each in limits if 0 < each < 1e9), default=DEFAULT_CONTEXT)

    def truncates(self, asked: bool | None) -> bool:
        return self.spec.settings.truncate if asked is None else asked

    def encode(self, variant: Variant[Head], prompt: str, pair: str | None, truncate: bool) -> Text:
        if truncate:
            encoded = encode_truncated(variant.tokenizer, prompt, pair, variant.context)
        else:
            refuse_far_too_long(variant, prompt, "prompt")
            refuse_far_too_long(variant, pair or "", "text_pair")
            encoded = variant.tokenizer(prompt, pair, verbose=False, return_attention_mask=False)
        return self.text_of(variant, encoded["input_ids"], encoded.get("token_type_ids"))

    def text_of(self, variant: Variant[Head], ids: list[int], type_ids: list[int] | None) -> Text:
        return Text(ids, type_ids if self.takes_type_ids else None, variant.adapter)

    def checked(self, variant: Variant[Head], text: Text, name: str = "prompt") -> Text:
        """`name` is the field that is blamed."""
        if len(text) > variant.context:
            reason = f"it has {len(text)} tokens, and the model reads {variant.context}"
            raise BadRequest(f"{reason}; shorten it or set truncate", name)
        if not text.ids:
            raise BadRequest("it holds no tokens", name)
        self.check_tokens(variant, text.ids, name)
        return text

    def check_tokens(self, variant: Variant[Head], ids: list[int], name: str) -> None:
        if max(ids, default=0) >= (getattr(variant.adapter, "input_size", None) or self.vocabulary):
            raise BadRequest("it holds a token that the model does not know", name)

    def add(self, job: Job) -> None:
        self._jobs[job] = _Progress(iter(job.work.texts))
        self._send(job, _TEXTS_AT_A_TIME[self.spec.device.type])

    def remove(self, job: Job) -> None:
        if progress := self._jobs.pop(job, None):
            for index in range(len(progress.outputs)):
                self.executor.remove((job, index))

    def step(self) -> list[Event]:
        events = []
        for (job, index), output in self.executor.step():
            if job not in self._jobs:
                continue
            if isinstance(output, MarulaError):
                self.remove(job)
                events.append(job.event(error=output))
                continue
            self._jobs[job].outputs[index] = output
            self._jobs[job].running -= 1
            self._send(job, 1)
        # This also ends a job that had no texts at all.
        return events + [self._finish(job) for job, each in list(self._jobs.items()) if not each.running]

    def _send(self, job: Job, most: int) -> None:
        progress = self._jobs[job]
        for text in itertools.islice(progress.unsent, most):
            self.executor.add((job, len(progress.outputs)), text)
            progress.outputs.append(None)
            progress.running += 1
            job.prompt_tokens += len(text)

    def _finish(self, job: Job) -> Event:
        self._tokens_read += job.prompt_tokens
        try:
            return job.event(result=job.work.result(self._jobs.pop(job).outputs))
        except MarulaError as error:
            return job.event(error=error)

    def load_adapter(self, name: str, folder: Path) -> None:
        check_adapter_task(read_config(folder / ADAPTER_CONFIG), folder, self.description)
        tokenizer = adapter_tokenizer(folder, self.base.tokenizer, self.spec)
        with self.heads.loading(self.bank, name, folder) as adapter:
            self.variants[name] = self.read_variant(folder, adapter, tokenizer)

    def unload_adapter(self, name: str) -> None:
        self.bank.unload(name)
        del self.variants[name]


def refuse_far_too_long(variant: Variant[Any], text: str, name: str) -> None:
    """Counting all the tokens of such a text would take hundreds of megabytes."""
    if len(text) > _MOST_COUNTED and enough_of(variant.tokenizer, text, variant.context) != text:
        reason = f"it has far more tokens than the {variant.context} that the model reads"
        raise BadRequest(f"{reason}; shorten it or set truncate", name)


def require_finite(output: Tensor) -> Tensor:
    if not output.isfinite().all():
        raise ModelError("the model's outputs are not finite; try another precision")
    return output
