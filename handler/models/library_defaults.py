"""Defaults of the Hugging Face libraries that do not suit a server."""

import functools
import logging
import os
import sys
from typing import Any, NoReturn

from transformers.utils import is_env_variable_true, is_kernels_available
from transformers.utils.logging import disable_progress_bar


@functools.cache
def set_library_defaults() -> None:
    """Call it before peft or bitsandbytes is imported."""
    if not (sys.stderr and sys.stderr.isatty()):
        disable_progress_bar()
    # A Hub kernel is code that is downloaded and run, and a config.json can name one.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    if is_kernels_available() and not is_env_variable_true("USE_HUB_KERNELS"):
        import kernels
        from transformers.integrations import hub_kernels

        # That variable is not heeded for attention kernels, nor by the import of bitsandbytes.
        kernels.get_kernel = hub_kernels.get_kernel_hub = _refuse_kernel
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def _refuse_kernel(*arguments: Any, **options: Any) -> NoReturn:
    raise ValueError("Hub kernels are off; set USE_HUB_KERNELS=YES to allow them")
