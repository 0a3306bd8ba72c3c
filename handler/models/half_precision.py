"""Serving a 16-bit checkpoint in float32 on a CPU, without ever widening it whole.

Repacked layers compute in float32 from 16-bit weights. So the model is loaded as it is stored and repacked,
and only the rest is widened. Widening first would take three times the memory.
"""

import copy
import re
from typing import Any

import torch
from safetensors import safe_open

from ..kernels.linear import PackedLinear
from ..storage import FolderSource
from ..transformers_internals import patterns_not_in_checkpoint
from ..weights.formats import stored_tensors
from ..weights.header import Tensor
from .spec import ModelSpec

_HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def stored_half_type(spec: ModelSpec, skeleton: Any) -> torch.dtype | None:
    """The checkpoint's 16-bit type, where loading it as that and calling `widen` loses nothing."""
    if spec.settings.trust_remote_code or (spec.device.type, spec.dtype) != ("cpu", torch.float32):
        return None
    # Marian computes its position tables as parameters, and they would be rounded.
    computed = patterns_not_in_checkpoint(skeleton)
    if any(re.search(pattern, name) for pattern in computed for name, _ in skeleton.named_parameters()):
        return None
    tensors = _stored_floats(spec)
    types = {tensor.dtype for tensor in tensors} - {"F32"}
    names = skeleton.state_dict().keys()
    # A float32 vector, such as a recurrent layer's decay, is read again. A bias is repacked with its layer.
    rereadable = all(
        len(each.shape) <= 1 and each.name in names and not each.name.endswith(".bias")
        for each in tensors
        if each.dtype == "F32"
    )
    return _HALF_TYPES.get(types.pop()) if len(types) == 1 and rereadable else None


def widen(model: Any, spec: ModelSpec) -> None:
    """Make float32 all that was not repacked, with the values that a float32 load would give it."""
    computed = {name for name, buffer in model.named_buffers() if buffer.dtype in _HALF_TYPES.values()}
    computed -= model.state_dict().keys()
    model.float()
    for module in model.modules():
        if isinstance(module, PackedLinear):
            module.pose_as(torch.empty(0))
        if getattr(getattr(module, "config", None), "dtype", None):
            module.config.dtype = torch.float32
    state = model.state_dict()
    for tensor in _stored_floats(spec):
        if tensor.dtype == "F32":
            with safe_open(spec.folder / tensor.file, "pt") as file:
                state[tensor.name].copy_(file.get_tensor(tensor.name))
    if computed:
        from accelerate import init_empty_weights

        # These were rounded when the model computed them, so they are computed again.
        with init_empty_weights(include_buffers=False):
            exact = type(model)(copy.deepcopy(model.config))
        for name in computed:
            model.get_buffer(name).copy_(exact.get_buffer(name))


def _stored_floats(spec: ModelSpec) -> list[Tensor]:
    return [tensor for tensor in stored_tensors(FolderSource(spec.folder)) if "F" in tensor.dtype]
