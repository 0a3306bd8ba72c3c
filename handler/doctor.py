"""What this machine can do, and what to do about each thing that it cannot."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from . import __version__
from .errors import MarulaError
from .settings import Settings, load_settings
from .storage.progress import format_size
from .torchserve.launcher import JAVA_ADVICE, OLDEST_JAVA, find_java

LOW_DISK_BYTES = 10 * 10**9
_SHOWN_LIBRARIES = ("torch", "transformers", "peft", "torchserve")
_EXTRAS_FOR_DEVELOPERS = ("all", "test")


@dataclass(frozen=True)
class Finding:
    """An error stops Marula from serving. A warning takes a feature away, or may soon."""

    severity: Literal["ok", "warning", "error"]
    place: str
    detail: str
    remedy: str | None = None


def examine() -> Iterator[Finding]:
    yield Finding("ok", "marula", f"{__version__} on Python {platform.python_version()}")
    yield _java()
    yield from _libraries()
    try:
        settings = load_settings()
    except MarulaError as error:
        yield Finding("error", "settings", str(error), "Correct or unset that variable.")
        settings = load_settings(environ={})
    yield _disk("cache", settings.cache_dir, "MARULA_CACHE_DIR")
    yield _disk("temporary files", Path(tempfile.gettempdir()), "TMPDIR")
    try:
        yield from _devices(settings)
    except (ImportError, OSError, RuntimeError) as error:
        yield Finding("error", "devices", f"torch fails: {error}", "Reinstall torch for this machine.")


def _java() -> Finding:
    if java := find_java():
        return Finding("ok", "java", f"{java}, version {OLDEST_JAVA} or newer")
    remedy = f"{JAVA_ADVICE}. Check JAVA_HOME, or serve with --backend embedded."
    return Finding("warning", "java", "missing or too old, so TorchServe cannot run", remedy)


def _libraries() -> Iterator[Finding]:
    package = metadata.distribution("marula")
    requirements = [Requirement(line) for line in package.requires or ()]
    for needed in requirements:
        if needed.marker is None:
            finding = _library(needed, needed.name, "error")
            if finding.remedy or needed.name in _SHOWN_LIBRARIES:
                yield finding
    for extra in package.metadata.get_all("Provides-Extra", []):
        for needed in requirements:
            wanted = needed.marker and needed.marker.evaluate({"extra": extra})
            if wanted and extra not in _EXTRAS_FOR_DEVELOPERS:
                yield _library(needed, f"extra {extra}", "warning")


def _library(needed: Requirement, place: str, severity: Literal["warning", "error"]) -> Finding:
    remedy = f"pip install '{needed.name}{needed.specifier}'"
    try:
        version = metadata.version(needed.name)
    except metadata.PackageNotFoundError:
        return Finding(severity, place, f"{needed.name} is not installed", remedy)
    if not needed.specifier.contains(version, prereleases=True):
        return Finding(severity, place, f"{needed.name} {version} is outside {needed.specifier}", remedy)
    return Finding("ok", place, version if place == needed.name else f"{needed.name} {version}")


def _disk(place: str, folder: Path, variable: str) -> Finding:
    existing = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding("error", place, f"{folder} cannot be written", f"Set {variable} to another folder.")
    free = shutil.disk_usage(existing).free
    detail = f"{format_size(free)} free in {folder}"
    if free < LOW_DISK_BYTES:
        return Finding("warning", place, detail, f"Free some space, or set {variable} to a larger disk.")
    return Finding("ok", place, detail)


def _devices(settings: Settings) -> Iterator[Finding]:
    import psutil
    import torch

    from . import devices

    def describe(device: torch.device, name: str, used: int, reserved: int) -> Finding:
        precision = str(devices.choose_dtype("auto", device, None)).removeprefix("torch.")
        memory = f"{format_size(used)} used, {format_size(reserved)} reserved"
        free = format_size(devices.free_memory(device))
        return Finding("ok", str(device), f"{name}; {memory}, {free} free; precision auto is {precision}")

    devices.limit_threads()
    memory = psutil.virtual_memory()
    cpu = f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    yield describe(torch.device("cpu"), cpu, memory.total - memory.available, memory.total - memory.free)
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        name, reserved = torch.cuda.get_device_name(index), torch.cuda.memory_reserved(index)
        yield describe(torch.device("cuda", index), name, total - free, reserved)
    if torch.backends.mps.is_available():
        used, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
        yield describe(torch.device("mps"), "Apple GPU", used, reserved)
    if shutil.which("nvidia-smi") and not torch.cuda.is_available():
        detail = f"an NVIDIA driver is installed, but torch {torch.__version__} finds no GPU"
        remedy = "Install a CUDA build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES."
        yield Finding("warning", "cuda", detail, remedy)
    try:
        devices.choose_device(settings.device)
    except MarulaError as error:
        yield Finding("error", "device", str(error), "Unset MARULA_DEVICE.")
