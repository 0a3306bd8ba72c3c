"""Defaults of the Hugging Face libraries that do not suit a server."""

import logging
import os
import sys
from contextlib import ExitStack
from typing import Any, NoReturn

from transformers.utils import is_env_variable_true, is_kernels_available
from transformers.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

_HUB_KERNELS = "USE_HUB_KERNELS"


def set_library_defaults() -> ExitStack:
    """Call it before peft or bitsandbytes is imported, and before a load.

    As a context manager, the result puts back what was there.
    """
    undo = ExitStack()
    if is_progress_bar_enabled() and not (sys.stderr and sys.stderr.isatty()):
        disable_progress_bar()
        undo.callback(enable_progress_bar)
    generation_log = logging.getLogger("transformers.generation.utils")
    generation_log.addFilter(_is_worth_logging)
    undo.callback(generation_log.removeFilter, _is_worth_logging)
    # A Hub kernel is code that is downloaded and run, and a config.json can name one.
    if _HUB_KERNELS not in os.environ:
        os.environ[_HUB_KERNELS] = "NO"
        undo.callback(os.environ.pop, _HUB_KERNELS, None)
    if is_kernels_available() and not is_env_variable_true(_HUB_KERNELS):
        import kernels
        from transformers.integrations import hub_kernels

        # That variable is not heeded for attention kernels, nor by the import of bitsandbytes.
        for module, name in ((kernels, "get_kernel"), (hub_kernels, "get_kernel_hub")):
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, _refuse_kernel)
        logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
    return undo


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Whisper would log this for each window of a request that has max_tokens."""
    return not str(record.msg).startswith("Both `max_new_tokens`")


def _refuse_kernel(*arguments: Any, **options: Any) -> NoReturn:
    raise ValueError("Hub kernels are off; set USE_HUB_KERNELS=YES to allow them")
