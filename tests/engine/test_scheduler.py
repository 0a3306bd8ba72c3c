"""Scheduler and block pool under random traffic, with a cache that records what each place holds."""

import random
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from marula.engine.blocks import BlockPool
from marula.engine.drafts import Drafter
from marula.engine.scheduler import Scheduler
from marula.engine.sequence import Sequence
from marula.kernels.interface import BLOCK

ADAPTERS = [None, SimpleNamespace(uid=1), SimpleNamespace(uid=2)]


def content(sequence, position):
    return id(sequence.adapter), hash(tuple(sequence.tokens[: position + 1]))


@given(seed=st.integers(0, 10**6), capacity=st.integers(5, 20), max_idle=st.integers(0, 20))
def test_every_sequence_ends_and_reads_only_its_own_context(seed, capacity, max_idle):
    rng, pool = random.Random(seed), BlockPool(capacity, max_idle)
    scheduler, cache, live = Scheduler(pool, 24, 64), {}, []
    stems = [[rng.randrange(3) for _ in range(100)] for _ in range(2)]
    arriving = [
        Sequence(rng.choice(stems)[: rng.randint(1, 100)], rng.randint(1, 60), None, rng.choice(ADAPTERS))
        for _ in range(10)
    ]
    while arriving or live:
        if arriving and (not live or rng.random() < 0.3):
            live.append(arriving.pop())
            scheduler.add(live[-1])
        chunks = scheduler.schedule()
        assert chunks
        assert sum(chunk.count for chunk in chunks) <= 64
        for chunk in chunks:
            sequence, end = chunk.sequence, chunk.sequence.computed + chunk.count
            for at in range(sequence.computed, end):
                cache[sequence.blocks[at // BLOCK], at % BLOCK] = content(sequence, at)
        for chunk in chunks:
            sequence, end = chunk.sequence, chunk.sequence.computed + chunk.count
            for at in (*range(0, end, 13), end - 1):
                assert cache[sequence.blocks[at // BLOCK], at % BLOCK] == content(sequence, at)
            sequence.tokens += [rng.randrange(3)] * chunk.logit_rows
            pool.advance(sequence, chunk.count)
        for sequence in [each for each in live if not each.tokens_left or rng.random() < 0.005]:
            live.remove(sequence)
            scheduler.remove(sequence)
        assert pool.held == len({block for each in live for block in each.blocks})
        assert pool.held + len(pool._idle) + len(pool._spare) == pool.high_water <= capacity
        assert len(pool._idle) <= max_idle


def test_a_long_prompt_does_not_hold_up_a_short_one():
    scheduler = Scheduler(BlockPool(100, 0), 64, 64)
    long, short = Sequence([1] * 1000, 1, None), Sequence([2] * 10, 1, None)
    scheduler.add(long)
    scheduler.add(short)
    assert {chunk.sequence: chunk.count for chunk in scheduler.schedule()} == {short: 10, long: 54}


def test_drafts_grow_while_right_and_back_off_while_wrong():
    tokens, drafter = [*range(50), 0, 1, 2], Drafter()
    assert drafter.propose(tokens, 9) == [3, 4]
    drafter.review(2, 2)
    assert drafter.propose([*tokens, 3, 4, 5], 9) == [6, 7, 8, 9, 10]
    tries = 0
    for _ in range(200):
        if draft := drafter.propose([*tokens, 3, 4, 5], 9):
            drafter.review(len(draft), 0)
            tries += 1
    assert 5 < tries < 20
