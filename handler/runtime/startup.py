"""From settings to a loaded task, with the downloads and the slow imports side by side."""

import atexit
import gc
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

from ..settings import Settings
from ..tasks.base import ModelSpec
from ..weights.configs import CONFIG, read_config
from ..weights.sources import Sources, resolve_sources

_SLOW_IMPORTS = ("torch", "transformers.modeling_utils", "transformers.models.auto.tokenization_auto")

# Otherwise native libraries, such as Triton, print a list of leaked objects after the last line of the log.
atexit.register(gc.unfreeze)


def fetch_while_importing(settings: Settings) -> Sources:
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
            sources = resolve_sources(settings)
        except BaseException:
            failed.set()
            raise
        imported.result()
    return sources


def specify(sources: Sources, gpu_id: int | None) -> ModelSpec:
    from .. import devices

    devices.limit_threads()
    settings, config = sources.settings, read_config(sources.model / CONFIG)
    device = devices.choose_device(settings.device, gpu_id)
    dtype = devices.choose_dtype(settings.precision, device, config.get("dtype") or config.get("torch_dtype"))
    return ModelSpec(sources.model, settings, device, dtype, sources.adapters)
