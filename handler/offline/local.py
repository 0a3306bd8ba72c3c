"""Runs `marula batch` on this machine."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from ..archive.locating import served_settings
from ..errors import MarulaError
from ..messages import without_lazy
from ..runtime import Runtime
from ..runtime.hooks import Hooks
from ..storage.fingerprint import fingerprint
from ..storage.shipping import model_files
from ..weights.sources import name_base
from ..worker.hooked import postprocessed
from .batch import Answering
from .feeding import answers_of
from .instances import Instances, Reading
from .output import Answer
from .rows import Row, Rows

_SHAPE_ANSWERS = {"task", "precision", "quantization", "max_model_len", "truncate", "adapter_root"}


class LocalHost:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._settings, self._name = served_settings(flags)

    def identity(self) -> object:
        """By content, so that a model may be moved between two runs."""
        settings = name_base(self._settings)

        def version(uri: str) -> str:
            source = settings.fetcher().source(uri)
            return fingerprint(source.only(model_files(source)))

        adapters = {name: version(uri) for name, uri in settings.named_adapters.items()}
        hooks = settings.hooks and version(settings.hooks)
        return [version(str(settings.model)), adapters, hooks, settings.model_dump(include=_SHAPE_ANSWERS)]

    @contextmanager
    def start(self, rows: Rows, reading: Reading) -> Iterator[tuple[Instances, Answering]]:
        with closing(Runtime(self._settings, name=self._name)) as runtime:
            instances = Instances(type(runtime.task), reading, rows, runtime.hooks)

            def answering(left: Iterator[Row]) -> Iterator[list[Answer]]:
                for answers in answers_of(runtime, left, instances.of):
                    yield [(row, _prediction(runtime.hooks, row, outcome)) for row, outcome in answers]

            yield instances, answering


def _prediction(hooks: Hooks, row: Row, outcome: Any) -> Any:
    if isinstance(outcome, MarulaError):
        return outcome
    if not hooks.postprocess:
        return without_lazy(outcome)
    try:
        return json.loads(postprocessed(hooks, outcome, row.value, 0))
    except MarulaError as error:
        return error
