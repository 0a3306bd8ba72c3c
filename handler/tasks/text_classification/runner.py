"""The fastest way of batching that gives this model's own answers, and which texts share a batch."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...adapters.bank import AdapterBank
from .packed import PackedClassifier
from .padded import PaddedClassifier, Text

log = logging.getLogger(__name__)

# Tokens in a step: enough to fill the matrix products, and few enough that answers leave as they are ready.
_STEP_TOKENS = {"cpu": 512, "mps": 4096, "cuda": 16384}
# The most that padding may add to a batch's tokens. A GPU would sooner pad than run a small batch.
_PADDING = {"cpu": 1.15, "mps": 2, "cuda": 2}


class Runner:
    def __init__(
        self, model: Any, bank: AdapterBank, samples: Sequence[Text], quantization: str | None
    ) -> None:
        """`samples` are a few short texts of unequal length."""
        self.device_type: str = model.device.type
        self.padded = PaddedClassifier(model, bank)
        self.padded.config.use_cache = False
        exact = model.dtype == torch.float32 and not quantization
        self._tolerance = 1e-3 if exact else 5e-2
        # Long-context rotary scaling switches on for a whole batch, once one text is past this length.
        rotary = getattr(self.padded.config, "rope_parameters", None) or {}
        self._rotary_switch = rotary.get("original_max_position_embeddings", 0)

        self.packed: PackedClassifier | None = None
        with torch.inference_mode():
            alone = torch.cat([self.padded([text]) for text in samples])
            unpadded = _fault(lambda: self._agree(self.padded(samples), alone))
            unpacked = _fault(lambda: self._try_packing(samples, alone))
        self._pads = not unpadded
        self.mode = "packed" if self.packed else "padded" if self._pads else "equal-length"
        reason = f": with packed tokens, {unpacked}" if unpacked else ""
        log.info("Classifying in %s batches%s", self.mode, reason)

    def choose(self, texts: Sequence[Text]) -> list[int]:
        """Which of the waiting texts to run now. The first always runs, so none waits for ever."""
        first, budget = texts[0], _STEP_TOKENS[self.device_type]
        packs, kind = self._packs(first), self._kind(first)
        mates = [index for index in range(1, len(texts)) if self._kind(texts[index]) == kind]
        if not packs:
            mates.sort(key=lambda index: abs(len(texts[index]) - len(first)))
        chosen, tokens, longest = [0], len(first), len(first)
        for index in mates:
            length = len(texts[index])
            cells = max(longest, length) * (len(chosen) + 1)
            # Packed batches on a GPU are padded inside attention alone.
            most_cells = 8 * budget if packs else _PADDING[self.device_type] * (tokens + length)
            if tokens + length <= budget and cells <= most_cells:
                chosen.append(index)
                tokens, longest = tokens + length, max(longest, length)
        return sorted(chosen, key=lambda index: getattr(texts[index].adapter, "uid", 0))

    @torch.inference_mode()
    def __call__(self, texts: Sequence[Text]) -> Tensor:
        return self.packed(texts) if self.packed and self._packs(texts[0]) else self.padded(texts)

    def _packs(self, text: Text) -> bool:
        return self.packed is not None and len(text) <= (self.packed.longest_text or len(text))

    def _kind(self, text: Text) -> Hashable:
        """Texts of one kind can share a batch."""
        shape = text.type_ids is None, len(text) > self._rotary_switch
        return shape if self._packs(text) else (shape, text.adapter, self._pads or len(text))

    def _try_packing(self, samples: Sequence[Text], alone: Tensor) -> None:
        if self.padded.config._attn_implementation != "sdpa":
            raise _Unsuited("its attention would be lost, as it is not the standard one")
        packed, states = PackedClassifier(self.padded), []
        with packed.last_layer.register_forward_pre_hook(lambda _, args: states.append(args[0])):
            for text in samples:
                self.padded([text])
        logits, packed_states = packed.run(samples)
        # The logits of a head that only an adapter supplies are random, and could hide a difference.
        self._agree(packed_states, torch.cat(states, 1))
        self._agree(logits, alone)
        self.packed = packed

    def _agree(self, actual: Tensor, expected: Tensor) -> None:
        error = (actual.float() - expected.float()).norm()
        if actual.shape != expected.shape or not error <= self._tolerance * expected.float().norm():
            raise _Unsuited("the model answers differently")


class _Unsuited(Exception):
    pass


def _fault(check: Callable[[], None]) -> str | None:
    try:
        check()
    except _Unsuited as error:
        return str(error)
    except Exception as error:
        log.debug("A way of batching does not suit this model", exc_info=True)
        return f"the model raises {type(error).__name__}"
    return None
