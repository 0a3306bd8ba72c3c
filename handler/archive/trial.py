"""Serves an archive for `marula verify`, without running anything that the archive carries."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.machinery import all_suffixes
from pathlib import Path

from ..messages import Json
from ..settings import ARCHIVE_SETTINGS, GARDEN_TASKS, Settings, load_settings, variables_of
from ..torchserve.config import serving_files
from ..torchserve.launcher import TorchServe
from .layout import MANIFEST
from .manifest import Manifest
from .read import archive_settings


@dataclass(frozen=True)
class TrialServer:
    served: Json
    predict: Callable[[list[Json]], list[Json]]


def neutral_environment() -> dict[str, str]:
    """This environment, less whatever would serve something other than the archive says."""
    overriding = {name for setting in (*ARCHIVE_SETTINGS, "adapter_root") for name in variables_of(setting)}
    return {name: value for name, value in os.environ.items() if name not in overriding}


def trial_environment(settings: Settings) -> dict[str, str]:
    quiet = {} if settings.log_level == "debug" else {"MARULA_LOG_LEVEL": "warning"}
    return neutral_environment() | quiet | {"MARULA_TRUST_REMOTE_CODE": str(settings.trust_remote_code)}


def stage(folder: Path, manifest: Manifest, target: Path, trusted: bool) -> None:
    """Make `target` an unpacked archive with this release's entry file, and links to the packed models.

    TorchServe puts it on Python's path, so files that could be imported are left out unless they are trusted.
    """
    inside = tuple(f"{each}/" for each in manifest.settings.folders)
    files = {
        name: listed
        for name, listed in manifest.files.items()
        if name.startswith(inside) and (trusted or not name.lower().endswith(tuple(all_suffixes())))
    }
    texts = serving_files("verified")
    for name in (*files, *texts):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    for name in files:
        (target / name).symlink_to((folder / name).absolute())
    for name, text in texts.items():
        (target / name).write_text(text, encoding="utf-8")
    # Model Garden's replies leave out the scores that are compared, and so may those of hooks.
    task = manifest.settings.task
    native = manifest.settings.model_copy(
        update={"task": GARDEN_TASKS.get(task, task) if task else None, "hooks": None}
    )
    (target / MANIFEST).write_bytes(manifest.model_copy(update={"files": files, "settings": native}).encode())


@contextmanager
def on_torchserve(staged: Path, environ: dict[str, str]) -> Iterator[TrialServer]:
    with TorchServe(staged, environ) as server:
        yield TrialServer(
            server.wait_until_ready(), lambda instances: server.predict({"instances": instances})
        )


@contextmanager
def in_process(staged: Path, environ: dict[str, str]) -> Iterator[TrialServer]:
    from ..runtime import Runtime

    with closing(Runtime(load_settings(archive=archive_settings(staged), environ=environ))) as runtime:
        yield TrialServer(runtime.describe(), runtime.predict)
