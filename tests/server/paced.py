"""A task whose speed, size and failures a request sets, for tests of what lies around the model."""

import time
from pathlib import Path
from typing import ClassVar

from marula.tasks.base import Options, Task


class PacedOptions(Options):
    prompt: str
    steps: int = 1
    pause: float = 0
    padding: int = 0
    fail_at: int | None = None
    # Every later step fails, as after a sticky CUDA error.
    ruin: bool = False


def text_of(prompt, steps):
    return "".join(f"{prompt}{step} " for step in range(steps))


class Paced(Task):
    options = PacedOptions
    warm_up_instance: ClassVar = {"prompt": "warm"}

    def __init__(self, spec):
        self.capacity, self.parameter_count = spec.settings.max_batch or 8, 0
        self.jobs, self.ruined = {}, False

    def prepare(self, options):
        return options

    def add(self, job):
        self.jobs[job] = []

    def remove(self, job):
        del self.jobs[job]

    def step(self):
        time.sleep(max(job.work.pause for job in self.jobs))
        self.ruined |= any(job.work.ruin for job in self.jobs)
        if self.ruined or any(len(parts) == job.work.fail_at for job, parts in self.jobs.items()):
            raise RuntimeError("asked to fail")
        events = []
        for job, parts in list(self.jobs.items()):
            parts.append(f"{job.work.prompt}{len(parts)} " + "x" * job.work.padding)
            result = {"text": "".join(self.jobs.pop(job))} if len(parts) == job.work.steps else None
            events.append(job.event({"text": parts[-1]} if job.stream else None, result))
        return events

    def load_adapter(self, name, folder):
        pass

    def unload_adapter(self, name):
        pass


def environment(folder, model):
    """Register the task in `folder` as another package would, and return the variables that serve it."""
    record = folder / "paced-1.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Name: paced\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[marula.tasks]\npaced = tests.server.paced:Paced\n")
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}", "TASK": "paced", "MODEL_ID": str(model)}
