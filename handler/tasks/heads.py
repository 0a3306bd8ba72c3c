"""A pretrained base lacks a trained head, so it answers only with an adapter that brings one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..adapters.bank import Adapter, AdapterBank
from ..adapters.tensors import some
from ..descriptions import TaskDescription
from ..errors import BadRequest, ModelError
from .base import ModelSpec, Options


@dataclass(frozen=True)
class HeadCheck:
    task: TaskDescription
    # The head's tensors that the base's files do not hold.
    lacking: list[str]

    def check_start(self, spec: ModelSpec) -> None:
        if self.lacking and not (spec.adapters or spec.settings.adapter_root):
            raise ModelError(
                f"{spec.folder} has no trained classification head: it lacks {some(self.lacking)}. "
                "Serve a fine-tuned model, or add an adapter that was saved with its head."
            )

    def check_request(self, options: Options) -> None:
        if options.adapter is None and self.lacking:
            raise BadRequest("the base model has no trained head, so name an adapter", "adapter")

    @contextmanager
    def loading(self, bank: AdapterBank, name: str, folder: Path) -> Iterator[Adapter]:
        """Loads an adapter that completes the head. It is unloaded again if the block refuses it."""
        adapter = bank.load(name, folder)
        try:
            if untrained := [tensor for tensor in self.lacking if tensor not in adapter.supplies]:
                # PEFT has task types for text alone.
                task_type = "" if self.task.media else f"with task_type {self.task.adapter_type}, and "
                raise ModelError(
                    f"neither the base nor the adapter in {folder} has {some(untrained)}, so the head would "
                    f"be random. Train {task_type}with those modules in modules_to_save."
                )
            yield adapter
        except ModelError:
            bank.unload(name)
            raise
