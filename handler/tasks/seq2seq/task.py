"""The seq2seq task: encoder-decoder models."""

import math
from pathlib import Path
from typing import ClassVar

from ...adapters.bank import AdapterBank
from ...descriptions import SEQ2SEQ
from ...engine.build import build_engine
from ...messages import Event, Json
from ...models.loading import load_for
from ..adapter_files import adapter_generation_config, adapter_tokenizer
from ..base import Job, ModelSpec, Task
from ..engine_jobs import EngineJobs
from ..loading import load_tokenizer
from .requests import MAX_BEAMS, Reader, Seq2SeqOptions, Seq2SeqWork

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
        self._jobs = EngineJobs(self.engine)

    def describe(self) -> Json:
        return self._reader.describe() | {"engine": self.engine.describe()}

    def stats(self) -> dict[str, float]:
        return self._jobs.stats()

    def prepare(self, options: Seq2SeqOptions) -> Seq2SeqWork:
        reader = self._adapter_readers.get(options.adapter, self._reader)
        work = reader.read(options, self._bank[options.adapter] if options.adapter else None)
        self.engine.check_room(work.sequence)
        return work

    def places(self, job: Job) -> int:
        search = job.work.sequence.beam_search
        return math.ceil(search.width * min(self.capacity / _MOST_ROWS, 1)) if search else 1

    def add(self, job: Job) -> None:
        self._jobs.add(job)

    def remove(self, job: Job) -> None:
        self._jobs.remove(job)

    def step(self) -> list[Event]:
        return self._jobs.step()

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
