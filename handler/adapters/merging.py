"""Folding an adapter into dense weights through PEFT, for the kinds that cannot be applied row by row."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import ModelError
from .base_model import BaseModel, features
from .config import read_adapter_config
from .layouts import for_this_class
from .tensors import PEFT_PREFIX, Tensors, read_tensors, some, sort_tensors


@dataclass(frozen=True)
class MergedAdapter:
    """An AdapterBank loads it as an adapter that does nothing, and the runtime refuses `base`."""

    folder: Path
    # The model's tensors that it replaced whole.
    supplies: frozenset[str]


@torch.no_grad()
def merge_adapter(model: Any, folder: Path) -> MergedAdapter:
    """Merge in place. Weights that were tied stay tied only if the adapter leaves them equal."""
    from peft import PeftConfig, PeftModel, set_peft_model_state_dict

    config, tensors = read_adapter_config(folder), read_tensors(folder)
    config.check_supported(folder)
    base = BaseModel(model)
    changes, tensors = for_this_class(config, tensors, base)
    saved = sort_tensors(tensors, config.model_copy(update=changes), base.current_name)
    _resize(base, saved.base | saved.copies)
    # PEFT looks for a saved module under its current name only.
    tensors = {
        PEFT_PREFIX + base.current_name(key.removeprefix(PEFT_PREFIX)): each for key, each in tensors.items()
    }
    ties = dict(getattr(model, "all_tied_weights_keys", {}))
    try:
        peft_config = PeftConfig.from_pretrained(str(folder))
        if peft_config.is_prompt_learning or peft_config.is_adaption_prompt:
            raise ModelError(f"the adapter in {folder} is {config.peft_type}, which Marula does not support")
        vars(peft_config).update(changes)
        wrapped = PeftModel(model, peft_config)
        report = set_peft_model_state_dict(wrapped, tensors)
        if report.unexpected_keys:
            raise ModelError(
                f"the adapter in {folder} has tensors that match nothing: {some(report.unexpected_keys)}"
            )
        if lacking := [
            key for key in report.missing_keys if ".default" in key and "trainable_tokens" not in key
        ]:
            raise ModelError(f"the adapter in {folder} lacks these tensors: {some(lacking)}")
        _untie(wrapped)
        with warnings.catch_warnings():
            # Its advice on tied weights does not apply: `_untie` and `_tie_if_equal` see to them.
            warnings.filterwarnings("ignore", ".*`tie_word_embeddings=")
            merged = wrapped.eval().merge_and_unload(safe_merge=True)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ImportError) as error:
        raise ModelError(
            f"PEFT cannot merge the adapter in {folder}: {' '.join(str(error).split())[:300]}"
        ) from None
    _tie_if_equal(merged, ties)
    merged.eval().requires_grad_(False)
    return MergedAdapter(folder, frozenset(saved.base | saved.copies))


def _resize(base: BaseModel, whole: Tensors) -> None:
    """Give the model the adapter's vocabulary or number of labels, which PEFT expects of its caller."""
    model = base.model
    sizes = [len(whole[key]) for table in base.token_tables if (key := f"{table}.weight") in whole]
    if sizes and sizes[0] != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(sizes[0], mean_resizing=False)
    head, weight = base.modules[base.head], whole.get(f"{base.head}.weight")
    if model.get_output_embeddings() is None and weight is not None and len(weight) != features(head)[0]:
        device, has_bias = head.weight.device, head.bias is not None
        model.set_submodule(
            base.head, nn.Linear(head.in_features, len(weight), has_bias, device, model.dtype)
        )
        model.config.num_labels = model.num_labels = len(weight)


def _untie(model: nn.Module) -> None:
    """A merge into one of two tied weights must not reach the other."""
    seen: set[int] = set()
    for module in model.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.data_ptr() in seen:
            module.weight = nn.Parameter(weight.clone(), requires_grad=False)
        elif weight is not None:
            seen.add(weight.data_ptr())


def _tie_if_equal(model: Any, pairs: dict[str, str]) -> None:
    if not pairs:
        return
    equal = all(torch.equal(model.get_parameter(tied), model.get_parameter(pairs[tied])) for tied in pairs)
    model.all_tied_weights_keys = pairs if equal else {}
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = equal
    for tied, source in model.all_tied_weights_keys.items():
        owner, _, attribute = tied.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(source))
