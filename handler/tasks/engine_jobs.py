"""The jobs that a task has on an autoregressive engine, from `add` to their last event."""

import time
from typing import Protocol

from ..engine.sampling import SampledToken
from ..engine.sequence import Engine, Sequence
from ..messages import Event
from .answer import Answer
from .base import Job


class EngineWork(Protocol):
    """What such a job's `work` is."""

    sequence: Sequence
    answer: Answer

    def take(self, job: Job, sampled: list[SampledToken]) -> Event | None:
        """Add a step's tokens to the answer."""


class EngineJobs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: dict[Sequence, Job] = {}
        self._prompt_tokens = self._completion_tokens = 0

    def add(self, job: Job) -> None:
        sequence: Sequence = job.work.sequence
        self._jobs[sequence] = job
        self._prompt_tokens += len(sequence.source) or sequence.prompt_length
        self._engine.add(sequence)

    def remove(self, job: Job) -> None:
        if self._jobs.pop(job.work.sequence, None):
            self._engine.remove(job.work.sequence)

    def step(self) -> list[Event]:
        events = []
        for sequence, sampled in self._engine.step():
            job = self._jobs[sequence]
            if sequence.failure:
                events.append(job.event(error=sequence.failure))
                self.remove(job)
                continue
            if job.first_output_at is None:
                job.started_at, job.first_output_at = sequence.started_at or job.started_at, time.monotonic()
            work: EngineWork = job.work
            answer, before = work.answer, work.answer.completion_tokens
            if event := work.take(job, sampled):
                events.append(event)
            self._completion_tokens += answer.completion_tokens - before
            if answer.finished:
                self.remove(job)
        return events

    def stats(self) -> dict[str, float]:
        return self._engine.stats() | {
            "prompt_tokens_total": self._prompt_tokens,
            "completion_tokens_total": self._completion_tokens,
        }
