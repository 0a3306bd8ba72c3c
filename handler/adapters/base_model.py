"""What an adapter needs to know of its base, whichever way the base's layers are packed or quantized."""

import copy
import itertools
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from ..torch_internals import copy_with_tensors
from .tensors import Tensors


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, Conv1D) or (hasattr(module, "in_features") and hasattr(module, "out_features"))


def features(module: Any) -> tuple[int, int]:
    """(out, in) of a linear module. An embedding counts as one that takes one-hot rows."""
    if isinstance(module, nn.Embedding):
        return module.weight.shape[1], module.weight.shape[0]
    return (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)


def with_tensors(module: nn.Module, tensors: Tensors) -> nn.Module:
    """A twin of a leaf module, such as a norm or an embedding, that has other tensors."""
    twin = copy_with_tensors(module, tensors)
    # accelerate's dispatch leaves a `forward` that is bound to the original.
    vars(twin).pop("forward", None)
    return twin


class BaseModel:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))

    @cached_property
    def skeleton(self) -> Any:
        """The model as transformers builds it, with no data: the layout that saved tensors follow."""
        with torch.device("meta"):
            return type(self.model)(copy.deepcopy(self.model.config))

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}

    @cached_property
    def head(self) -> str:
        """The module that writes the logits."""
        linear = [name for name, module in self.modules.items() if is_linear(module)]
        output = self.model.get_output_embeddings()
        return next((name for name in linear if self.modules[name] is output), linear[-1])

    @cached_property
    def token_tables(self) -> list[str]:
        """The embeddings that read token ids. An encoder-decoder model has several."""
        try:
            first = self.model.get_input_embeddings()
        except NotImplementedError:
            # Many models of images and sounds have none.
            return []
        names = [name for name, module in self.modules.items() if module is first]
        names += [tied.removesuffix(".weight") for name in names for tied in self.tied_to(f"{name}.weight")]
        names += [name for name in self.modules if name.endswith(".embed_tokens")]
        return [name for name in dict.fromkeys(names) if isinstance(self.modules.get(name), nn.Embedding)]

    @cached_property
    def _renamings(self) -> list[Any]:
        return [each for each in get_model_conversion_mapping(self.model) if isinstance(each, WeightRenaming)]

    def current_name(self, tensor: str) -> str:
        """Earlier releases of transformers gave some modules other names, such as all of Gemma 3's."""
        if tensor.rpartition(".")[0] in self.modules:
            return tensor
        renamed: str = rename_source_key(tensor, self._renamings, [])[0]
        return renamed if renamed.rpartition(".")[0] in self.modules else tensor

    def is_router(self, name: str) -> bool:
        """Whether a linear module goes on to choose experts, as Llama 4's does. No edit fits its output."""
        return hasattr(self.modules[name], "top_k")

    def tied_to(self, tensor: str) -> list[str]:
        """The other names of a tensor."""
        sources: dict[str, str] = getattr(self.model, "all_tied_weights_keys", None) or {}
        source = sources.get(tensor, tensor)
        return [name for name in (source, *sources) if sources.get(name, name) == source and name != tensor]

    def device(self, module: nn.Module) -> torch.device:
        tensors = itertools.chain(module.parameters(), module.buffers(), self.model.parameters())
        return next(tensors).device

    def dense_weight(self, module: Any) -> Tensor:
        """The [out, in] weight of a linear module or an embedding."""
        if hasattr(module, "dense_weight"):
            return module.dense_weight()
        if isinstance(module, Conv1D | nn.Embedding):
            return module.weight.T
        if type(module) is nn.Linear:
            return module.weight
        # Another library's quantized layer. Its answer to the identity is its weight, in any storage format.
        identity = torch.eye(module.in_features, dtype=self.model.dtype, device=self.device(module))
        columns = module.forward(identity).float()
        return (columns if module.bias is None else columns - module.bias).T

    def holds(self, module: Any, attribute: str, tensor: Tensor) -> bool:
        """Whether the module has these very values already. A linear weight is given as [out, in]."""
        if attribute != "weight" or not is_linear(module):
            return torch.equal(tensor, getattr(module, attribute).to(tensor))
        # Unpacking a large head is slow, and its first column nearly always settles the matter.
        first = torch.eye(1, tensor.shape[1]).to(tensor)
        if module.bias is None and not torch.equal(module.forward(first)[0].to(tensor), tensor[:, 0]):
            return False
        return torch.equal(tensor, self.dense_weight(module).to(tensor))
