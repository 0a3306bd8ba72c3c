"""Runs the vision tower on the tiles that a step's chunks reach, and keeps the encoder cache.

So a step's token budget also bounds the tower's work, and a cached prefix needs none.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..adapters.bank import Adapter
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
        if span.features is None and (key := _key(sequence, span)) in self._cache:
            self._cache.move_to_end(key)
            span.features = self._cache[key]
        return span.features is not None or span.image.tiles() is not None

    def for_step(self, chunks: list[Chunk]) -> AbstractContextManager[None] | None:
        """Encode what the chunks lack. If they reach an image, run the model inside the context."""
        reached, row = [], 0
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.images and sequence.computed < sequence.prompt_length:
                start, stop = sequence.computed, sequence.computed + chunk.count
                reached += [
                    (sequence, span, row - start, stop) for span in sequence.images_within(start, stop)
                ]
            row += chunk.rows
        if not reached:
            return None
        self._encode([(sequence, span) for sequence, span, _, _ in reached if span.features is None])
        rows, features = [], []
        for sequence, span, offset, stop in reached:
            assert span.features is not None
            own = slice(bisect_left(span.positions, sequence.computed), bisect_left(span.positions, stop))
            rows += [position + offset for position in span.positions[own]]
            features.append(span.features[:, own])
            if stop >= span.stop:
                span.features = None
            if span.is_last_tile:
                span.image.release()
        return self._tower.with_features(rows, torch.cat(features, 1))

    def _encode(self, lacking: list[tuple[Sequence, ImageSpan]]) -> None:
        by_adapter: dict[Adapter | None, dict[_Key, list[ImageSpan]]] = defaultdict(dict)
        for sequence, span in lacking:
            by_adapter[sequence.adapter].setdefault(_key(sequence, span), []).append(span)
        for adapter, wanted in by_adapter.items():
            tiles = [(span.image.tiles() or [])[span.tile] for span, *_ in wanted.values()]
            self.encoded_tiles += len(tiles)
            for (key, spans), features in zip(
                wanted.items(), self._tower.encode(tiles, adapter), strict=True
            ):
                if features.shape[1] != len(spans[0].positions):
                    raise RuntimeError("the processor and the vision tower disagree on an image's tokens")
                for span in spans:
                    span.features = features
                self._remember(key, features)

    def _remember(self, key: _Key, features: Tensor) -> None:
        self._cache[key] = features
        self._cached_bytes += features.nbytes
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes


def _key(sequence: Sequence, span: ImageSpan) -> _Key:
    return span.image.digest, span.tile, sequence.adapter.uid if sequence.adapter else None
