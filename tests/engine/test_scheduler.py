"""Scheduler and cache manager under random traffic, with a cache that records what each place holds."""

import random
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from marula.engine.cache_groups import Reach
from marula.engine.cache_manager import CacheLayout, CacheManager
from marula.engine.drafts import Drafter
from marula.engine.scheduler import Scheduler
from marula.engine.sequence import Sequence
from marula.engine.step import Step
from marula.kernels import portable
from marula.kernels.interface import BLOCK

ADAPTERS = [None, SimpleNamespace(uid=1), SimpleNamespace(uid=2)]
FULL, WINDOW, CHUNKED = Reach(), Reach(window=40), Reach(chunk=48)


def content(sequence, position):
    return id(sequence.adapter), hash(tuple(sequence.tokens[: position + 1]))


def cache_of(blocks, sequences=8, context=160, max_evictable=100, **states):
    return CacheManager(CacheLayout(sequences, context, blocks, max_evictable, 64, **states))


def run_step(scheduler, cache, token=0):
    chunks = scheduler.schedule()
    step = Step.of(chunks, cache, portable, {}, 1)
    for chunk in chunks:
        chunk.sequence.tokens += [token] * chunk.sampled_rows
        cache.advance(chunk.sequence, chunk.count)
    return step


@given(
    seed=st.integers(0, 10**6),
    blocks=st.dictionaries(st.sampled_from([FULL, WINDOW, CHUNKED]), st.integers(5, 20), min_size=1),
    max_evictable=st.integers(0, 20),
    state_slots=st.sampled_from([0, 1, 4, 30]),
)
def test_every_sequence_ends_and_reads_only_its_own_context(seed, blocks, max_evictable, state_slots):
    rng = random.Random(seed)
    cache = cache_of(
        blocks, 8, 160, max_evictable, state_slots=state_slots, max_snapshots=9, snapshot_interval=64
    )
    scheduler, table, stored, states, live = Scheduler(cache, 24, 64), {}, {}, {}, []
    stems = [[rng.randrange(3) for _ in range(100)] for _ in range(2)]
    arriving = [
        Sequence(rng.choice(stems)[: rng.randint(1, 100)], rng.randint(1, 60), None, rng.choice(ADAPTERS))
        for _ in range(10)
    ]

    def place(group, sequence, at):
        return group, table[group * 8 * 5 + cache.table_offsets[sequence] + at // BLOCK], at % BLOCK

    while arriving or live:
        if arriving and (not live or rng.random() < 0.3):
            live.append(arriving.pop())
            scheduler.add(live[-1])
        chunks = scheduler.schedule()
        table |= cache.take_table_updates()
        assert 0 < sum(chunk.count for chunk in chunks) <= 64
        for chunk in chunks:
            sequence, rows = (
                chunk.sequence,
                range(chunk.sequence.computed, chunk.sequence.computed + chunk.count),
            )
            stored |= {
                place(n, sequence, at): content(sequence, at) for n in range(len(blocks)) for at in rows
            }
            if cache.states:
                read, saves = cache.states.plan(sequence, chunk.count)
                assert states.get(read) == (content(sequence, rows[0] - 1) if rows[0] else None)
                states |= {
                    slot: content(sequence, at) for at, slot in zip(rows, saves, strict=True) if slot >= 0
                }
        for chunk in chunks:
            sequence, end = chunk.sequence, chunk.sequence.computed + chunk.count
            for group, reach in enumerate(blocks):
                for at in (*range(reach.first_block(sequence.computed) * BLOCK, end, 13), end - 1):
                    assert stored[place(group, sequence, at)] == content(sequence, at)
        for chunk in chunks:
            chunk.sequence.tokens += [rng.randrange(3)] * chunk.sampled_rows
            cache.advance(chunk.sequence, chunk.count)
        for sequence in [each for each in live if not each.tokens_left or rng.random() < 0.005]:
            live.remove(sequence)
            scheduler.remove(sequence)
        for pool in (group.pool for group in cache.groups):
            assert pool.held + len(pool._evictable) + len(pool._free) == pool.high_water <= pool.capacity
            assert len(pool._evictable) <= max_evictable
    assert not any(each.pool.held for each in (*cache.groups, *filter(None, [cache.states])))


def test_a_window_frees_the_blocks_behind_it():
    cache = cache_of({FULL: 40, WINDOW: 5}, context=1280)
    scheduler, sequence = Scheduler(cache, 64, 64), Sequence(list(range(1000)), 99, None)
    scheduler.add(sequence)
    while sequence.tokens_left:
        run_step(scheduler, cache)
    assert [group.pool.held for group in cache.groups] == [35, 2]


def test_a_state_is_kept_where_prompts_part():
    cache = cache_of({FULL: 99}, context=640, state_slots=9, max_snapshots=8, snapshot_interval=512)
    scheduler, reused = Scheduler(cache, 64, 64), []
    for question in range(3):
        sequence = Sequence([7] * 200 + [question] * 100, 1, None)
        scheduler.add(sequence)
        while sequence.tokens_left:
            run_step(scheduler, cache)
        scheduler.remove(sequence)
        reused.append(sequence.cached_tokens)
    assert reused == [0, 0, 192]


def test_a_long_context_adds_nothing_to_what_a_step_carries():
    def values_in_a_decode_step(longest):
        cache = cache_of({FULL: 5000}, sequences=256, context=131072)
        scheduler = Scheduler(cache, 10**6, 10**6)
        for length in (longest, *[10] * 255):
            scheduler.add(Sequence([1] * length, 9, None))
        run_step(scheduler, cache)
        cache.take_table_updates()
        return len(run_step(scheduler, cache).flatten()) + len(cache.take_table_updates())

    assert values_in_a_decode_step(120_010) == values_in_a_decode_step(10)


def test_a_long_prompt_does_not_hold_up_a_short_one():
    scheduler = Scheduler(cache_of({FULL: 100}, context=1024), 64, 64)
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
