"""An adapter that was trained on a model's text class, for its multimodal class, and the reverse.

The two classes hold the same decoder under different names, so its tensors and patterns are renamed.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from .base_model import BaseModel, is_linear
from .config import AdapterConfig, selects
from .tensors import PEFT_PREFIX, Tensors, some, sort_tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layout:
    decoder: str
    head: str = "lm_head"

    def rename(self, name: str, to: "_Layout") -> str | None:
        """None for what lies outside the language model."""
        for ours, theirs in ((self.decoder, to.decoder), (self.head, to.head)):
            if f"{name}.".startswith(f"{ours}."):
                return theirs + name.removeprefix(ours)
        return None


_TEXT = _Layout("model")
_LAYOUTS = (
    _Layout("model.language_model"),
    _Layout("model.text_model"),
    _Layout("language_model.model", "language_model.lm_head"),
    _TEXT,
)
# The parts of a multimodal class that no text passes through.
_TOWER = re.compile(r"(model\.)?\w*(vision|visual|audio|projector|connector)\w*\.")


def for_this_class(
    config: AdapterConfig, tensors: Tensors, base: BaseModel
) -> tuple[dict[str, Any], Tensors]:
    """The changes to the config, and the tensors, with which the adapter fits the class of `base`."""
    names = [key.removeprefix(PEFT_PREFIX) for key in tensors]
    served = next((each for each in _LAYOUTS if each.decoder in base.modules), None)
    trained = served and _layout_of(names, base.modules[served.decoder])
    if served is None or trained is None or trained == served:
        return {}, tensors
    named = dict(zip(names, tensors.values(), strict=True))
    if served == _TEXT and (towers := list(filter(_TOWER.match, names))):
        log.info(
            "The model reads only text, so these tensors of the adapter have no effect: %s", some(towers)
        )
        named = {name: tensor for name, tensor in named.items() if not _TOWER.match(name)}
    renamed = {PEFT_PREFIX + (trained.rename(name, served) or name): each for name, each in named.items()}
    return _explicit_config(config, renamed, base, lambda name: served.rename(name, trained)), renamed


def _layout_of(names: list[str], decoder: nn.Module) -> _Layout | None:
    for layout in _LAYOUTS:
        starts = tuple(f"{layout.decoder}.{child}." for child, _ in decoder.named_children())
        if any(name.startswith(starts) for name in names):
            return layout
    return None


def _explicit_config(
    config: AdapterConfig, tensors: Tensors, base: BaseModel, as_trained: Callable[[str], str | None]
) -> dict[str, Any]:
    """Each pattern becomes the list of what it matched in training, under this class's names."""
    saved, extra = sort_tensors(tensors, config, base.current_name), config.model_extra or {}
    whole = [*saved.base, *saved.copies]
    adapted = {*saved.lora, *(name.rpartition(".")[0] for name in saved.base if config.peft_type != "LORA")}
    # A pattern such as "q_proj" also matches in a tower that it never saw. There, the tensors decide.
    present = {
        name.rsplit(".", depth)[0] for name in (*saved.lora, *whole) for depth in range(name.count(".") + 1)
    }
    modules = {name: as_trained(name) or name for name in base.modules if as_trained(name) or name in present}

    def is_target(name: str) -> bool:
        if as_trained(name) is None or config.target_modules == "all-linear":
            return name in adapted
        module = base.modules[name]
        return (is_linear(module) or isinstance(module, nn.Embedding)) and config.targets(modules[name])

    def matching(selection: Any, names: dict[str, str]) -> list[str]:
        return [name for name, trained in names.items() if selects(selection, trained)]

    targets = {name: trained for name, trained in modules.items() if is_target(name)}
    changes: dict[str, Any] = {"target_modules": list(targets)}
    if selection := extra.get("feedforward_modules"):
        changes["feedforward_modules"] = matching(selection, targets)
    if selection := extra.get("target_parameters"):
        parameters = {
            name: as_trained(name) or name for name in base.shapes if name.rpartition(".")[0] in modules
        }
        changes["target_parameters"] = matching(selection, parameters)
        targets |= {name: parameters[name] for name in changes["target_parameters"]}
    if config.rank_pattern:
        changes["rank_pattern"] = _patterns((name, config.rank(each)) for name, each in targets.items())
    if config.alpha_pattern:
        changes["alpha_pattern"] = _patterns((name, config.alpha(each)) for name, each in targets.items())
    if config.modules_to_save:
        changes["modules_to_save"] = matching(config.modules_to_save, modules)
    if isinstance(config.trainable_token_indices, dict):
        indices = {name: config.token_indices(trained) for name, trained in modules.items()}
        changes["trainable_token_indices"] = {name: each for name, each in indices.items() if each}
    resolved = {"exclude_modules", "layers_to_transform", "layers_pattern"} & config.model_fields_set
    return changes | {option: [] for option in resolved}


def _patterns(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    """One pattern for each value: one for each module would make every look-up compile hundreds."""
    names = defaultdict(list)
    for name, value in values:
        names[value].append(re.escape(name))
    return {"|".join(each): value for value, each in names.items()}
