"""Which waiting texts share a step, in the fastest kind of batch that gives this model's own answers."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...adapters.bank import AdapterBank
from ...errors import MarulaError
from ...failures import explain
from ...kernels.device_gemm import unrounded_inputs
from ...messages import Json
from ...models.check import Unsupported, first_working, require_same
from ...transformers_internals import attention_of
from .inputs import Readout, Text
from .padded import PaddedModel
from .unpadded import UnpaddedModel

log = logging.getLogger(__name__)
Key = TypeVar("Key", bound=Hashable)
Batched = Callable[[Sequence[Text]], list[Tensor]]

# Enough to fill the GEMMs, and few enough that answers leave as they are ready.
_MAX_BATCHED_TOKENS = {"cpu": 512, "mps": 4096, "cuda": 16384}
# A step's fixed cost weighs more on a narrow model, so on a CPU that takes twice as many.
_NARROW_WIDTH = 512
# The most that padding may add to a batch's tokens. A GPU would sooner pad than run a small batch.
_PADDING = {"cpu": 1.15, "mps": 2, "cuda": 2}


class SinglePassExecutor(Generic[Key]):
    def __init__(
        self,
        model: Any,
        bank: AdapterBank,
        readout: Readout,
        samples: Sequence[Text],
        quantization: str | None,
    ) -> None:
        """`samples` are a few short texts of unequal length, for the start-up check."""
        self._device_type: str = model.device.type
        self._waiting: dict[Key, Text] = {}
        self.padded = PaddedModel(model, bank, readout)
        self.padded.config.use_cache = False
        width = getattr(self.padded.config, "hidden_size", None) or math.inf
        narrow = self._device_type == "cpu" and width <= _NARROW_WIDTH
        self._max_batched_tokens = _MAX_BATCHED_TOKENS[self._device_type] * (2 if narrow else 1)
        self._exact = model.dtype == torch.float32 and not quantization
        # LongRoPE switches on for a whole batch, once one text is past this length.
        rope = getattr(self.padded.config, "rope_parameters", None) or {}
        self._rope_switch = rope.get("original_max_position_embeddings", 0)

        reasons: list[str] = []
        with torch.inference_mode(), unrounded_inputs():
            alone = [self.padded([text])[0] for text in samples]
            self._pads = bool(first_working([lambda: self._checked(self.padded, samples, alone)], []))
            fusings = (True, False) if self._device_type == "cpu" else (False,)
            ways = [partial(self._checked_unpadded, samples, fuse) for fuse in fusings]
            self.unpadded = first_working(ways, reasons)
        self.batching = "packed" if self.unpadded else "padded" if self._pads else "equal-length"
        self._reason = reasons[-1] if reasons else None
        if self._reason and self.unpadded:
            self._reason = f"with fused layers, {self._reason}"
            log.warning("Running the model's plain layers, which are slower: %s", self._reason)
        elif self._reason:
            log.warning(
                "Running %s batches, which are slower. Without padding, %s", self.batching, self._reason
            )

    def describe(self) -> Json:
        engine = {"path": "single-pass", "cuda_graphs": False, "reason": self._reason}
        return {"batching": self.batching, "engine": engine}

    def stats(self) -> dict[str, float]:
        return {"engine_fallback": int(self._reason is not None)}

    def add(self, key: Key, text: Text) -> None:
        self._waiting[key] = text

    def remove(self, key: Key) -> None:
        self._waiting.pop(key, None)

    def step(self) -> list[tuple[Key, Tensor | MarulaError]]:
        """Run one batch, and forget its texts. Each gets its float32 output on the CPU, or its own error."""
        if not self._waiting:
            return []
        keys, texts = list(self._waiting), list(self._waiting.values())
        batch = [keys[index] for index in self._choose(texts)]
        return list(zip(batch, self._run([self._waiting.pop(key) for key in batch]), strict=True))

    @torch.inference_mode()
    def _run(self, texts: list[Text]) -> Sequence[Tensor | MarulaError]:
        try:
            return (self.unpadded if self.unpadded and self._needs_no_padding(texts[0]) else self.padded)(
                texts
            )
        except Exception as error:
            if len(texts) == 1:
                return [explain(error, "running the model")]
        # One text can fail a whole batch: BART refuses rows with unequal numbers of separators.
        return [self._run([text])[0] for text in texts]

    def _choose(self, texts: Sequence[Text]) -> list[int]:
        """Which of the waiting texts to run now. The first always runs, so none waits for ever."""
        first, budget = texts[0], self._max_batched_tokens
        unpadded, kind = self._needs_no_padding(first), self._kind(first)
        mates = [index for index in range(1, len(texts)) if self._kind(texts[index]) == kind]
        if not unpadded:
            mates.sort(key=lambda index: abs(len(texts[index]) - len(first)))
        chosen, tokens, longest = [0], len(first), len(first)
        for index in mates:
            length = len(texts[index])
            cells = max(longest, length) * (len(chosen) + 1)
            # On a GPU, an unpadded batch is padded inside attention alone.
            most_cells = 8 * budget if unpadded else _PADDING[self._device_type] * (tokens + length)
            if tokens + length <= budget and cells <= most_cells:
                chosen.append(index)
                tokens, longest = tokens + length, max(longest, length)
        return sorted(chosen, key=lambda index: getattr(texts[index].adapter, "uid", 0))

    def _needs_no_padding(self, text: Text) -> bool:
        return self.unpadded is not None and len(text) <= (self.unpadded.longest_text or len(text))

    def _kind(self, text: Text) -> Hashable:
        """Texts of one kind can share a batch."""
        shape = text.type_ids is None, len(text) > self._rope_switch
        if not (self.unpadded and self._needs_no_padding(text)):
            return shape, text.adapter, self._pads or len(text)
        return shape, not self.unpadded.fused or self.unpadded.fused.suit(text.adapter)

    def _checked(self, model: Batched, samples: Sequence[Text], alone: list[Tensor]) -> Batched:
        # As one row, because a lone logit may be near zero.
        require_same(torch.cat(model(samples)).flatten(), torch.cat(alone).flatten(), self._exact)
        return model

    def _checked_unpadded(self, samples: Sequence[Text], fuse: bool) -> UnpaddedModel:
        if attention_of(self.padded.config) != "sdpa":
            raise Unsupported("its attention would be lost, as it is not the standard one")
        unpadded, states = UnpaddedModel(self.padded, samples[0] if fuse else None), []
        # A text longer than the sliding window never runs unpadded, and would differ here.
        samples = [text.cut(unpadded.longest_text) for text in samples]
        if not self.padded.readout.per_token:
            self._require_one_pooled_token(unpadded, samples[0], self.padded(samples[:1])[0])

        def keeping_inputs(layer: nn.Module) -> RemovableHandle:
            return layer.register_forward_pre_hook(lambda _, args: states.append(args[0][0]))

        with keeping_inputs(unpadded.last_layer):
            alone = [self.padded([text])[0] for text in samples]
        with keeping_inputs(unpadded.last_in_trunk):
            self._checked(unpadded, samples, alone)
        # The outputs of a head that only an adapter supplies are random, and could hide a difference.
        require_same(states[-1].flatten(), torch.cat(states[:-1]).flatten(), self._exact)
        return unpadded

    def _require_one_pooled_token(self, unpadded: UnpaddedModel, text: Text, expected: Tensor) -> None:
        """In 16 bits, the mean of all tokens could pass for one token. This is exact in any precision."""

        def blank_the_others(layer: Any, args: Any, states: Tensor) -> Tensor:
            keep = torch.arange(len(text)) == unpadded.pooled_place(text)
            return states * keep.to(states)[:, None]

        with unpadded.last_layer.register_forward_hook(blank_the_others):
            if not torch.allclose(self.padded([text])[0], expected, rtol=1e-3, atol=1e-5):
                raise Unsupported("it would lose the other tokens that it pools")
