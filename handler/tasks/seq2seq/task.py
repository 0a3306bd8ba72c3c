"""The seq2seq task. Jobs join and leave between steps, and each step writes one token for every live row."""

import logging
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...adapters.bank import AdapterBank
from ...descriptions import SEQ2SEQ
from ...devices import free_memory
from ...engine.sampling import sample
from ...errors import BadRequest
from ...messages import Event, Json
from ...models.loading import load_for
from ..adapter_files import adapter_generation_config, adapter_tokenizer
from ..base import Job, ModelSpec, Task
from ..loading import load_tokenizer
from .decoders import SharedDecoder, SoloDecoder, agree, encode
from .fusion import fuse_t5_modules
from .layout import layout_of
from .requests import MAX_BEAMS, Reader, Seq2SeqOptions, Work

log = logging.getLogger(__name__)

# Rows in one step, beams included. Each holds a float for every token of the vocabulary.
_MOST_ROWS = 16 * MAX_BEAMS
# A step encodes about this many source tokens at most, so that running answers do not stall for long.
_SOURCE_TOKENS_A_STEP = 2048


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
        fuse_t5_modules(model)
        self._bank = AdapterBank(model, loaded.merged)
        self._solo = SoloDecoder(model, self._bank)
        self._slots, self._shared = self._plan_decoding()
        self._waiting: dict[Job, None] = {}
        self._running: dict[Job, None] = {}
        self._totals = {"prompt_tokens_total": 0, "completion_tokens_total": 0}

    @torch.no_grad()
    def _plan_decoding(self) -> tuple[int, SharedDecoder | None]:
        """How many tokens' keys and values fit, and the decoder that shares steps, if it suits the model."""
        model, device = self.model, self.spec.device
        layout, config = layout_of(model), model.config.get_text_config(decoder=True)
        dtype = torch.float32 if device.type == "cpu" else self.spec.dtype
        values = (
            len(layout.layers) * layout.heads * layout.head_size
            if layout
            else config.num_hidden_layers * config.hidden_size
        )
        budget = self.spec.settings.kv_cache_size or free_memory(device) // 2
        useful = max(self.capacity, _MOST_ROWS) * (self._reader.input_limit + self._reader.output_limit)
        slots = min(useful, budget // (2 * values * dtype.itemsize))
        if layout is None:
            reason = f"Marula does not know the decoder of {type(model).__name__}"
        elif len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            reason = "the model spans several devices"
        elif agree(shared := SharedDecoder(layout, self._bank, slots, device, dtype), self._solo):
            log.info("Requests share decoding steps, with room for %d tokens", slots)
            return slots, shared
        else:
            reason = "the shared decoder's logits differ from the model's own"
        log.warning("Requests take turns instead of sharing steps: %s", reason)
        return slots, None

    def describe(self) -> Json:
        return self._reader.describe() | {"shared_steps": self._shared is not None}

    def stats(self) -> dict[str, float]:
        used = sum(self._room(job.work) for job in self._running)
        return {**self._totals, "kv_blocks_used": used, "kv_blocks_capacity": self._slots}

    def prepare(self, options: Seq2SeqOptions) -> Work:
        reader = self._adapter_readers.get(options.adapter, self._reader)
        work = reader.read(options, self._bank[options.adapter] if options.adapter else None)
        if (room := self._room(work)) > self._slots:
            reason = f"with its prompt and beams it needs room for {room} tokens, and there is {self._slots}"
            raise BadRequest(reason, "max_tokens")
        return work

    def add(self, job: Job) -> None:
        self._waiting[job] = None

    def remove(self, job: Job) -> None:
        self._waiting.pop(job, None)
        self._running.pop(job, None)
        self._decoder(job.work).release(job.work.rows)

    @torch.inference_mode()
    def step(self) -> list[Event]:
        self._admit()
        together = [job for job in self._running if self._decoder(job.work) is self._shared]
        alone = [job for job in self._running if self._decoder(job.work) is self._solo]
        events = []
        if self._shared and together:
            together.sort(key=lambda job: job.work.rows.adapter.uid if job.work.rows.adapter else 0)
            events += self._choose(together, self._shared.logits([job.work.rows for job in together]))
        for job in alone:
            events += self._choose([job], self._solo.logits(job.work.rows))
        for job in [job for job in self._running if job.work.answer.finished]:
            self._totals["completion_tokens_total"] += job.work.answer.completion_tokens
            self.remove(job)
        return events

    def _decoder(self, work: Work) -> Any:
        # The shared decoder reads position tables directly, so it would miss an adapter's change to one.
        adapter = work.rows.adapter
        return self._shared if self._shared and (not adapter or adapter.mixes_when_padded) else self._solo

    def _room(self, work: Work) -> int:
        """The most tokens that it will hold keys and values for. Only shared beams share their source."""
        copies = work.width if self._decoder(work) is self._solo else 1
        return copies * len(work.rows.source) + work.width * work.max_tokens

    def _admit(self) -> None:
        """Start the oldest jobs that have room to finish, so none is ever stopped for want of memory."""
        if not self._waiting:
            return
        room = self._slots - sum(self._room(job.work) for job in self._running)
        rows = max(self.capacity, _MOST_ROWS) - sum(job.work.width for job in self._running)
        tokens, starting = 0, {}
        for job in list(self._waiting):
            room, rows = room - self._room(job.work), rows - job.work.width
            if room < 0 or rows < 0 or tokens >= _SOURCE_TOKENS_A_STEP:
                break
            tokens += len(job.work.rows.source)
            self._running[job] = self._waiting.pop(job)
            starting[job.work.rows] = self._decoder(job.work)
        for each, encoding in encode(self.model, self._bank, list(starting)):
            starting[each].start(each, encoding)
        self._totals["prompt_tokens_total"] += tokens

    def _choose(self, jobs: list[Job], logits: Tensor) -> list[Event]:
        events, single, first = [], {}, 0
        for job in jobs:
            count = len(job.work.rows.tokens)
            if job.work.search:
                events.append(job.work.search_on(job, logits[first : first + count]))
            else:
                single[first] = job
            first += count
        if single:
            draws = [draw for job in single.values() for draw in job.work.draws()]
            choices = sample(logits if len(single) == len(logits) else logits[list(single)], draws)
            for job, choice in zip(single.values(), choices, strict=True):
                job.work.rows.tokens[0].append(choice.token)
                events.append(job.work.take(job, [choice]))
        return [event for event in events if event]

    def load_adapter(self, name: str, folder: Path) -> None:
        reader = self._reader
        tokenizer = adapter_tokenizer(folder, reader.tokenizer, self.spec)
        config = adapter_generation_config(folder, tokenizer, reader.defaults.config, reader.tokenizer)
        if tokenizer is not reader.tokenizer or config is not reader.defaults.config:
            reader = Reader(self.model, tokenizer, config, self.spec.settings.max_model_len)
        self._bank.load(name, folder)
        self._adapter_readers[name] = reader

    def unload_adapter(self, name: str) -> None:
        self._bank.unload(name)
        del self._adapter_readers[name]
