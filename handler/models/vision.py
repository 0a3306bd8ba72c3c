"""A multimodal model's vision tower, and how its features enter the language model."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.bank import Adapter, AdapterBank
from ..kernels import portable
from ..kernels.interface import AttentionLayer, KernelBackend
from .processors import MODEL_TYPES
from .tower_kernels import TowerKernels

# What the tower takes for one tile: an image, or a part of one that it encodes alone.
TileInputs = dict[str, Tensor]

# The most that Gemma 4's processor can be set to.
_GEMMA4_IMAGE_TOKENS = 1120
# Pixel values in one call of the tower. A CPU gains nothing from larger batches, which outgrow its caches.
_BATCH_VALUES = {"cpu": 2**19, "cuda": 2**24, "mps": 2**22}
# The most that Qwen's published processors give an image, which is more than any other family's.
_LARGEST_IMAGE_TOKENS = 16384


def takes_images(model: Any) -> bool:
    return model.config.model_type in MODEL_TYPES and hasattr(model.base_model, "get_image_features")


class VisionTower:
    def __init__(
        self, model: Any, language_model: nn.Module, bank: AdapterBank, kernels: KernelBackend
    ) -> None:
        self._model, self._language_model, self._bank = model, language_model, bank
        self._dtype = kernels.activation_type(model.dtype)
        on_numba = model.device.type == "cpu" and kernels is not portable
        self._quicker = partial(TowerKernels, kernels, model.dtype) if on_numba else nullcontext
        config = model.config
        self.model_type, self.image_token = config.model_type, config.image_token_id
        self.input_names = set(inspect.signature(model.base_model.get_image_features).parameters)
        # Where an image's tokens attend to one another both ways, the most that one image has. Else 0.
        self.bidirectional_tokens = 0
        if self.model_type == "gemma3":
            self.bidirectional_tokens = config.mm_tokens_per_image
        elif self.model_type == "gemma4" and config.text_config.use_bidirectional_attention == "vision":
            self.bidirectional_tokens = _GEMMA4_IMAGE_TOKENS

    def is_bidirectional(self, layer: AttentionLayer) -> bool:
        """Gemma 4's layers without a window stay causal."""
        return bool(self.bidirectional_tokens and (layer.window or self.model_type == "gemma3"))

    def position_ids(self, tokens: list[int], grids: list[Tensor]) -> list[list[int]] | None:
        """[axis, token] for multimodal RoPE, from each image's `image_grid_thw`. Any thread may ask."""
        if not hasattr(self._model.base_model, "get_rope_index"):
            return None
        ids = torch.tensor([tokens])
        positions, _ = self._model.base_model.get_rope_index(
            ids, mm_token_type_ids=(ids == self.image_token).int(), image_grid_thw=torch.cat(grids)
        )
        return list(positions[:, 0].tolist())

    def parts(self) -> list[nn.Module]:
        """The tower and its projector."""
        return [each for each in self._model.base_model.children() if each is not self._language_model]

    def workspace_bytes(self, context_length: int) -> int:
        """An estimate of the most memory that `encode` takes: a layer's activations in its largest call."""
        config = self._model.config
        vision = config.vision_config
        # Qwen2-VL has its own names for these.
        width = getattr(vision, "embed_dim", vision.hidden_size)
        inner = getattr(vision, "intermediate_size", 4 * width)
        patches = _BATCH_VALUES[self._model.device.type] // (3 * vision.patch_size**2)
        mask = 0
        if self.model_type.startswith("qwen"):
            tokens = min(context_length, _LARGEST_IMAGE_TOKENS)
            patches = max(patches, tokens * vision.spatial_merge_size**2)
        elif self.model_type == "mistral3":
            patches = (vision.image_size // vision.patch_size) ** 2
            mask = 2 * patches**2
        # RoPE and the norms work on float32 copies, and a gated MLP holds three of its wide tensors.
        return int(patches * 8 * width * 4 + (patches * 3 * inner + mask) * self._dtype.itemsize)

    def adapted(self, adapter: Adapter | None) -> AbstractContextManager[None]:
        """The context in which `encode` uses this adapter."""
        return self._bank.route([(adapter, 1)])

    @torch.inference_mode()
    def encode(self, tiles: list[TileInputs]) -> list[Tensor]:
        """Each tile's [level, token, width]. Level 0 is its embeddings, and the rest are DeepStack's."""
        features: dict[int, Tensor] = {}
        with self._quicker():
            for batch in self._batches(tiles):
                inputs = {name: self._joined([tiles[index][name] for index in batch]) for name in tiles[0]}
                output = self._model.base_model.get_image_features(**inputs, return_dict=True)
                levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
                for place, index in enumerate(batch):
                    features[index] = torch.stack([level[place].flatten(0, -2) for level in levels])
        return [features[index] for index in range(len(tiles))]

    def _batches(self, tiles: list[TileInputs]) -> Iterator[list[int]]:
        alike: dict[torch.Size, list[int]] = defaultdict(list)
        for index, tile in enumerate(tiles):
            alike[tile["pixel_values"].shape].append(index)
        # Pixtral joins a batch into one sequence, whose masked attention costs the square of its length.
        most = 0 if "image_sizes" in tiles[0] else _BATCH_VALUES[self._model.device.type]
        for shape, indices in alike.items():
            size = max(1, most // shape.numel())
            yield from (indices[first : first + size] for first in range(0, len(indices), size))

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        dtype = self._dtype if tensors[0].is_floating_point() else None
        return torch.cat([each.to(self._model.device, dtype) for each in tensors])

    @contextmanager
    def with_features(self, rows: list[int], features: Tensor) -> Iterator[None]:
        """Give these rows of the step, in rising order, their [level, row, width] of an image."""
        index = torch.tensor(rows)

        def overwrite(module: nn.Module, args: Any, embeddings: Tensor) -> None:
            embeddings[0, index.to(embeddings.device)] = features[0].to(embeddings)

        def add_deepstack(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            mask = torch.zeros(kwargs["inputs_embeds"].shape[:2], dtype=torch.bool).index_fill_(
                1, index, True
            )
            kwargs.update(visual_pos_masks=mask, deepstack_visual_embeds=list(features[1:]))

        with ExitStack() as stack:
            stack.enter_context(self._model.get_input_embeddings().register_forward_hook(overwrite))
            if len(features) > 1:
                hook = self._language_model.register_forward_pre_hook(add_deepstack, with_kwargs=True)
                stack.enter_context(hook)
            yield
