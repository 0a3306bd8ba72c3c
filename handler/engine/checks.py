"""The comparisons at start-up that each faster way must pass against the plain model."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from .generate_engine import Generation
from .paged_model import Unsupported
from .sampling import SamplingParams
from .sequence import Chunk, Sequence

_LONG, _SHORT = 10, 3
# The blocks that `check_paged` writes to.
CHECK_BLOCKS = 2


class ExpectedLogits:
    """The plain model's logits for a few tokens."""

    def __init__(self, model: Any, quantization: str | None = None) -> None:
        vocabulary = model.get_input_embeddings().num_embeddings
        self.tokens = [(37 * index + 11) % min(vocabulary, 1000) for index in range(1, _LONG + 2)]
        ids = torch.tensor([self.tokens], device=model.device)
        self.logits = model(input_ids=ids, use_cache=False).logits[0].float().cpu()
        # Rounding is amplified where activations are 16-bit, or are rounded for an integer product.
        exact = model.dtype == torch.float32 and not quantization
        self._tolerance = 2e-3 if exact else 0.1

    def drift(self, logits: Tensor, positions: list[int]) -> float:
        expected = self.logits[positions]
        return float(((logits.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max())

    def check_paged(self, run: Callable[[list[Chunk]], Tensor]) -> None:
        """Two packed prompts, and then the next token of each."""
        pair = [Sequence(self.tokens[:length], 2, SamplingParams()) for length in (_LONG, _SHORT)]
        for block, sequence in enumerate(pair):
            sequence.blocks = [block]
        for _ in range(2):
            logits = run([Chunk(sequence, sequence.uncomputed) for sequence in pair])
            drift = self.drift(logits, [len(sequence.tokens) - 1 for sequence in pair])
            if not drift <= self._tolerance:
                raise Unsupported(f"its logits differ from the plain model's by {drift:.1%}")
            for sequence in pair:
                sequence.computed = len(sequence.tokens)
                sequence.tokens = self.tokens[: sequence.computed + 1]

    def survives_padding(self, model: Any) -> bool:
        with closing(Generation(model, [self.tokens[:_LONG], self.tokens[:_SHORT]], 2)) as generation:
            generation.advance()
            logits = generation.advance([self.tokens[_LONG], self.tokens[_SHORT]])
        return self.drift(logits, [_LONG, _SHORT]) <= self._tolerance
