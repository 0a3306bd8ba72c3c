"""The seq2seq task: encoder-decoder models."""

import math
from pathlib import Path
from typing import ClassVar

from ...adapters.bank import AdapterBank
from ...descriptions import SEQ2SEQ
from ...engine.build import build_engine
from ...engine.sequence import Sequence
from ...messages import Event, Json
from ...models.loading import load_for
from ..adapter_files import adapter_generation_config, adapter_tokenizer
from ..base import Job, ModelSpec, Task
from ..loading import load_tokenizer
from .requests import MAX_BEAMS, Reader, Seq2SeqOptions, Work

# Rows in one step, beams included. Each holds a float for every token of the vocabulary.
_MOST_ROWS = 16 * MAX_BEAMS


class Seq2Seq(Task):
    options = Seq2SeqOptions
    prepare_threads = "one"
    warm_up_instance: ClassVar[Json] = {"prompt": "A", "max_tokens": 2}

    def __init__(self, spec: ModelSpec) -> None:
        loaded = load_for(SEQ2SEQ, spec)
        model = loaded.model
        self.spec, self.model = spec, model
        self.parameter_count = loaded.parameter_count
        self.capacity = spec.settings.max_batch or 64
        tokenizer = load_tokenizer(spec.folder, spec)
        self._reader = Reader(model, tokenizer, model.generation_config, spec.settings.max_model_len)
        self._adapter_readers: dict[str | None, Reader] = {}
        if languages := self._reader.languages.names:
            vars(self)["warm_up_instance"] = self.warm_up_instance | {"target_lang": languages[0]}
        self._bank = AdapterBank(model, loaded.merged)
        rows = max(self.capacity, _MOST_ROWS)
        self.engine = build_engine(model, self._bank, spec.settings, rows, loaded.quantization)
        self._jobs: dict[Sequence, Job] = {}
        self._totals = {"prompt_tokens_total": 0, "completion_tokens_total": 0}

    def describe(self) -> Json:
        return self._reader.describe() | {"engine": self.engine.describe()}

    def stats(self) -> dict[str, float]:
        return self.engine.stats() | self._totals

    def prepare(self, options: Seq2SeqOptions) -> Work:
        reader = self._adapter_readers.get(options.adapter, self._reader)
        work = reader.read(options, self._bank[options.adapter] if options.adapter else None)
        self.engine.check_room(work.sequence)
        return work

    def places(self, job: Job) -> int:
        search = job.work.sequence.beam_search
        return math.ceil(search.width * min(self.capacity / _MOST_ROWS, 1)) if search else 1

    def add(self, job: Job) -> None:
        self._jobs[job.work.sequence] = job
        self._totals["prompt_tokens_total"] += len(job.work.sequence.source)
        self.engine.add(job.work.sequence)

    def remove(self, job: Job) -> None:
        if self._jobs.pop(job.work.sequence, None):
            self._totals["completion_tokens_total"] += job.work.answer.completion_tokens
            self.engine.remove(job.work.sequence)

    def step(self) -> list[Event]:
        events = []
        for sequence, sampled in self.engine.step():
            job = self._jobs[sequence]
            if event := job.work.take(job, sampled):
                events.append(event)
            if job.work.answer.finished:
                self.remove(job)
        return events

    def load_adapter(self, name: str, folder: Path) -> None:
        reader = self._reader
        tokenizer = adapter_tokenizer(folder, reader.tokenizer, self.spec)
        config = adapter_generation_config(folder, tokenizer, reader.defaults.config, reader.tokenizer)
        if tokenizer is not reader.tokenizer or config is not reader.defaults.config:
            reader = Reader(self.model, tokenizer, config, self.spec.settings.max_model_len)
        self._bank.load(name, folder)
        self._adapter_readers[name] = reader
        self.engine.update_adapters()

    def unload_adapter(self, name: str) -> None:
        self._bank.unload(name)
        del self._adapter_readers[name]
        self.engine.update_adapters()
