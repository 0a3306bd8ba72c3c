"""The sampler draws from the distribution that transformers' processors leave."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from marula.engine import sampling
from marula.engine.sampling import Draw, SamplingParams, sample

HISTORY = [3, 5, 5, 9, 9, 9]


def reference_distribution(logits, options):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(float(options.get("repetition_penalty", 1))),
        transformers.TemperatureLogitsWarper(float(options["temperature"])),
        transformers.TopKLogitsWarper(options.get("top_k", len(logits))),
        transformers.TopPLogitsWarper(options.get("top_p", 1)),
        transformers.MinPLogitsWarper(options.get("min_p", 0)),
    ]
    return transformers.LogitsProcessorList(steps)(torch.tensor([HISTORY]), logits[None])[0].softmax(-1)


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.6, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 7, "repetition_penalty": 2},
        {"temperature": 2, "top_p": 0.7},
        {"temperature": 1.2, "top_k": 12, "top_p": 0.8, "min_p": 0.02},
    ],
    ids=str,
)
def test_frequencies_match(options, varied):
    count, logits = 4000, torch.randn(30, generator=torch.Generator().manual_seed(0)) * 1.5
    if varied == "seed":
        draws = [Draw(SamplingParams(**options, seed=seed), HISTORY, 2) for seed in range(count)]
    else:
        draws = [Draw(SamplingParams(**options), HISTORY + [9] * (extra % 500), 2) for extra in range(count)]
        draws = [
            each._replace(sampling=SamplingParams(**options, seed=row // 500))
            for row, each in enumerate(draws)
        ]
    tokens = torch.tensor([choice.token for choice in sample(logits.expand(count, -1), draws)])
    expected, seen = reference_distribution(logits, options), tokens.bincount(minlength=30) / count
    assert seen[expected == 0].sum() == 0
    assert ((seen - expected).abs() <= 4 * (expected / count).sqrt() + 1 / count).all()


samplings = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 1e-30, 0.5, 1, 1e300]),
    top_p=st.sampled_from([1, 0.99, 0.5, 1e-9]),
    top_k=st.sampled_from([0, 1, 40, 10**30]),
    min_p=st.sampled_from([0, 0.05, 1]),
    frequency_penalty=st.sampled_from([0, 1.5]),
    seed=st.integers(-(2**63), 2**64 - 1),
)


@given(st.lists(samplings, min_size=1, max_size=6), st.integers(0, 99))
def test_a_row_does_not_depend_on_its_company(rows, seed):
    logits = torch.randn(len(rows), 3000, generator=torch.Generator().manual_seed(seed))
    logits[:, ::2] = -torch.inf
    draws = [Draw(each, HISTORY, 2) for each in rows]
    together = sample(logits, draws)
    assert together == [sample(logits[row : row + 1], [draw])[0] for row, draw in enumerate(draws)]
    assert all(choice.token % 2 == 1 for choice in together)


def test_tied_logits_give_the_same_token_in_any_company():
    logits = torch.randn(2, 5000, generator=torch.Generator().manual_seed(0)).add(16).bfloat16()
    neighbour = Draw(SamplingParams(1, top_p=0.9), HISTORY, 2)
    for seed in range(400):
        draw = Draw(SamplingParams(1, top_p=0.9, top_k=50, seed=seed), HISTORY, 2)
        assert sample(logits, [draw, neighbour])[0] == sample(logits[:1], [draw])[0]


def test_seeds_give_the_tokens_that_they_gave_in_the_first_release():
    logits = torch.arange(3000.0).mul(0.37).sin().mul(4).add(torch.arange(3000) / 1000).expand(4, -1)
    kinds = [{}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.8}, {"min_p": 0.2}]
    draws = [Draw(SamplingParams(0.8, seed=seed, **kind), HISTORY, 2) for seed, kind in enumerate(kinds)]
    sampling.warm_up(logits.device, 3000, logits.dtype)
    assert [each.token for each in sample(logits, draws)] == [2790, 2788, 2926, 2772]


def test_presence_and_frequency_count_only_the_answer():
    options = SamplingParams(presence_penalty=0.5, frequency_penalty=0.25)
    scores = sampling.shape_scores(torch.zeros(1, 10), [Draw(options, HISTORY, 2)])
    assert scores[0, [3, 5, 9]].tolist() == [0, -0.75, -1.25]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "options", [SamplingParams(), SamplingParams(1), SamplingParams(1, top_p=0.5, logprobs=2)]
)
def test_logits_that_are_not_finite_give_no_token(poison, options):
    logits = torch.randn(2, 2000)
    logits[0, 7] = poison
    assert [choice.token is None for choice in sample(logits, [Draw(options, HISTORY, 2)] * 2)] == [
        True,
        False,
    ]


def test_a_row_sees_only_its_own_vocabulary():
    bias = transformers.SequenceBiasLogitsProcessor([[[3], 1.0]])
    draws = [
        Draw(SamplingParams(1, seed=n, logprobs=1, processors=(bias,), vocabulary=10), HISTORY, 2)
        for n in range(9)
    ]
    logits = torch.randn(9, 16)
    assert [each.token for each in sample(logits[:, :10], draws)] == [
        each.token for each in sample(logits, draws)
    ]
    assert sample(logits, draws)[0].top[0][1] == pytest.approx(float(logits[0, :10].log_softmax(-1).max()))


def test_biases_and_early_stops_are_shaped_as_in_transformers():
    logits, bias = torch.randn(2, 12), {5: 2.5, 7: -100.0, 8: 1.0}
    for min_tokens in (4, 5):
        options = SamplingParams(
            repetition_penalty=1.5, logit_bias=bias, min_tokens=min_tokens, stop_tokens=(8, 1, 12)
        )
        steps = transformers.LogitsProcessorList(
            [
                transformers.SequenceBiasLogitsProcessor([[[token], size] for token, size in bias.items()]),
                transformers.RepetitionPenaltyLogitsProcessor(1.5),
                transformers.MinNewTokensLengthLogitsProcessor(2, min_tokens, [8, 1]),
            ]
        )
        scores = sampling.shape_scores(logits, [Draw(options, HISTORY, 2), Draw(SamplingParams(), [1], 1)])
        assert torch.equal(scores[0], steps(torch.tensor([HISTORY]), logits[:1])[0])
        assert torch.equal(scores[1], logits[1])
        assert scores[0, 8].isinf() == (min_tokens == 5)


def test_given_tokens_are_scored():
    logits = torch.randn(3, 20)
    logits[2, 4] = torch.nan
    expected = logits.log_softmax(-1)
    first, second, broken = sampling.token_logprobs(logits, [3, 0, 1], 2)
    assert (first.token, first.logprob, second.logprob) == (3, expected[0, 3], expected[1, 0])
    assert [token for token, _ in second.top] == logits[1].topk(2).indices.tolist()
    assert broken.token is None
