"""Loading a model straight into packed layers."""

import copy
from dataclasses import replace
from typing import Any

import torch

from ..adapters.config import adapter_to_merge
from ..adapters.merging import merge_if_needed
from ..kernels.linear import PackedLinear, pack_linears
from ..storage import FolderSource
from ..weights.sets import read_headers, weight_sets
from .base import ModelSpec
from .loading import load_model

_HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def load_packed(auto_class: Any, spec: ModelSpec) -> Any:
    """The model with its linear layers packed, and its `parameter_count` from before that.

    Packed layers compute in float32 from 16-bit weights, so for float32 on a CPU such a checkpoint is never
    widened whole: that would take three times the memory.
    """
    narrow = _stored_half_type(spec)
    model = load_model(auto_class, replace(spec, dtype=narrow or spec.dtype))
    model = merge_if_needed(model, spec.settings, spec.adapters)
    model.parameter_count = model.num_parameters()
    pack_linears(model, dtype=spec.dtype if narrow else None)
    if narrow:
        _widen_the_rest(model)
    return model


def _stored_half_type(spec: ModelSpec) -> torch.dtype | None:
    """The 16-bit type of every tensor in the checkpoint, where loading it as that loses nothing."""
    plain = spec.settings.quantization in (None, "int8") and not adapter_to_merge(
        spec.settings, spec.adapters
    )
    if (
        not plain
        or spec.settings.trust_remote_code
        or (spec.device.type, spec.dtype) != ("cpu", torch.float32)
    ):
        return None
    source = FolderSource(spec.folder)
    sets = weight_sets(source)
    if any(each.pickled for each in sets):
        return None
    headers = [header for each in sets for header in read_headers(source, each).values()]
    types = {tensor.dtype for header in headers for tensor in header.tensors}
    return _HALF_TYPES.get(types.pop()) if len(types) == 1 else None


def _widen_the_rest(model: Any) -> None:
    computed = [name for name, buffer in model.named_buffers() if buffer.dtype in _HALF_TYPES.values()]
    computed = sorted(set(computed) - model.state_dict().keys())
    model.float()
    for module in model.modules():
        if isinstance(module, PackedLinear):
            module.pose_as(torch.empty(0))
    for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
        if config is not None:
            config.dtype = torch.float32
    if computed:
        from accelerate import init_empty_weights

        # These were rounded when the model computed them, so they are computed again.
        with init_empty_weights(include_buffers=False):
            exact = type(model)(copy.deepcopy(model.config))
        for name in computed:
            model.get_buffer(name).copy_(exact.get_buffer(name))
