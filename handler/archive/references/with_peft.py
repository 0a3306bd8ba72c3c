"""Has PEFT apply an adapter, and tells what PEFT would pass over with a warning or none."""

import re
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

from ...storage.progress import abridge
from ...weights.kind import HEAD_ADAPTER_TYPES

_DECODER = re.compile(
    r"(model|(?:model\.)?(?:language|text)_model(?:\.model)?)\.(?:layers|embed_tokens|norm)\."
)
# No text passes through these.
_TOWER = re.compile(r"vision|visual|audio|projector|connector")


def apply_adapter(model: Any, folder: Path) -> list[str]:
    """Change `model` in place. Returns the reasons, if any, to doubt that all of the adapter is applied."""
    from peft import PeftConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict

    config, tensors = PeftConfig.from_pretrained(str(folder)), load_peft_weights(str(folder), "cpu")
    config.base_model_name_or_path = None
    # Only the type of a task with a head changes which modules are wrapped.
    config.task_type = config.task_type if config.task_type in HEAD_ADAPTER_TYPES else None
    trained = _decoder_in(key.removeprefix("base_model.model.") for key in tensors)
    own = _decoder_in(name for name, _ in model.named_parameters())
    host = _AsTrained(model, own, trained) if trained and own and trained != own else model
    report = set_peft_model_state_dict(get_peft_model(host, config), tensors)
    if host is not model:
        host.give_back_heads(model)
    model.eval()
    unread = [key for key in report.unexpected_keys if host is model or not _TOWER.search(key)]
    unset = [key for key in report.missing_keys if ".default" in key and "trainable_tokens" not in key]
    return [
        f"{doubt}: {abridge(keys, 4)}"
        for doubt, keys in (("PEFT leaves tensors unread", unread), ("PEFT finds no values for", unset))
        if keys
    ]


def unquantize_saved_layers(model: Any, folder: Path) -> None:
    """PEFT cannot load a whole layer, such as a head, into one of bitsandbytes. Training had it plain too."""
    from peft import load_peft_weights

    tensors = load_peft_weights(str(folder), "cpu")
    dtype = next(each.dtype for each in model.parameters() if each.is_floating_point())
    for name, layer in list(model.named_modules()):
        weight, bias = (tensors.get(f"base_model.model.{name}.{part}") for part in ("weight", "bias"))
        if weight is not None and type(layer).__module__.startswith("bitsandbytes."):
            plain = nn.Linear(weight.shape[1], len(weight), bias is not None, layer.weight.device, dtype)
            plain.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
            model.set_submodule(name, plain)


def switch_off_adapter(models: Iterable[nn.Module]) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    for module in (module for model in models for module in model.modules()):
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            module.enable_adapters(False)


def _decoder_in(names: Iterable[str]) -> str | None:
    return next((found[1] for found in map(_DECODER.match, names) if found), None)


def _head_beside(decoder: str) -> str:
    return "language_model.lm_head" if decoder == "language_model.model" else "lm_head"


class _AsTrained(nn.Module):
    """A model's decoder and head, where they lie in the class that the adapter was trained on."""

    def __init__(self, model: Any, own: str, trained: str) -> None:
        super().__init__()
        modules, head = dict(model.named_modules()), _head_beside(trained)
        heads = {head: _head_beside(own), "score": "score"}
        self._heads = {place: name for place, name in heads.items() if name in modules}
        self._decoder = trained
        for place, name in ({trained: own} | self._heads).items():
            parent = place.rpartition(".")[0]
            if parent and not hasattr(self, parent):
                self.add_module(parent, nn.Module())
            self.set_submodule(place, modules[name])
        tied = model.get_input_embeddings().weight is getattr(modules.get(heads[head]), "weight", None)
        self.config = _Config(tie_word_embeddings=tied)
        self._tied_weights_keys = {f"{head}.weight": f"{trained}.embed_tokens.weight"} if tied else {}

    def get_input_embeddings(self) -> nn.Module:
        return self.get_submodule(f"{self._decoder}.embed_tokens")

    def give_back_heads(self, model: Any) -> None:
        """PEFT has put wrappers in their places here."""
        for place, name in self._heads.items():
            model.set_submodule(name, self.get_submodule(place))


class _Config(SimpleNamespace):
    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))
