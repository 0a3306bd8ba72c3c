import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from marula.errors import BadRequest, MarulaError
from marula.kernels.cpu.target import PANEL
from marula.kernels.linear import PackedLinear
from marula.messages import Request
from tests import tiny, tiny_seq2seq
from tests.tasks.seq2seq.support import answers, serve

PROMPTS = tiny.prompts(8)


def test_requests_join_and_leave_and_no_finished_row_is_computed(seq2seq_runtime):
    runtime, rows = seq2seq_runtime("madlad"), []

    def submit(name, tokens, **options):
        runtime.submit(
            Request(name, [{"prompt": "A tree", "max_tokens": tokens, "ignore_eos": True} | options])
        )

    with runtime.task.model.lm_head.register_forward_hook(lambda _, inputs, out: rows.append(out.shape[1])):
        submit("long", 5)
        submit("leaver", 50)
        runtime.step()
        submit("beams", 2, num_beams=3)
        runtime.step()
        runtime.abort("leaver")
        while runtime.busy:
            runtime.step()
    assert rows == [2, 3, 4, 1, 1]


INSTANCES = st.fixed_dictionaries(
    {"prompt": st.sampled_from(PROMPTS[:4]), "max_tokens": st.integers(1, 10)},
    optional={"stop": st.sampled_from(["s ", "ew", "r"])},
).flatmap(
    lambda shared: st.sampled_from([{}, {"num_beams": 3}, {"temperature": 1.5, "seed": 3}]).map(shared.__or__)
)


@pytest.fixture(scope="module")
def cramped(seq2seq_folder):
    """Room for about five blocks of each kind, so that requests wait for one another."""
    key_and_value = 16 + max(16, PANEL)
    return serve(seq2seq_folder("madlad"), kv_cache_size=5 * 2 * 32 * 2 * 3 * key_and_value * 4)


@settings(max_examples=25)
@given(st.lists(st.tuples(INSTANCES, st.integers(0, 3), st.booleans()), min_size=1, max_size=6))
def test_in_any_traffic_each_stream_joins_to_its_solo_answer(cramped, traffic):
    events = []
    for number, (instance, steps, leaves) in enumerate(traffic):
        cramped.submit(Request(str(number), [instance], stream=True))
        events += [event for _ in range(steps) for event in cramped.step()]
        if leaves:
            cramped.abort(str(number))
    while cramped.busy:
        events += cramped.step()
    for number, (instance, _, leaves) in enumerate(traffic):
        own = [event for event in events if event.request_id == str(number)]
        if not leaves:
            assert [own[-1].result] == cramped.predict([instance])
            assert "".join(event.delta["text"] for event in own if event.delta) == own[-1].result["text"]
    assert cramped.stats()["kv_blocks_used"] == 0


@pytest.mark.parametrize(("kind", "options"), [("bart", {}), ("t5", {}), ("m2m100", {"target_lang": "de"})])
def test_a_stream_comes_in_pieces_that_join_to_the_plain_answer(seq2seq_runtime, kind, options):
    runtime = seq2seq_runtime(kind)
    instance = {
        "prompt": PROMPTS[2],
        "max_tokens": 40,
        "temperature": 9,
        "seed": 2,
        "ignore_eos": True,
    } | options
    pieces = [event.delta["text"] for event in runtime.run([instance], stream=True) if event.delta]
    assert len(pieces) > 5
    assert "".join(pieces) == runtime.predict([instance])[0]["text"]


@pytest.mark.parametrize("beams", [1, 2])
def test_the_finish_reason_tells_a_cut_from_an_end(seq2seq_runtime, beams):
    runtime = seq2seq_runtime("bart")
    assert runtime.task.model.generation_config.forced_eos_token_id == 2
    results = runtime.predict([{"prompt": each, "max_tokens": 12, "num_beams": beams} for each in PROMPTS])
    reasons = {(result["completion_tokens"] == 12, result["finish_reason"]) for result in results}
    assert reasons == {(True, "length"), (False, "stop")}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bart", {"prompt": "z" * 320}, "prompt: it has 321 tokens, and the model reads 320"),
        (
            "bart",
            {"prompt": "z" * 10**6},
            "prompt: it has 1000000 characters, and the model reads 320 tokens",
        ),
        ("bart", {"max_tokens": 321}, "max_tokens: it is 321, and the model writes at most 320"),
        ("t5", {"prompt": "tree " * 2048}, "prompt: it has 2049 tokens, and the model reads 2048"),
        ("t5", {"prompt": "\ud800"}, "prompt"),
        ("t5", {"num_beams": 17}, "num_beams: .*16"),
        ("t5", {"num_beams": 2, "temperature": 0.7}, "num_beams: beams do not sample"),
    ],
)
def test_what_is_past_a_limit_is_refused(seq2seq_runtime, kind, options, message):
    with pytest.raises(BadRequest, match=message):
        seq2seq_runtime(kind).predict([{"prompt": "A tree"} | options])


def test_a_request_that_could_never_fit_is_refused(cramped):
    with pytest.raises(BadRequest, match=r"room for 256 tokens, and there is 1\d\d"):
        answers(cramped, ["A tree"], max_tokens=60, num_beams=4)


@pytest.mark.parametrize(("kind", "options"), [("bart", {}), ("nllb", {"target_lang": "fra_Latn"})])
def test_the_longest_prompt_and_answer_work(seq2seq_runtime, kind, options):
    limit = tiny_seq2seq.POSITIONS
    prompt = "z" * (limit - 1) if kind == "bart" else "s" * (limit - 3)
    [result] = seq2seq_runtime(kind).predict(
        [{"prompt": prompt, "max_tokens": limit, "ignore_eos": True} | options]
    )
    assert (result["prompt_tokens"], result["completion_tokens"]) == (limit, limit)


@pytest.mark.parametrize("beams", [1, 2])
def test_logits_that_are_not_finite_fail_only_their_own_request(tmp_path, beams):
    file = tiny_seq2seq.seq2seq_lm(tmp_path, "bart") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.encoder.embed_positions.weight"][40:] = torch.nan
    save_file(tensors, file, {"format": "pt"})
    runtime = serve(tmp_path)
    expected = answers(runtime, ["A tree"], max_tokens=5)
    runtime.submit(Request("good", [{"prompt": "A tree", "max_tokens": 5}]))
    runtime.submit(Request("bad", [{"prompt": "z" * 60, "num_beams": beams}]))
    ends = {event.request_id: event for _ in range(5) for event in runtime.step()}
    assert isinstance(ends["bad"].error, MarulaError)
    assert "not finite" in str(ends["bad"].error)
    assert ends["good"].result["text"] == expected[0][0]


@pytest.mark.parametrize("kind", ["t5", "madlad"])
def test_t5_looks_at_wo_without_unpacking_it(seq2seq_folder, monkeypatch, kind):
    monkeypatch.setattr(PackedLinear, "dense_weight", lambda self: pytest.fail("a weight was unpacked"))
    runtime = serve(seq2seq_folder(kind))
    assert isinstance(runtime.task.model.encoder.block[0].layer[-1].DenseReluDense.wo, PackedLinear)
    assert answers(runtime, PROMPTS[1:2], max_tokens=3, ignore_eos=True)[0][1] == 3


def test_one_requests_beams_leave_room_for_another_request(seq2seq_runtime):
    runtime, instance = seq2seq_runtime("madlad"), {"prompt": "A tree", "ignore_eos": True}
    runtime.submit(Request("wide", [instance | {"num_beams": 16, "max_tokens": 20}] * 56))
    runtime.step()
    runtime.submit(Request("small", [instance | {"max_tokens": 1}]))
    events = runtime.step() + runtime.step()
    runtime.abort("wide")
    assert [event.request_id for event in events if event.result] == ["small"]
