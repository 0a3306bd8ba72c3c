"""Runs `marula batch` on this machine."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from ..archive.read import archive_settings, open_archive
from ..runtime import Runtime
from ..settings import load_settings
from ..storage.fingerprint import fingerprint
from ..storage.shipping import model_files
from ..weights.sources import name_base
from ..worker.startup import archive_location
from .batch import Answering
from .feeding import answers_of
from .instances import Instances, Reading
from .rows import Rows

_SHAPE_ANSWERS = {"task", "precision", "quantization", "max_model_len", "adapter_root"}


class LocalBackend:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._settings = load_settings(flags)
        if archive := archive_location(self._settings):
            packed = archive_settings(open_archive(archive, self._settings.fetcher()))
            self._settings = load_settings(flags, packed)

    def identity(self) -> object:
        """By content, so that a model may be moved between two runs."""
        settings = name_base(self._settings)

        def version(uri: str) -> str:
            source = settings.fetcher().source(uri)
            return fingerprint(source.only(model_files(source)))

        adapters = {name: version(uri) for name, uri in settings.named_adapters.items()}
        return [version(str(settings.model)), adapters, settings.model_dump(include=_SHAPE_ANSWERS)]

    @contextmanager
    def start(self, rows: Rows, reading: Reading) -> Iterator[tuple[Instances, Answering]]:
        with closing(Runtime(self._settings)) as runtime:
            instances = Instances(type(runtime.task), reading, rows)
            yield instances, lambda left: answers_of(runtime, left, instances.of)
