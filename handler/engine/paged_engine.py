"""Continuous batching: each step schedules, runs, samples and updates."""

from collections.abc import Callable

import torch

from ..adapters.bank import AdapterBank
from .blocks import BlockPool
from .drafts import Drafter
from .runner import ModelRunner
from .sampling import Draw, SampledToken, start_sampling
from .scheduler import Scheduler
from .sequence import Chunk, Sequence
from .sizing import Sizes

_Launched = tuple[list[Chunk], Callable[[], list[SampledToken]]]


class PagedEngine:
    def __init__(self, runner: ModelRunner, bank: AdapterBank, sizes: Sizes) -> None:
        self.runner, self._bank, self._sizes = runner, bank, sizes
        self.context_length = sizes.context_length
        self._pool = BlockPool(sizes.blocks, sizes.idle_blocks)
        self._scheduler = Scheduler(self._pool, sizes.max_batched_tokens, sizes.max_prefill_only_tokens)
        self._launched: _Launched | None = None
        # One for each sequence that has not ended.
        self._drafters: dict[Sequence, Drafter] = {}
        self._drafted = self._accepted = 0

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)
        self._drafters[sequence] = Drafter()

    def remove(self, sequence: Sequence) -> None:
        if self._drafters.pop(sequence, None):
            self._scheduler.remove(sequence)

    def update_adapters(self) -> None:
        if self.runner.fused:
            self.runner.fused.set_adapters(self._bank)

    def stats(self) -> dict[str, float]:
        return {
            "kv_blocks_used": self._pool.held,
            "kv_blocks_capacity": self._pool.capacity,
            "kv_bytes_touched": self._pool.high_water * self._sizes.block_bytes,
            "prefix_hit_tokens_total": self._scheduler.reused_tokens,
            "preemptions_total": self._scheduler.preemptions,
            "draft_tokens_total": self._drafted,
            "accepted_draft_tokens_total": self._accepted,
        }

    @torch.inference_mode()
    def step(self) -> list[tuple[Sequence, list[SampledToken]]]:
        """A GPU is given its next step before this returns, and works while the caller writes the text."""
        launched, self._launched = self._launched or self._launch(), None
        advanced = self._collect(*launched) if launched else []
        if self._sizes.overlap_scheduling:
            self._launched = self._launch()
        return advanced

    def _launch(self) -> _Launched | None:
        chunks = self._scheduler.schedule()
        if not chunks:
            return None
        self._add_drafts(chunks)
        # The rows of one adapter then lie together, and its weights are read once.
        chunks.sort(key=lambda chunk: chunk.sequence.adapter.uid if chunk.sequence.adapter else -1)
        logits = self.runner(chunks)
        draws = [draw for chunk in chunks for draw in _draws(chunk)]
        return chunks, start_sampling(logits, draws) if draws else list

    def _collect(
        self, chunks: list[Chunk], finish_sampling: Callable[[], list[SampledToken]]
    ) -> list[tuple[Sequence, list[SampledToken]]]:
        choices, first, advanced = finish_sampling(), 0, []
        for chunk in chunks:
            sequence, own = chunk.sequence, choices[first : first + chunk.logit_rows]
            first += chunk.logit_rows
            if sequence in self._drafters and (kept := self._update(chunk, own)):
                advanced.append((sequence, kept))
                if not sequence.tokens_left or any(choice.token is None for choice in kept):
                    self.remove(sequence)
        return advanced

    def _add_drafts(self, chunks: list[Chunk]) -> None:
        """Guesses take only the rows that are nearly free, while the step waits for its weights."""
        spare = self._sizes.speculation_budget - sum(chunk.count for chunk in chunks)
        for chunk in chunks:
            if spare <= 0:
                return
            sequence = chunk.sequence
            # A processor may keep state, which a wrong guess would spoil.
            if sequence.uncomputed == 1 and not sequence.sampling.processors:
                draft = self._drafters[sequence].propose(
                    sequence.tokens, min(spare, sequence.tokens_left - 1, self._sizes.max_draft)
                )
                if self._pool.extend(sequence, len(sequence.tokens) + len(draft)):
                    chunk.draft = draft
                    spare -= len(draft)

    def _update(self, chunk: Chunk, choices: list[SampledToken]) -> list[SampledToken]:
        """Keep the choices up to and with the first that differs from the draft."""
        accepted = 0
        if chunk.draft:
            while accepted < len(chunk.draft) and choices[accepted].token == chunk.draft[accepted]:
                accepted += 1
            self._drafters[chunk.sequence].review(len(chunk.draft), accepted)
            self._drafted += len(chunk.draft)
            self._accepted += accepted
            del choices[accepted + 1 :]
        chunk.sequence.tokens += [choice.token for choice in choices if choice.token is not None]
        self._pool.advance(chunk.sequence, chunk.count + accepted)
        return choices


def _draws(chunk: Chunk) -> list[Draw]:
    sequence = chunk.sequence
    histories = (sequence.tokens + chunk.draft[:n] if n else sequence.tokens for n in range(chunk.logit_rows))
    return [Draw(sequence.sampling, tokens, sequence.prompt_length) for tokens in histories]
