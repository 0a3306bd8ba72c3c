"""A chat's images: read, run through the model's processor, and given their places among the tokens."""

import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from ..engine.sequence import ImageSpan
from ..errors import BadRequest
from ..models.vision import TileInputs, VisionTower
from ..storage.media import MediaReader, decode_image
from .image_store import ImageStore, Layout, StoredImage

MAX_IMAGES = 64
NO_TOWER = "it has no vision tower"
# For each rank of `pixel_values`, the axis along which lie tiles that the tower encodes each alone.
_TILE_AXES = {4: 0, 5: 1}


@dataclass(eq=False)
class ImagePrompts:
    processor: Any
    tower: VisionTower
    reader: MediaReader
    store: ImageStore
    # An adapter may bring a processor of its own, which makes other pixel values of the same file.
    _identity: bytes = field(init=False, default_factory=partial(secrets.token_bytes, 16))

    def expand(
        self, text: str, sources: dict[str, str], salt: bytes, most_tokens: int
    ) -> tuple[str, list[StoredImage]]:
        """Put each image's tokens where the chat template has marked it. `sources` are by their field."""
        if len(sources) > MAX_IMAGES:
            raise BadRequest(f"they hold {len(sources)} images, and the limit is {MAX_IMAGES}", "messages")
        mark = self.processor.image_token
        first, *following = text.split(mark)
        if len(following) != len(sources):
            raise BadRequest(
                f"they hold {len(sources)} images, but their prompt has {len(following)} of {mark}. "
                "Leave that out of the text, and put images only in turns where the chat template shows them",
                "messages",
            )
        images: list[StoredImage] = []
        for place, source in sources.items():
            file = self.reader.read(source, place)
            # With the salt, a quick answer tells no end user what another has sent.
            digest = hashlib.sha256(self._identity + salt + hashlib.sha256(file).digest()).digest()
            images.append(self.store.add(digest, file, partial(self._process, place)))
            if (length := sum(image.layout.length for image in images)) >= most_tokens:
                raise BadRequest(
                    f"the images up to here take {length} tokens, but the context is {most_tokens} tokens",
                    place,
                )
        return first + "".join(a.layout.text + b for a, b in zip(images, following, strict=True)), images

    def place(
        self, tokens: list[int], images: list[StoredImage]
    ) -> tuple[tuple[ImageSpan, ...], list[list[int]] | None]:
        """A sequence's `images` and `position_ids`."""
        positions = [at for at, token in enumerate(tokens) if token == self.tower.image_token]
        if len(positions) != sum(image.layout.placeholders for image in images):
            raise BadRequest("their text holds the token that stands for a part of an image", "messages")
        if positions[-1] == len(tokens) - 1:
            raise BadRequest("their prompt ends inside an image; add text after it", "messages")
        grids = [image.layout.grid for image in images if image.layout.grid is not None]
        return tuple(self._spans(positions, images)), self.tower.position_ids(tokens, grids)

    def _spans(self, positions: list[int], images: list[StoredImage]) -> Iterator[ImageSpan]:
        first, bidirectional = 0, self.tower.bidirectional_tokens > 0
        for image in images:
            count = image.layout.tile_count
            size = image.layout.placeholders // count
            for tile in range(count):
                yield ImageSpan(
                    positions[first : first + size], image, tile, tile == count - 1, bidirectional
                )
                first += size

    def _process(self, place: str, file: bytes) -> tuple[Layout, list[TileInputs]]:
        image = decode_image(file, place)
        try:
            output = self.processor(
                images=[image],
                text=[self.processor.image_token],
                add_special_tokens=False,
                padding=False,
                return_text_replacement_offsets=True,
            )
        except (ValueError, ZeroDivisionError) as error:
            raise BadRequest(f"the model's processor refuses the image: {error!s:.200}", place) from None
        inputs = {name: _tensor(name, output[name]) for name in self.tower.input_names & output.keys()}
        axis = _TILE_AXES.get(inputs["pixel_values"].ndim)
        tiles = [inputs]
        if axis is not None and inputs["pixel_values"].shape[axis] > 1:
            pieces = zip(*(each.split(1, axis) for each in inputs.values()), strict=True)
            tiles = [dict(zip(inputs, each, strict=True)) for each in pieces]
        tokens = np.asarray(output["input_ids"][0])
        placeholders = int((tokens == self.tower.image_token).sum())
        if not placeholders:
            raise BadRequest("the model's processor makes no image tokens of it", place)
        text = output["text_replacement_offsets"][0][0]["replacement"]
        return Layout(text, len(tokens), placeholders, len(tiles), inputs.get("image_grid_thw")), tiles


def _tensor(name: str, value: Any) -> torch.Tensor:
    tensor = torch.as_tensor(np.asarray(value))
    # As int64, a mask would take most of what its pixels do.
    return tensor.bool() if name.endswith("mask") else tensor
