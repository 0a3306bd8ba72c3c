"""Runs the vision tower on the tiles that a step's chunks reach, and keeps the encoder cache.

So a step's token budget also bounds the tower's work, and a cached prefix needs none. A tile that is over
the budget by itself is encoded in time slices, between the steps of the other sequences.
"""

import math
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Generator
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters.bank import Adapter
from ..errors import ModelError
from ..failures import explain
from ..models.vision import TileInputs, VisionTower
from .sequence import Chunk, ImageSpan, Sequence
from .time_slices import add_pauses, in_slices

# A cached prefix mostly ends inside an image, whose last tokens are then computed again from here.
CACHE_BYTES = 128 * 2**20

_Key = tuple[bytes, int, int | None]


class _Sliced(NamedTuple):
    sequence: Sequence
    span: ImageSpan
    slices: Generator[None, None, list[Tensor]]


class ImageEncoder:
    def __init__(self, tower: VisionTower) -> None:
        self._tower = tower
        self._cache: OrderedDict[_Key, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self._most_tokens = math.inf
        self._sliced: _Sliced | None = None
        self.encoded_tiles = 0

    def slice_tiles_over(self, tokens: int) -> None:
        self._most_tokens = tokens
        for part in self._tower.parts():
            add_pauses(part)

    def remove(self, sequence: Sequence) -> None:
        if self._sliced and self._sliced.sequence is sequence:
            self._sliced.slices.close()
            self._sliced = None

    def is_ready(self, sequence: Sequence, span: ImageSpan) -> bool:
        """Whether the next step could have the span's features. If not, they are on their way."""
        if span.features is None and (key := _key(span, sequence.adapter)) in self._cache:
            self._cache.move_to_end(key)
            span.features = self._cache[key]
        if span.features is not None:
            return True
        if span.image.tiles() is None:
            return False
        is_large = len(span.positions) > self._most_tokens
        if is_large and not self._sliced:
            self._sliced = _Sliced(sequence, span, in_slices(partial(self._tower.encode, [_tile(span)])))
        return not is_large

    def encode(self, chunks: list[Chunk]) -> list[Sequence]:
        """Get the features that the chunks lack. Gives the sequences for which the tower failed."""
        lacking: dict[Adapter | None, list[tuple[Sequence, ImageSpan]]] = defaultdict(list)
        for chunk in chunks:
            for span in chunk.images:
                if span.features is None:
                    lacking[chunk.sequence.adapter].append((chunk.sequence, span))
        works = [
            (partial(self._encode, [span for _, span in wanted], adapter), [each for each, _ in wanted])
            for adapter, wanted in lacking.items()
        ]
        if self._sliced:
            works.append((partial(self._encode_a_slice, self._sliced), [self._sliced.sequence]))
        failed: list[Sequence] = []
        for work, sequences in works:
            try:
                work()
            except Exception as error:
                failure = explain(error, "encoding an image")
                for sequence in sequences:
                    sequence.failure = failure
                failed += sequences
        return list(dict.fromkeys(failed))

    def _encode(self, spans: list[ImageSpan], adapter: Adapter | None) -> None:
        tiles = {_key(span, adapter): _tile(span) for span in spans}
        with self._tower.adapted(adapter):
            features = self._tower.encode(list(tiles.values()))
        self._hand_out(dict(zip(tiles, features, strict=True)), spans, adapter)

    def _encode_a_slice(self, sliced: _Sliced) -> None:
        adapter = sliced.sequence.adapter
        try:
            # Only for the slice, or the steps in between would get the adapter too.
            with self._tower.adapted(adapter):
                next(sliced.slices)
        except StopIteration as end:
            self._sliced = None
            self._hand_out({_key(sliced.span, adapter): end.value[0]}, [sliced.span], adapter)

    def _hand_out(self, encoded: dict[_Key, Tensor], spans: list[ImageSpan], adapter: Adapter | None) -> None:
        self.encoded_tiles += len(encoded)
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


def _tile(span: ImageSpan) -> TileInputs:
    return (span.image.tiles() or [])[span.tile]
