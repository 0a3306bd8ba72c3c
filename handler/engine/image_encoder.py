"""Runs the vision tower on the tiles that a step's chunks reach, and keeps the encoder cache.

So a step's token budget also bounds the tower's work, and a cached prefix needs none.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..adapters.bank import Adapter
from ..errors import ModelError
from ..failures import explain
from ..models.vision import VisionTower
from .sequence import Chunk, ImageSpan, Sequence

# A cached prefix mostly ends inside an image, whose last tokens are then computed again from here.
CACHE_BYTES = 128 * 2**20

_Key = tuple[bytes, int, int | None]


class ImageEncoder:
    def __init__(self, tower: VisionTower) -> None:
        self._tower = tower
        self._cache: OrderedDict[_Key, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self.encoded_tiles = 0

    def is_ready(self, sequence: Sequence, span: ImageSpan) -> bool:
        """Whether the next step could have the span's features. If not, its pixels are being made."""
        if span.features is None and (key := _key(span, sequence.adapter)) in self._cache:
            self._cache.move_to_end(key)
            span.features = self._cache[key]
        return span.features is not None or span.image.tiles() is not None

    def encode(self, chunks: list[Chunk]) -> None:
        """Get the features that the chunks lack. If the tower fails, their sequences get a `failure`."""
        lacking: dict[Adapter | None, list[tuple[Sequence, ImageSpan]]] = defaultdict(list)
        for chunk in chunks:
            for span in chunk.images:
                if span.features is None:
                    lacking[chunk.sequence.adapter].append((chunk.sequence, span))
        for adapter, wanted in lacking.items():
            try:
                self._encode([span for _, span in wanted], adapter)
            except Exception as error:
                failure = explain(error, "encoding an image")
                for sequence, _ in wanted:
                    sequence.failure = failure

    def _encode(self, spans: list[ImageSpan], adapter: Adapter | None) -> None:
        distinct = {_key(span, adapter): span for span in spans}
        tiles = [(span.image.tiles() or [])[span.tile] for span in distinct.values()]
        encoded = dict(zip(distinct, self._tower.encode(tiles, adapter), strict=True))
        self.encoded_tiles += len(tiles)
        for span in spans:
            span.features = encoded[_key(span, adapter)]
            if span.features.shape[1] != len(span.positions):
                raise ModelError(
                    f"the processor gives an image {len(span.positions)} tokens, and the vision tower "
                    f"{span.features.shape[1]}. The processor's config is not this model's"
                )
        for key, features in encoded.items():
            self._remember(key, features)

    def for_step(self, chunks: list[Chunk]) -> AbstractContextManager[None] | None:
        """If the encoded chunks reach an image, the context in which to run the model."""
        rows, features, first_row = [], [], 0
        for chunk in chunks:
            start, stop = chunk.sequence.computed, chunk.sequence.computed + chunk.count
            for span in chunk.images:
                assert span.features is not None
                own = slice(bisect_left(span.positions, start), bisect_left(span.positions, stop))
                rows += [first_row + position - start for position in span.positions[own]]
                features.append(span.features[:, own])
                if stop >= span.stop:
                    span.features = None
                if span.is_last_tile:
                    span.image.release()
            first_row += chunk.rows
        return self._tower.with_features(rows, torch.cat(features, 1)) if rows else None

    def _remember(self, key: _Key, features: Tensor) -> None:
        self._cache[key] = features
        self._cached_bytes += features.nbytes
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes


def _key(span: ImageSpan, adapter: Adapter | None) -> _Key:
    return span.image.digest, span.tile, adapter.uid if adapter else None
