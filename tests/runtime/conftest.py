from typing import ClassVar

import pytest

from marula.descriptions import TEXT_GENERATION
from marula.errors import BadRequest, ModelError
from marula.registry import Registry
from marula.runtime import Runtime
from marula.settings import Settings
from marula.tasks.base import Options, Task


class EchoOptions(Options):
    prompt: str
    steps: int = 1
    weight: float = 1
    loud: bool = False
    extra: dict | None = None


class Echo(Task):
    """Answers with its prompt and its adapter's note after some steps. Certain prompts make it fail."""

    options = EchoOptions
    warm_up_instance: ClassVar = {"prompt": "warm"}
    parameter_count = 1_234_567

    def __init__(self, spec):
        self.capacity = spec.settings.max_batch or 8
        self.jobs, self.notes, self.loads = {}, {}, 0

    def prepare(self, options):
        if options.prompt.startswith("crash in prepare"):
            raise KeyError(options.prompt)
        if not options.prompt:
            raise BadRequest("it is empty", "prompt")
        assert options.adapter is None or options.adapter in self.notes
        return options

    def add(self, job):
        if job.work.prompt.startswith("crash in add"):
            raise ValueError(job.work.prompt)
        self.jobs[job] = job.work.steps

    def remove(self, job):
        del self.jobs[job]

    def step(self):
        events = []
        for job in list(self.jobs):
            if job.work.prompt.startswith("crash in step"):
                raise ValueError(job.work.prompt)
            if job.work.prompt == "allocate":
                import torch

                torch.empty(2**60, dtype=torch.uint8)
            self.jobs[job] -= 1
            if not self.jobs[job]:
                self.remove(job)
                note = job.work.adapter and self.notes[job.work.adapter]
                events.append(job.event(result={"text": job.work.prompt, "note": note}))
        return events

    def load_adapter(self, name, folder):
        note = (folder / "adapter_model.safetensors").read_text()
        if note == "broken":
            raise ModelError(f"the adapter in {folder} is broken")
        self.notes[name] = note
        self.loads += 1

    def unload_adapter(self, name):
        assert all(job.work.adapter != name for job in self.jobs)
        del self.notes[name]


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts a Runtime around the Echo task, with the given settings."""
    monkeypatch.setattr(Registry, "load", lambda self, name: Echo)
    monkeypatch.setattr("marula.runtime.check_spec", lambda spec: TEXT_GENERATION)
    (tmp_path / "model").mkdir()
    started = []

    def start(**settings):
        given = {"model": str(tmp_path / "model"), "task": "text-generation", "cache_dir": tmp_path / "cache"}
        started.append(Runtime(Settings(**given | settings)))
        return started[-1]

    yield start
    for runtime in started:
        runtime.close()


@pytest.fixture
def finish():
    """Steps a runtime until it is idle, and returns the events."""

    def finish(runtime):
        events = []
        while runtime.busy:
            events += runtime.step()
        return events

    return finish
