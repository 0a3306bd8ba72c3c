"""The bridge to transformers' pipelines.

A pipeline has three stages. `preprocess` runs beside the steps, `forward` in the executor, and `postprocess`
when a job ends. A subclass names the pipeline, and says how an instance becomes its arguments.
"""

import weakref
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar

from transformers.pipelines.base import ChunkPipeline

from ...adapters.bank import Adapter, AdapterBank
from ...descriptions import TaskDescription
from ...errors import MarulaError, Overloaded
from ...failures import explain
from ...messages import Event, Json
from ...models.loading import load_for
from ...models.servable import check_adapter_task
from ...weights.configs import ADAPTER_CONFIG, read_config
from ..base import Job, ModelSpec, Options, Task
from ..heads import HeadCheck
from .executor import Outputs, PipelineExecutor, Work
from .preprocessors import load_preprocessors

# The model's inputs for all open requests. A few kilobytes of a file can decode to many megabytes.
MAX_HELD_BYTES = 2 * 2**30
# Short inputs may use this much more, so that long ones cannot shut them out.
_RESERVE_BYTES = 2**29


class MediaOptions(Options):
    @property
    def has_media(self) -> bool:
        return True


@dataclass(frozen=True)
class PipelineCall:
    """What a user of the pipeline would write as `pipeline(inputs, **arguments)`. For the rest, see Work."""

    inputs: Any
    arguments: Json = field(default_factory=dict)
    max_rows: int = 1
    is_long: bool = False
    notes: Json = field(default_factory=dict)


class PipelineTask(Task):
    description: ClassVar[TaskDescription]
    pipeline_class: ClassVar[Any]
    prepare_threads = "many"

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.media = spec, spec.settings.media_reader()
        self._preprocessors = load_preprocessors(self.description, spec.folder, spec)
        loaded = load_for(self.description, spec)
        self.model, self._heads = loaded.model, HeadCheck(self.description, loaded.lacking)
        self._heads.check_start(spec)
        self.parameter_count, self.capacity = loaded.parameter_count, spec.settings.max_batch or 128
        self.bank = AdapterBank(self.model, loaded.merged)
        self.pipelines: dict[str | None, Any] = {None: self._pipeline(self._preprocessors)}
        self._executor = PipelineExecutor(self.model, self.bank)
        self._held: weakref.WeakSet[Work] = weakref.WeakSet()
        self._holding, self._one_long_input = Lock(), Lock()

    @abstractmethod
    def call(self, options: Any, pipeline: Any) -> PipelineCall:
        """Check an instance and decode its media, raising BadRequest."""

    def result(self, work: Work, outputs: Outputs) -> Json:
        """The prediction, from what `forward` gave for each piece."""
        given = outputs if isinstance(work.pipeline, ChunkPipeline) else outputs[0]
        return {"output": work.pipeline.postprocess(given, **work.postprocess_options)}

    def accept_adapter(self, adapter: Adapter) -> None:
        """Read what else the task needs from an adapter's folder, or raise ModelError."""

    def prepare(self, options: Any) -> Work:
        self._heads.check_request(options)
        pipeline = self.pipelines[options.adapter]
        call = self.call(options, pipeline)
        # Private by its name, but transformers documents it as what every pipeline implements.
        before, during, after = pipeline._sanitize_parameters(**call.arguments)
        # The spectrogram of a long recording takes a gigabyte for a moment.
        with self._one_long_input if call.is_long else nullcontext():
            made = pipeline.preprocess(call.inputs, **before)
            pieces = [made] if isinstance(made, Mapping) else list(made)
        adapter = self.bank[options.adapter] if options.adapter else None
        work = Work(pipeline, adapter, pieces, during, after, call.max_rows, call.is_long, call.notes)
        with self._holding:
            room = MAX_HELD_BYTES + (0 if work.is_long else _RESERVE_BYTES)
            if sum(each.size for each in self._held) + work.size > room:
                raise Overloaded("too much decoded media is waiting for the model; try again")
            self._held.add(work)
        return work

    def size_of(self, work: Work) -> int:
        return work.size

    def add(self, job: Job) -> None:
        self._executor.add(job)

    def remove(self, job: Job) -> None:
        self._executor.remove(job)

    def step(self) -> list[Event]:
        return [self._event(job, outputs) for job, outputs in self._executor.step()]

    def stats(self) -> dict[str, float]:
        return self._executor.stats()

    def load_adapter(self, name: str, folder: Path) -> None:
        check_adapter_task(read_config(folder / ADAPTER_CONFIG), folder, self.description)
        pipeline = self._pipeline(
            load_preprocessors(self.description, folder, self.spec, self._preprocessors)
        )
        with self._heads.loading(self.bank, name, folder) as adapter:
            self.accept_adapter(adapter)
        self.pipelines[name] = pipeline

    def unload_adapter(self, name: str) -> None:
        self.bank.unload(name)
        del self.pipelines[name]

    def _pipeline(self, preprocessors: Json) -> Any:
        # Left to itself, a pipeline moves the model to the first GPU.
        device = None if getattr(self.model, "hf_device_map", None) else self.model.device
        return self.pipeline_class(model=self.model, device=device, **preprocessors)

    def _event(self, job: Job, outputs: Outputs | MarulaError) -> Event:
        if isinstance(outputs, MarulaError):
            return job.event(error=outputs)
        try:
            return job.event(result=self.result(job.work, outputs))
        except Exception as error:
            return job.event(error=explain(error, "reading the model's output"))
