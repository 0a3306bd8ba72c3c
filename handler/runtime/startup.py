"""From settings to a loaded task, with the downloads and the slow imports side by side."""

import atexit
import gc
import importlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ..errors import BadRequest, MarulaError, ModelError
from ..messages import Event
from ..settings import BASE_MODEL, DEFAULT_ADAPTER, Settings
from ..storage.progress import format_size
from ..tasks.base import Job, ModelSpec, Task
from ..tasks.vetting import vet
from ..weights.configs import CONFIG, read_config
from ..weights.sources import Sources, resolve_sources
from .preparer import Preparer

_SLOW_IMPORTS = ("torch", "transformers.modeling_utils", "transformers.models.auto.tokenization_auto")


def fetch_while_importing(settings: Settings) -> Sources:
    # Otherwise native libraries, such as Triton, print a list of leaked objects after the log's last line.
    atexit.register(gc.unfreeze)
    # Both threads need it, and two threads that enter one cycle of imports can see it half done.
    importlib.import_module("huggingface_hub.hf_api")
    failed = threading.Event()

    def import_libraries() -> None:
        # The imports make a million objects that never die, and each collection would walk them all.
        gc.disable()
        try:
            for name in _SLOW_IMPORTS:
                if not failed.is_set():
                    importlib.import_module(name)
        finally:
            gc.freeze()
            gc.enable()

    with ThreadPoolExecutor(1, "marula-imports") as pool:
        imported = pool.submit(import_libraries)
        try:
            sources = resolve_sources(settings, partial(vet, before_importing=imported.result))
        except BaseException:
            failed.set()
            raise
        imported.result()
    return sources


def specify(sources: Sources, gpu_id: int | None, owns_process: bool) -> ModelSpec:
    from .. import devices

    if owns_process:
        devices.limit_threads()
        # Texts are tokenized one at a time, and handing one to a thread pool takes as long as the work.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    settings, config = sources.settings, read_config(sources.model / CONFIG)
    device = devices.choose_device(settings.device, gpu_id)
    dtype = devices.choose_dtype(settings.precision, device, config.get("dtype") or config.get("torch_dtype"))
    return ModelSpec(sources.model, settings, device, dtype, sources.adapters)


def warm_up(task: Task, preparer: Preparer, adapters: list[str], complaint: str) -> None:
    """Answer one request. No client's text is involved, so a failure may show its whole message."""
    for name in [DEFAULT_ADAPTER] if DEFAULT_ADAPTER in adapters else [BASE_MODEL, *adapters[:1]]:
        try:
            instance = task.warm_up_instance | {"adapter": name}
            waiting = preparer.job(Job("warm-up", 0, False, None), instance)
            preparer.prepare(waiting)
            task.add(waiting.job)
            while not any(_is_result(event) for event in task.step()):
                pass
            return
        except BadRequest as error:
            # A classifier's base may have no head of its own.
            if error.field != "adapter":
                raise ModelError(f"{complaint}: {error}") from error
        except MarulaError:
            raise
        except Exception as error:
            raise ModelError(f"{complaint}: {error!r:.400}") from error


def _is_result(event: Event) -> bool:
    if event.error:
        raise event.error
    return event.result is not None


def describe_memory(memory: dict[str, dict[str, int]]) -> str:
    def words(device: str, used: dict[str, int]) -> str:
        allocated, reserved = format_size(used["allocated"]), format_size(used["reserved"])
        return f"{allocated} resident" if device == "cpu" else f"{allocated} allocated, {reserved} reserved"

    return "; ".join(f"{device}: {words(device, used)}" for device, used in memory.items())
