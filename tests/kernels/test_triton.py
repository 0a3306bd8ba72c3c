"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

from tests.kernels.attention_cases import NAMED_CASES, Case, check_attention, random_case
from tests.kernels.row_cases import assert_near, check_act_and_mul, check_lora, check_norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter has no bfloat16.
DTYPES = [torch.float32, torch.bfloat16 if DEVICE == "cuda" else torch.float16]
pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(scope="module")
def backend():
    if DEVICE == "cpu" and "TRITON_INTERPRET" not in os.environ:
        pytest.skip("this machine has a GPU that torch cannot use")
    pytest.importorskip("triton")
    from marula.kernels.cuda import operations

    return operations


# The interpreter is slow, so there each feature comes once.
STEPS = {"lengths": (70, 2), "chunk_sizes": ([1], [66], [2]), "padding": 1}
CASES = [
    Case(**STEPS, kv_heads=2, group=3, head_dim=21, value_dim=5, pairs=8, norms=(True, True), image=(60, 66)),
    Case(**STEPS, window=20, chunk=50, softcap=3, pairs=8, interleaved=True, kind="shared"),
    Case(**STEPS, group=1, distances=9, norms=(True, False), kind="cross"),
]
if DEVICE == "cuda":
    CASES += [*NAMED_CASES.values(), *(random_case(seed, 300) for seed in range(12))]


def test_attention(backend, dtype):
    for case in CASES[:1] if dtype == torch.float16 else CASES:
        check_attention(backend, dtype, DEVICE, case)


def test_attention_with_split_kv(backend, dtype):
    case = Case(lengths=(325,), chunk_sizes=([324], [1]), group=1, window=290, sinks=True, padding=1)
    check_attention(backend, dtype, DEVICE, case)


class Undecided(dict):
    """Nothing is timed for a key that seems to be there."""

    def __contains__(self, key):
        return True


def test_a_full_batch_splits_its_first_rows_if_that_was_faster(backend, dtype, monkeypatch):
    from marula.kernels.cuda import paged_attention

    if dtype == torch.float16:
        pytest.skip("the interpreter is slow, and the type plays no part")
    attend, used = paged_attention._attend, []

    def splitting_wins(key, device, candidates):
        if key[-1] == "one long":
            assert_near(candidates[True](), candidates[False]().double())
        monkeypatch.setattr(paged_attention, "_attend", lambda *each: (used.append(each[7:]), attend(*each)))
        return True

    changes = {"_SAMPLE_TOKENS": 288, "_SAMPLE_CONTEXT": 32, "_MAX_SPLITS": 2, "fastest": splitting_wins}
    changes |= {"_timed_tilings": Undecided(), "_splits_first_rows": {}, "can_time": lambda device: True}
    for name, value in (changes | {"_enough_programs": lambda device: 1}).items():
        monkeypatch.setattr(paged_attention, name, value)
    # The second row is as long as the first, and is not split.
    case = Case(lengths=(260,), chunk_sizes=([258], [2]), group=1, sinks=True)
    check_attention(backend, dtype, DEVICE, case)
    assert used == [(), (1, 2)]


def test_prefill_takes_the_tiling_that_was_fastest_at_start_up(backend, dtype, monkeypatch):
    from marula.kernels.cuda import paged_attention
    from marula.kernels.cuda.attention_tiling import AttentionTiling

    tilings = (
        AttentionTiling(64, 64, 4, 2),
        AttentionTiling(16 if dtype == torch.float32 else 128, 16, 8, 3),
    )
    attend, used = paged_attention._attend, []

    def the_last_wins(key, device, candidates):
        trusted, challenger = (each() for each in candidates.values())
        assert_near(challenger, trusted.double())
        monkeypatch.setattr(paged_attention, "_attend", lambda *each: (used.append(each[6]), attend(*each)))
        return list(candidates)[-1]

    monkeypatch.setattr(paged_attention, "_timed_tilings", {})
    monkeypatch.setattr(paged_attention, "_splits_first_rows", Undecided())
    monkeypatch.setattr(paged_attention, "_SAMPLE_TOKENS", 128)
    monkeypatch.setattr(paged_attention, "prefill_tilings", lambda shape: tilings)
    monkeypatch.setattr(paged_attention, "can_time", lambda device: True)
    monkeypatch.setattr(paged_attention, "fastest", the_last_wins)
    check_attention(backend, dtype, DEVICE, Case(lengths=(40,), chunk_sizes=([40],), group=1))
    assert used == [tilings[1]]


def test_rows(backend, dtype):
    check_norm(backend, dtype, DEVICE)
    check_act_and_mul(backend, dtype, DEVICE)


def test_lora(backend, dtype):
    check_lora(backend, dtype, DEVICE)
