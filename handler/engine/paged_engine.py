"""The autoregressive executor: each step schedules, runs the model, samples and updates."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..adapters.bank import AdapterBank
from ..errors import BadRequest
from ..kernels.interface import BLOCK
from ..messages import Json
from ..models.parts.rope import LengthScaling
from .beam_search import BeamSearch
from .cache_manager import most_needed
from .drafts import Drafter
from .runner import ModelRunner
from .sampling import Draw, SampledToken, start_sampling, token_logprobs
from .scheduler import Scheduler
from .sequence import Chunk, Sequence, Status
from .sizing import Sizes


@dataclass
class _Launched:
    chunks: list[Chunk]
    # It waits for the device.
    finish_sampling: Callable[[], list[SampledToken]]
    beam_logits: dict[BeamSearch, Tensor]


class PagedEngine:
    """`reason` says why it runs in a slower way than its device allows, if it does."""

    def __init__(self, runner: ModelRunner, bank: AdapterBank, sizes: Sizes, reason: str | None) -> None:
        self.runner, self._bank, self._sizes, self._reason = runner, bank, sizes, reason
        self.context_length = sizes.cache.context_length
        self._cache = runner.cache
        self._scheduler = Scheduler(
            self._cache,
            sizes.max_batched_tokens,
            sizes.cache.max_chunk,
            runner.images.is_ready if runner.images else None,
        )
        # A GPU works on by itself, so a slice of Python's time would not bound its work.
        if runner.images and runner.device.type == "cpu":
            runner.images.slice_tiles_over(sizes.max_batched_tokens)
        self._rope_scaling = LengthScaling.of(runner.model.model.config.get_text_config())
        self._launched: _Launched | None = None
        self._failed: list[Sequence] = []
        self._drafters: dict[Sequence, Drafter] = {}
        # The sequence that was added is its search's first beam.
        self._beams: dict[BeamSearch, list[Sequence]] = {}
        self._drafted = self._accepted = 0
        self._has_served = False

    def check_room(self, sequence: Sequence) -> None:
        needed = most_needed(sequence)[1] * BLOCK
        room = BLOCK * min(self._sizes.cache.blocks.values())
        if len(sequence.source) > self.context_length:
            raise BadRequest(
                f"it has {len(sequence.source)} tokens, and the KV cache has room for {room}", "prompt"
            )
        if sequence.source and needed > room:
            raise BadRequest(
                f"with its beams it needs room for {needed} tokens, and there is {room}", "max_tokens"
            )

    def add(self, sequence: Sequence) -> None:
        scaling = self._rope_scaling
        if scaling and sequence.prompt_length > scaling.threshold:
            sequence.rope_length = scaling.threshold + 1 if scaling.recomputes else sequence.prompt_length
        self._scheduler.add(sequence)
        self._drafters[sequence] = Drafter()
        if sequence.beam_search:
            self._beams[sequence.beam_search] = [sequence]
        self._has_served = True

    def remove(self, sequence: Sequence) -> None:
        self._drafters.pop(sequence, None)
        if self.runner.images:
            self.runner.images.remove(sequence)
        beams = self._beams.pop(sequence.beam_search, []) if sequence.beam_search else [sequence]
        for beam in beams:
            self._scheduler.remove(beam)

    @torch.inference_mode()
    def update_adapters(self) -> None:
        projections = self.runner.model.projections
        projections.set_adapters(self._bank)
        # Capturing takes seconds, for which every stream would stall.
        if self.runner.graphs and not self._has_served:
            self.runner.graphs.cover_adapters(projections.ranks.values())

    def describe(self) -> Json:
        return {"path": "paged", "cuda_graphs": self.runner.graphs is not None, "reason": self._reason}

    def stats(self) -> dict[str, float]:
        pools = {group.reach: group.pool for group in self._cache.groups}
        touched = sum(pool.high_water * self._sizes.block_bytes[reach] for reach, pool in pools.items())
        return {
            "engine_fallback": int(self._reason is not None),
            "sequences_waiting": len(self._scheduler.waiting),
            "kv_blocks_used": sum(pool.held for pool in pools.values()),
            "kv_blocks_capacity": sum(pool.capacity for pool in pools.values()),
            "kv_bytes_touched": touched,
            "prefix_hit_tokens_total": self._scheduler.reused_tokens,
            "preemptions_total": self._scheduler.preemptions,
            "draft_tokens_total": self._drafted,
            "accepted_draft_tokens_total": self._accepted,
        } | ({"image_tiles_encoded_total": self.runner.images.encoded_tiles} if self.runner.images else {})

    @torch.inference_mode()
    def step(self) -> list[tuple[Sequence, list[SampledToken]]]:
        """With overlap scheduling, the GPU works on the next step while the caller writes this one's text."""
        launched, self._launched = self._launched or self._launch(), None
        advanced = self._collect(launched) if launched else []
        if self._sizes.overlap_scheduling:
            self._launched = self._launch()
        while self._failed:
            advanced.append((self._failed.pop(), []))
        return advanced

    def _launch(self) -> _Launched | None:
        chunks = self._scheduler.schedule()
        if self.runner.images:
            self._failed += self.runner.images.encode(chunks)
            chunks = [chunk for chunk in chunks if not chunk.sequence.failure]
            for sequence in self._failed:
                self.remove(sequence)
        if not chunks:
            return None
        self._add_drafts(chunks)
        # The rows of one adapter then lie together, and its weights are read once.
        chunks.sort(key=lambda chunk: chunk.sequence.adapter.uid if chunk.sequence.adapter else -1)
        logits = self.runner(chunks)
        if any(chunk.scored_rows for chunk in chunks):
            logits = _score_prompts(logits, chunks)
        beam_logits: dict[BeamSearch, Tensor] = {}
        if self._beams:
            chunks, logits, beam_logits = _set_beams_apart(chunks, logits)
        draws = [draw for chunk in chunks for draw in _draws(chunk)]
        return _Launched(chunks, start_sampling(logits, draws) if draws else list, beam_logits)

    def _collect(self, launched: _Launched) -> list[tuple[Sequence, list[SampledToken]]]:
        sampled, first, advanced = launched.finish_sampling(), 0, []
        for chunk in launched.chunks:
            sequence, own = chunk.sequence, sampled[first : first + chunk.sampled_rows]
            first += len(own)
            if sequence.status is Status.RUNNING and (kept := self._update(chunk, own)):
                advanced.append((sequence, kept))
                if not sequence.tokens_left or any(each.token is None for each in kept):
                    self.remove(sequence)
                elif self._tokens_until_rope_changes(sequence) < 0:
                    self._recompute_with_long_rope(sequence)
        for search, logits in launched.beam_logits.items():
            if (beams := self._beams.get(search)) and (answer := self._advance_beams(search, beams, logits)):
                advanced.append((beams[0], answer))
                self.remove(beams[0])
        return advanced

    def _advance_beams(self, search: BeamSearch, beams: list[Sequence], logits: Tensor) -> list[SampledToken]:
        """The best beam's tokens, once the search has ended."""
        if answer := search.advance(logits):
            return answer
        for beam in beams:
            self._cache.advance(beam, 1)
        first, parents = beams[0], [beams[row] for row in search.parents]
        beams += [
            replace(first, tokens=first.tokens[: first.prompt_length], status=Status.WAITING)
            for _ in parents[len(beams) :]
        ]
        self._scheduler.fork(beams[: len(parents)], parents)
        while len(beams) > len(parents):
            self._scheduler.remove(beams.pop())
        for beam, live in zip(beams, search.live, strict=True):
            beam.tokens = live.tokens
        return []

    def _tokens_until_rope_changes(self, sequence: Sequence) -> int:
        scaling = self._rope_scaling
        if scaling and scaling.recomputes and not sequence.rope_length:
            return scaling.threshold - len(sequence.tokens)
        return self.context_length

    def _recompute_with_long_rope(self, sequence: Sequence) -> None:
        assert self._rope_scaling
        self._scheduler.preempt(sequence)
        sequence.rope_length, sequence.digests = self._rope_scaling.threshold + 1, []

    def _add_drafts(self, chunks: list[Chunk]) -> None:
        """Decode is memory-bound, so a few draft tokens cost almost nothing."""
        budget = self._sizes.speculation_budget - sum(chunk.count for chunk in chunks)
        for chunk in chunks:
            if budget <= 0:
                return
            sequence = chunk.sequence
            # A processor may keep state, which a rejected draft token would spoil.
            if sequence.uncomputed == 1 and not sequence.sampling.processors:
                room = min(sequence.tokens_left - 1, self._tokens_until_rope_changes(sequence))
                draft = self._drafters[sequence].propose(
                    sequence.tokens, min(budget, room, self._sizes.max_draft)
                )
                if self._cache.extend(sequence, len(sequence.tokens) + len(draft)):
                    chunk.draft = draft
                    budget -= len(draft)

    def _update(self, chunk: Chunk, sampled: list[SampledToken]) -> list[SampledToken]:
        """Keep the sampled tokens up to and with the first that differs from the draft."""
        accepted = 0
        if chunk.draft:
            while accepted < len(chunk.draft) and sampled[accepted].token == chunk.draft[accepted]:
                accepted += 1
            self._drafters[chunk.sequence].review(len(chunk.draft), accepted)
            self._drafted += len(chunk.draft)
            self._accepted += accepted
            del sampled[accepted + 1 :]
        chunk.sequence.tokens += [each.token for each in sampled if each.token is not None]
        self._cache.advance(chunk.sequence, chunk.count + accepted)
        return sampled


def _score_prompts(logits: Tensor, chunks: list[Chunk]) -> Tensor:
    """Record the scores of prompt tokens, and return the rows of logits that are left to sample from."""
    row = 0
    left: list[int] = []
    for chunk in chunks:
        sequence = chunk.sequence
        if chunk.scored_rows and sequence.prompt_logprobs is not None:
            own = logits[row : row + chunk.scored_rows, : sequence.sampling.vocabulary]
            first = len(sequence.prompt_logprobs) + 1
            following = sequence.tokens[first : first + len(own)]
            sequence.prompt_logprobs += token_logprobs(own, following, sequence.sampling.logprobs or 0)
        left += range(row + chunk.scored_rows, row + chunk.logit_rows)
        row += chunk.logit_rows
    return logits[left]


def _set_beams_apart(
    chunks: list[Chunk], logits: Tensor
) -> tuple[list[Chunk], Tensor, dict[BeamSearch, Tensor]]:
    """The chunks and the logits that are left to sample from, and each search's logits."""
    rows: dict[BeamSearch | None, list[int]] = defaultdict(list)
    for row, chunk in enumerate(each for each in chunks for _ in range(each.sampled_rows)):
        rows[chunk.sequence.beam_search].append(row)
    searches = {search: logits[own] for search, own in rows.items() if search}
    return [chunk for chunk in chunks if not chunk.sequence.beam_search], logits[rows[None]], searches


def _draws(chunk: Chunk) -> list[Draw]:
    sequence, rows = chunk.sequence, range(chunk.sampled_rows)
    histories = (sequence.tokens + chunk.draft[:n] if n else sequence.tokens for n in rows)
    return [Draw(sequence.sampling, tokens, sequence.prompt_length) for tokens in histories]
