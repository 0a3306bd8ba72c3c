"""Loading a checkpoint's names and shapes alone, to learn whether its tensors would be refused."""

import re
from typing import Any

import torch

from ..descriptions import TaskDescription
from ..quantization.base import stored_config
from ..storage import Source
from ..weights.formats import COMPILED_PREFIX, stored_tensors
from .classes import model_class, skeleton_of
from .strictness import lacking_tensors, refuse_unread, without_load_report


def dry_run(task: TaskDescription, config: Any, source: Source) -> Any:
    """Raise what the loading pipeline would, and return the class that it would load.

    The tensors of a pickled or quantized checkpoint are not judged.
    """
    tensors = stored_tensors(source)
    auto_class = model_class(task, config, [each.name for each in tensors])
    if tensors and not stored_config(config):
        with without_load_report():
            model, report = type(skeleton_of(auto_class, config, False)).from_pretrained(
                None,
                config=config,
                state_dict={each.name: torch.empty(each.shape, device="meta") for each in tensors},
                key_mapping={re.escape(COMPILED_PREFIX): ""},
                device_map="meta",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        lacking_tensors(report, source.uri, task.head_modules)
        refuse_unread(report["unexpected_keys"], model, source.uri)
    return auto_class
