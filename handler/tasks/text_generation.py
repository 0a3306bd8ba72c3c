"""The text-generation task, one request at a time through `generate`."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import AutoModelForCausalLM

from ..errors import BadRequest, ModelError
from ..messages import Event, Json
from .base import Job, ModelSpec, Task
from .generation_options import TextGenerationOptions
from .loading import load_model, load_tokenizer


class TextGeneration(Task):
    options = TextGenerationOptions
    warm_up_instance: ClassVar[Json] = {"prompt": "Hello", "max_tokens": 2}

    def __init__(self, spec: ModelSpec) -> None:
        self.model = load_model(AutoModelForCausalLM, spec)
        self.tokenizer = load_tokenizer(spec.folder, spec)
        self.parameter_count = self.model.num_parameters()
        self.capacity = spec.settings.max_batch or 64
        self.jobs: dict[Job, list[int]] = {}

    def describe(self) -> Json:
        return {"chat": bool(self.tokenizer.chat_template)}

    def prepare(self, options: TextGenerationOptions) -> Any:
        if options.messages:
            messages = [message.model_dump(exclude_none=True) for message in options.messages]
            ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        else:
            ids = self.tokenizer(options.prompt)["input_ids"]
        if not ids:
            raise BadRequest("it holds no tokens", "prompt")
        return ids, options.max_tokens or max(1, min(options.max_length or 256, 256) - len(ids))

    def add(self, job: Job) -> None:
        self.jobs[job] = []

    def remove(self, job: Job) -> None:
        del self.jobs[job]

    def step(self) -> list[Event]:
        events = []
        for job, output in list(self.jobs.items()):
            ids, limit = job.work
            before = self.tokenizer.decode(output).rstrip("\ufffd")
            output.append(int(self.model.generate(torch.tensor([ids + output]), max_new_tokens=1)[0, -1]))
            text, result = self.tokenizer.decode(output).rstrip("\ufffd"), None
            if len(output) == limit:
                counts = {"prompt_tokens": len(ids), "completion_tokens": len(output)}
                result = {"text": text, "finish_reason": "length"} | counts
                self.remove(job)
            events.append(job.event({"text": text[len(before) :]}, result))
        return events

    def load_adapter(self, name: str, folder: Path) -> None:
        raise ModelError("adapters are not supported")

    def unload_adapter(self, name: str) -> None:
        raise ModelError("adapters are not supported")
