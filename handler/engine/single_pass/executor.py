"""Which waiting texts share a step, in the fastest kind of batch that gives this model's own answers."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ...adapters.bank import AdapterBank
from ...errors import MarulaError
from ...failures import explain
from .inputs import Readout, Text
from .padded import PaddedModel
from .unpadded import UnpaddedModel

log = logging.getLogger(__name__)
Key = TypeVar("Key", bound=Hashable)

# Enough to fill the GEMMs, and few enough that answers leave as they are ready.
_MAX_BATCHED_TOKENS = {"cpu": 512, "mps": 4096, "cuda": 16384}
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
        self._tolerance = 1e-3 if model.dtype == torch.float32 and not quantization else 5e-2
        # LongRoPE switches on for a whole batch, once one text is past this length.
        rope = getattr(self.padded.config, "rope_parameters", None) or {}
        self._rope_switch = rope.get("original_max_position_embeddings", 0)

        self.unpadded: UnpaddedModel | None = None
        with torch.inference_mode():
            alone = [self.padded([text])[0] for text in samples]
            self._pads = not _fault(lambda: self._agree(self.padded(samples), alone))
            fault = _fault(lambda: self._try_unpadded(samples, alone))
        self.batching = "packed" if self.unpadded else "padded" if self._pads else "equal-length"
        log.info("Running %s batches%s", self.batching, f": without padding, {fault}" if fault else "")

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
        first, budget = texts[0], _MAX_BATCHED_TOKENS[self._device_type]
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
        return shape if self._needs_no_padding(text) else (shape, text.adapter, self._pads or len(text))

    def _try_unpadded(self, samples: Sequence[Text], alone: list[Tensor]) -> None:
        if self.padded.config._attn_implementation != "sdpa":
            raise _Unsuited("its attention would be lost, as it is not the standard one")
        unpadded, states = UnpaddedModel(self.padded), []
        # A view shares its original's hooks.
        with unpadded.last_layer.register_forward_pre_hook(lambda _, args: states.append(args[0][0])):
            for text in samples:
                self.padded([text])
            outputs = unpadded(samples)
        # The outputs of a head that only an adapter supplies are random, and could hide a difference.
        self._agree(states[-1:], states[:-1])
        self._agree(outputs, alone)
        self.unpadded = unpadded

    def _agree(self, actual: list[Tensor], expected: list[Tensor]) -> None:
        found, wanted = torch.cat(actual).float(), torch.cat(expected).float()
        if found.shape != wanted.shape or not (found - wanted).norm() <= self._tolerance * wanted.norm():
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
