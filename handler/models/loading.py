"""The one loading pipeline: place, read and quantize, merge, repack, and let go of the files."""

import copy
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers.quantizers import AutoHfQuantizer

from ..adapters.config import adapter_to_merge, reason_to_merge
from ..adapters.merging import MergedAdapter, merge_adapter
from ..descriptions import TaskDescription
from ..errors import ModelError
from ..kernels.linear import pack_linears
from ..kernels.memory import keep_freed_memory, weights_end_to_end
from ..quantization.base import QuantizationMode, choose_mode, stored_config
from ..storage import FolderSource
from ..transformers_internals import weight_conversions
from ..weights.configs import CONFIG, read_config
from ..weights.formats import COMPILED_PREFIX, stored_tensor_names
from ..weights.kind import architecture_of, has_foreign_head
from .classes import model_class, skeleton_of
from .files import config_and_options, explained, load_config, load_generation_config, weight_options
from .half_precision import stored_half_type, widen
from .mapped_files import MappedFiles
from .placement import place, refuse_offloading, weight_bytes
from .spec import ModelSpec
from .strictness import lacking_tensors, refuse_unread, without_load_report

log = logging.getLogger(__name__)

# transformers would apply an adapter that lies beside the weights. Marula applies adapters itself.
_NO_ADAPTER = {"subfolder": CONFIG}


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    # The name of the mode, if there is one.
    quantization: str | None
    # As the plain model counts them. Quantized and repacked weights are no parameters.
    parameter_count: int
    # The tensors that the checkpoint was allowed to lack, and did. Their values mean nothing.
    lacking: list[str]
    # The default adapter, if it works only when merged. Give it to the AdapterBank.
    merged: MergedAdapter | None


def load_for(task: TaskDescription, spec: ModelSpec, repack: bool = True, stock: bool = False) -> LoadedModel:
    """Load the class that the task's description calls for."""
    config, source = load_config(spec), FolderSource(spec.folder)
    auto_class = model_class(task, config, stored_tensor_names(source))
    loaded = load(auto_class, spec, task.head_modules, repack, stock)
    if has_foreign_head(task, architecture_of(read_config(spec.folder / CONFIG))):
        # The stored head was trained for another task, so an adapter must bring this task's.
        names = skeleton_of(auto_class, config, spec.settings.trust_remote_code).state_dict()
        head = {name for name in names if name.partition(".")[0] in task.head_modules}
        return replace(loaded, lacking=sorted(head.union(loaded.lacking)))
    return loaded


@weights_end_to_end()
def load(
    auto_class: Any,
    spec: ModelSpec,
    may_lack: Collection[str] = (),
    repack: bool = True,
    stock: bool = False,
    **options: Any,
) -> LoadedModel:
    """Load a transformers model onto its device, quantized as the settings or the checkpoint say.

    A tensor that the checkpoint lacks, or holds in another shape, is refused, unless it belongs to a module
    named in `may_lack`. So is one that the model would leave unread. `options` go to `from_pretrained`.
    With `stock`, a mode keeps the layers of the library that it quantizes with, so the model can be saved.
    """
    files = weight_options(spec.folder)
    if "config" in options:
        config = copy.deepcopy(options.pop("config"))
    else:
        config, options = config_and_options(spec, **options)
    mode = choose_mode(spec.settings.quantization, stored_config(config), spec.dtype)
    to_merge = None if mode.name else adapter_to_merge(spec.settings, spec.adapters)

    with explained(f"the {mode.name} model in {spec.folder}" if mode.name else str(spec.folder)):
        # transformers passes over one that it cannot read, and the model then stops at other tokens.
        load_generation_config(spec.folder)
        skeleton = skeleton_of(auto_class, config, spec.settings.trust_remote_code)
        repacks_as_stored = repack and not to_merge and not mode.stored and mode.name in (None, "int8", "fp8")
        half_type = stored_half_type(spec, skeleton) if repacks_as_stored else None
        mode = replace(mode, dtype=half_type) if half_type else mode
        placement = place(weight_bytes(skeleton, mode), spec.device)
        read = _Reader(auto_class, spec, config, mode, may_lack, placement | files | options)
        model = (mode.load_stock if stock else mode.load_model)(read, config).eval().requires_grad_(False)

    merged = None
    if to_merge:
        log.info("Merging the adapter into the weights: it uses %s", reason_to_merge(to_merge))
        merged = merge_adapter(model, to_merge)
    parameter_count = (model if merged else skeleton).num_parameters()
    if repack:
        pack_linears(model, dtype=spec.dtype if half_type else None)
    if half_type:
        widen(model, spec)
    read.mapped.detach(model)
    keep_freed_memory()
    return LoadedModel(model, mode.name, parameter_count, read.lacking, merged)


class _Reader:
    """The strict `from_pretrained` that a quantization mode calls, and what it found."""

    def __init__(
        self,
        auto_class: Any,
        spec: ModelSpec,
        config: Any,
        mode: QuantizationMode,
        may_lack: Collection[str],
        options: dict[str, Any],
    ) -> None:
        self._auto_class, self._spec, self._config, self._mode = auto_class, spec, config, mode
        self._may_lack, self._options = may_lack, options
        self.lacking: list[str] = []
        self.mapped = MappedFiles()

    def __call__(self, **mode_options: Any) -> Any:
        folder, mode, stored = self._spec.folder, self._mode, stored_config(self._config)
        # transformers would skip the quantization, and read the packed tensors as plain ones.
        if stored and not AutoHfQuantizer.supports_quant_method(stored):
            raise ModelError(f"{folder} is quantized with {mode.name}, which no installed package reads")
        fixed = {
            "config": self._config,
            "dtype": mode.dtype,
            "trust_remote_code": self._spec.settings.trust_remote_code,
            "weights_only": True,
            "adapter_kwargs": _NO_ADAPTER,
            "ignore_mismatched_sizes": True,
            "output_loading_info": True,
        }
        renaming = {"key_mapping": {re.escape(COMPILED_PREFIX): ""}}
        with without_load_report():
            model, report = self._auto_class.from_pretrained(
                folder, **renaming | self._options | mode_options | fixed
            )
        _forget_renaming(model)
        refuse_offloading(model)
        self.lacking = lacking_tensors(report, folder, self._may_lack)
        refuse_unread(report["unexpected_keys"], model, folder)
        _leave_unquantized(model, self.lacking, mode.dtype)
        self.mapped.note(model)
        return model


def _forget_renaming(model: Any) -> None:
    """`save_pretrained` undoes the renamings of the load, and an export should not have that prefix."""
    used = weight_conversions(model)
    used[:] = [each for each in used if each.source_patterns != [re.escape(COMPILED_PREFIX)]]


def _leave_unquantized(model: Any, lacking: list[str], dtype: torch.dtype) -> None:
    """An adapter brings these layers, so a quantizer had no weights to put in its own kind of layer."""
    for name in (each.removesuffix(".weight") for each in lacking if each.endswith(".weight")):
        layer = model.get_submodule(name)
        if isinstance(layer, nn.Linear) and not type(layer).__module__.startswith(
            ("torch.", "transformers.")
        ):
            shape = layer.in_features, layer.out_features, layer.bias is not None
            model.set_submodule(name, nn.Linear(*shape, layer.weight.device, dtype))
