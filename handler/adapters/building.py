"""Checking an adapter's tensors against the base, and turning them into edits of its modules."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import ModelError
from .adapter import Adapter, Edit, LowRank, linear
from .base_model import BaseModel, features, is_linear, with_tensors
from .config import AdapterConfig
from .tensors import SavedTensors, Tensors, some


class _Builder:
    def __init__(self, folder: Path, config: AdapterConfig, saved: SavedTensors, base: BaseModel) -> None:
        self.folder, self.config, self.saved, self.base = folder, config, saved, base
        # By module: the tensors that stand in for the base's. A linear weight is [out, in].
        self.own: dict[str, Tensors] = defaultdict(dict)
        self.edits: dict[str, Edit] = defaultdict(Edit)

    def refuse(self, reason: str) -> ModelError:
        return ModelError(f"the adapter in {self.folder} {reason}")

    def check_names(self) -> None:
        saved, base = self.saved, self.base
        # An expert sees only some tokens, in its own order, so nothing tells whose rows they are.
        if experts := [name for name in (*saved.lora, *saved.copies) if ".experts." in name]:
            raise self.refuse(f"changes single experts, which needs marula export --merge: {some(experts)}")
        strays = [name for name in (*saved.lora, *saved.token_rows) if name not in base.modules]
        strays += [name for name in saved.base | saved.copies if name not in base.shapes]
        if strays:
            raise self.refuse(
                f"has tensors that match nothing in {type(base.model).__name__}: {some(strays)}. "
                "Was it trained on another model, or for another task?"
            )
        adaptable = dict.fromkeys(
            name
            for name, each in base.model.named_modules()
            if is_linear(each) or isinstance(each, nn.Embedding)
        )
        others = [name for name in (*saved.lora, *saved.token_rows) if name not in adaptable]
        if others := others or [name for name in saved.lora if base.is_router(name)]:
            raise self.refuse(
                f"targets modules that are neither linear nor embeddings, which needs marula export --merge: "
                f"{some(others)}"
            )
        if self.config.target_modules and self.config.target_modules != "all-linear":
            targets = dict.fromkeys(filter(self.config.targets, adaptable))
            if lacking := [name for name in targets if name not in saved.lora]:
                raise self.refuse(f"lacks the LoRA tensors of these target modules: {some(lacking)}")
            tied = (base.head, *base.token_tables) if self.config.ensure_weight_tying else ()
            if unasked := [name for name in saved.lora if name not in targets and name not in tied]:
                raise self.refuse(f"has tensors for modules that its config does not target: {some(unasked)}")
        if self.config.modules_to_save:
            wanted = (name for name, _ in base.skeleton.named_parameters(remove_duplicate=False))
            if lacking := [name for name in wanted if self.config.saves(name) and name not in saved.copies]:
                raise self.refuse(f"lacks these tensors of its modules_to_save: {some(lacking)}")
        if self.config.trainable_token_indices and not saved.token_rows:
            raise self.refuse("lacks the rows of its trainable_token_indices")

    def take_whole_tensors(self) -> None:
        tied = {other: value for name, value in self.saved.base.items() for other in self.base.tied_to(name)}
        for name, tensor in (tied | self.saved.base | self.saved.copies).items():
            owner, _, attribute = name.rpartition(".")
            module, shape = self.base.modules[owner], self.base.shapes[name]
            resizable = owner == self.base.head or owner in self.base.token_tables
            if tensor.shape != shape and not (resizable and tensor.ndim and tensor.shape[1:] == shape[1:]):
                raise self.refuse(f"has {name} as {list(tensor.shape)}, but the model's is {list(shape)}")
            if attribute == "weight" and isinstance(self.base.skeleton.get_submodule(owner), Conv1D):
                tensor = tensor.T
            dtype = self.base.model.dtype if is_linear(module) else getattr(module, attribute).dtype
            tensor = tensor.to(self.base.device(module), dtype, copy=True)
            # PEFT often saves an embedding that training never changed.
            if not self.base.holds(module, attribute, tensor):
                self.own[owner][attribute] = tensor

    def take_token_rows(self) -> None:
        for owner, rows in self.saved.token_rows.items():
            indices = self.config.token_indices(owner)
            tied = [name.removesuffix(".weight") for name in self.base.tied_to(f"{owner}.weight")]
            apart = [name for name in tied if name in self.saved.token_rows or self.config.saves(name)]
            weight = self.tensor_of(owner, "weight")
            if not indices and apart:
                continue
            if rows.shape != (len(indices), weight.shape[1]) or not all(
                0 <= i < len(weight) for i in indices
            ):
                raise self.refuse(f"has trainable_token_indices that do not fit {owner}")
            weight = weight.to(self.base.model.dtype, copy=True)
            weight[indices] = rows.to(weight)
            for name in (owner, *(name for name in tied if name not in apart)):
                self.own[name]["weight"] = weight.to(self.base.device(self.base.modules[name]))

    def tensor_of(self, owner: str, attribute: str) -> Any:
        """A module's tensor as this adapter sees it."""
        module = self.base.modules[owner]
        if attribute in self.own.get(owner, ()):
            return self.own[owner][attribute]
        if attribute == "weight" and is_linear(module):
            return self.base.dense_weight(module)
        return getattr(module, attribute, None)

    def replace_modules(self) -> None:
        for owner, tensors in self.own.items():
            module, edit = self.base.modules[owner], self.edits[owner]
            if is_linear(module):
                weight, bias = tensors.get("weight"), self.tensor_of(owner, "bias")
                if bias is not None and len(bias) != self.features(owner)[0]:
                    raise self.refuse(f"resizes only one of {owner}.weight and {owner}.bias")
                if weight is None:
                    edit.shift = bias.float() - module.bias.float()
                else:
                    edit.replacement = partial(linear, weight, None if bias is None else bias.to(weight))
            elif next(module.children(), None) is None and owner:
                edit.replacement = with_tensors(module, tensors).forward
            else:
                raise self.refuse(f"changes {owner}.{some(tensors)}, which needs marula export --merge")

    def features(self, owner: str) -> tuple[int, int]:
        module, weight = self.base.modules[owner], self.own.get(owner, {}).get("weight")
        if weight is None:
            return features(module)
        rows, columns = weight.shape
        return (rows, columns) if is_linear(module) else (columns, rows)

    def add_lora(self, owner: str, parts: Tensors) -> None:
        module, edit = self.base.modules[owner], self.edits[owner]
        (outputs, inputs), rank = self.features(owner), self.config.rank(owner)
        wanted: dict[str, list[int]] = {"a": [rank, inputs], "b": [outputs, rank]}
        wanted |= {"bias": [outputs]} if self.config.lora_bias else {}
        wanted |= {"magnitude": [outputs]} if self.config.use_dora else {}
        found = {part: list(tensor.shape) for part, tensor in parts.items()}
        if found != wanted:
            raise self.refuse(
                f"has LoRA tensors {found} for {owner}, but its config and the model need {wanted}"
            )

        device, scaling = self.base.device(module), self.config.scaling(owner)
        parts = {part: tensor.to(device, torch.float32, copy=True) for part, tensor in parts.items()}
        a, b = parts["a"], parts["b"] * scaling
        if "bias" in parts:
            edit.shift = parts["bias"] * scaling + (0 if edit.shift is None else edit.shift)
        if "magnitude" in parts:
            self.add_magnitude(owner, parts["magnitude"], b @ a)
        dtype = torch.float32 if device.type == "cpu" else self.base.model.dtype
        b = b * getattr(module, "embed_scale", 1)
        edit.low_rank = LowRank(a.to(dtype).contiguous(), b.to(dtype).contiguous())

    def add_magnitude(self, owner: str, magnitude: Tensor, change: Tensor) -> None:
        """DoRA gives each output's weights a trained length. The bias is not scaled with them."""
        module, edit = self.base.modules[owner], self.edits[owner]
        weight, bias = self.tensor_of(owner, "weight"), self.tensor_of(owner, "bias")
        edit.scale = magnitude / ((weight if is_linear(module) else weight.T).float() + change).norm(dim=1)
        if bias is not None:
            bias_in_output = module.bias if edit.replacement is None else bias
            edit.shift = bias.float() - edit.scale * bias_in_output.float()

    def new_size(self, owner: str, axis: int) -> int | None:
        size = self.features(owner)[axis]
        return None if size == features(self.base.modules[owner])[axis] else size

    def adapter(self, name: str) -> Adapter:
        base, edits = self.base, self.edits
        tables = [owner for owner in edits if isinstance(base.modules[owner], nn.Embedding)]
        adapter = Adapter(
            name,
            self.folder,
            {base.modules[owner]: edit for owner, edit in edits.items()},
            mixes_when_padded=all(owner in base.token_tables for owner in tables),
            supplies=frozenset(self.saved.base | self.saved.copies),
        )
        if self.own:
            readers = [
                owner for owner in base.token_tables if not owner.endswith("shared")
            ] or base.token_tables
            adapter.output_size = self.new_size(base.head, 0)
            readable = min((self.features(owner)[1] for owner in readers), default=0)
            if readers and readable != features(base.modules[readers[0]])[1]:
                adapter.input_size = readable
            if adapter.output_size and base.model.get_output_embeddings() is not None:
                if adapter.output_size > readable:
                    raise self.refuse(f"adds tokens to {base.head}, but not to {some(readers)}")
                if hasattr(base.model, "final_logits_bias"):
                    raise self.refuse(
                        "changes a vocabulary that is fixed in this model; use marula export --merge"
                    )
        return adapter


@torch.no_grad()
def build_adapter(
    name: str, folder: Path, config: AdapterConfig, saved: SavedTensors, base: BaseModel
) -> Adapter:
    builder = _Builder(folder, config, saved, base)
    builder.check_names()
    builder.take_whole_tensors()
    builder.take_token_rows()
    builder.replace_modules()
    for owner, parts in saved.lora.items():
        builder.add_lora(owner, parts)
    return builder.adapter(name)
