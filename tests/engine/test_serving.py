"""The engine's batching, caching and adapters, through the runtime, against transformers and PEFT."""

import dataclasses
import json
import shutil

import jsonschema
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from marula.errors import BadRequest, MarulaError, ModelError
from marula.kernels.cpu import operations
from marula.messages import Request
from tests import tiny
from tests.engine.support import runtime_for, texts_of

PROMPTS = tiny.prompts(12)


@pytest.fixture(scope="module")
def runtime(tiny_llama):
    return runtime_for(tiny_llama)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return tiny.reference_texts(tiny_llama, PROMPTS, 40)


def with_generation_config(base, folder, **values):
    shutil.copytree(base, folder)
    (folder / "generation_config.json").write_text(json.dumps(values))
    return folder


def test_prefixes_are_reused_and_all_blocks_come_back(runtime, expected):
    assert texts_of(runtime, PROMPTS, max_tokens=40) == expected
    before = runtime.stats()["prefix_hit_tokens_total"]
    assert texts_of(runtime, PROMPTS, max_tokens=40) == expected
    stats = runtime.stats()
    assert stats["prefix_hit_tokens_total"] - before >= 32 * 6
    assert stats["kv_blocks_used"] == 0


def test_a_full_cache_makes_requests_wait_and_preempts(tiny_llama, expected):
    runtime = runtime_for(tiny_llama, kv_cache_size=7 * 32 * 2 * 2 * 2 * 16 * 4 * 2, speculation=False)
    assert texts_of(runtime, PROMPTS, max_tokens=40) == expected
    assert runtime.stats()["preemptions_total"] > 0
    assert runtime.describe()["context_length"] == 32 * runtime.stats()["kv_blocks_capacity"] < 512


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 3, "repetition_penalty": 1.01}])
def test_speculation_changes_no_answer(tmp_path, sampling):
    # Large tied embeddings make a model that repeats itself, so that draft tokens are often right.
    folder = tiny.causal_lm(tmp_path, tie_word_embeddings=True, initializer_range=0.08)
    guessing, plain = (runtime_for(folder, speculation=on) for on in (True, False))
    options = {"max_tokens": 60, "top_k": 2 if sampling else 0} | sampling
    for prompt in PROMPTS[:4]:
        assert texts_of(guessing, [prompt], **options) == texts_of(plain, [prompt], **options)
    stats = guessing.stats()
    assert 0 < stats["accepted_draft_tokens_total"] < stats["draft_tokens_total"]
    assert plain.stats()["draft_tokens_total"] == 0


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bloom"])
def test_each_adapter_in_a_mixed_batch_equals_peft_alone(model_type, tmp_path):
    base = tiny.causal_lm(tmp_path / "base", model_type)
    options = {"wide": {"r": 20}, "narrow": {"r": 2, "use_rslora": True}, "dora": {"use_dora": True}}
    options["saved"] = {"modules_to_save": ["norm" if model_type == "llama" else "ln_f"]}
    adapters = {
        name: str(tiny.lora(base, tmp_path / name, n, **each))
        for n, (name, each) in enumerate(options.items())
    }
    runtime = runtime_for(base, adapters=adapters)
    names, prompts = ["base", *adapters], PROMPTS[1:4]
    wanted = {name: tiny.reference_texts(base, prompts, 10, adapters.get(name)) for name in names}
    assert len({tuple(each) for each in wanted.values()}) == 5
    # The last brings a module of its own, which runs through the bank's hooks.
    for mix in (names[:4], names):
        instances = [
            {"prompt": prompt, "adapter": name, "max_tokens": 10} for prompt in prompts for name in mix
        ]
        texts = [each["text"] for each in runtime.predict(instances)]
        assert texts == [wanted[name][index] for index in range(3) for name in mix]


def test_an_adapter_replaced_under_its_name_uses_no_old_prefix(tiny_llama, tiny_adapters):
    runtime, prompts = runtime_for(tiny_llama, adapters={"x": str(tiny_adapters["one"])}), [tiny.TEXT]
    texts_of(runtime, prompts, adapter="x", max_tokens=8)
    runtime.task.load_adapter("x", tiny_adapters["two"])
    wanted = tiny.reference_texts(tiny_llama, prompts, 8, tiny_adapters["two"])
    assert texts_of(runtime, prompts, adapter="x", max_tokens=8) == wanted
    assert runtime.stats()["prefix_hit_tokens_total"] == 0


def test_a_seeded_answer_is_the_same_in_any_company(runtime):
    seeded = {"prompt": PROMPTS[3], "temperature": 0.9, "top_p": 0.9, "seed": 7, "max_tokens": 30}
    others = [{"prompt": prompt, "temperature": 1.5, "top_k": 5, "max_tokens": 9} for prompt in PROMPTS]
    alone = runtime.predict([seeded])[0]
    assert runtime.predict([*others, seeded, seeded | {"seed": 8}])[-2] == alone
    assert runtime.predict([seeded | {"seed": 8}])[0] != alone


def test_chat_has_exactly_one_bos(runtime, tiny_llama):
    messages = [{"role": "user", "content": "The marula tree"}]
    ids = AutoTokenizer.from_pretrained(tiny_llama).apply_chat_template(messages, add_generation_prompt=True)
    assert ids["input_ids"].count(1) == 1
    result = runtime.predict([{"messages": messages, "max_tokens": 8}])[0]
    assert result["prompt_tokens"] == len(ids["input_ids"])
    assert [result["text"]] == tiny.reference_texts(tiny_llama, ["[user] The marula tree\n[assistant] "], 8)


@pytest.mark.parametrize(
    "values",
    [
        {"eos_token_id": [2, *range(300, 330)]},
        {"repetition_penalty": 1.6, "no_repeat_ngram_size": 1, "eos_token_id": 2},
        {"eos_token_id": list(range(2, 200)), "min_new_tokens": 6, "suppress_tokens": list(range(200, 300))},
    ],
    ids=["stop tokens", "repetition", "length and suppression"],
)
def test_the_generation_config_holds(tiny_llama, tmp_path, values):
    folder = with_generation_config(tiny_llama, tmp_path / "model", **values)
    model, tokenizer = tiny.reference_model(folder), tiny.tokenizer()
    instances = [{"prompt": prompt, "max_tokens": 20, "logprobs": 0} for prompt in PROMPTS[:5]]
    for prompt, result in zip(PROMPTS, runtime_for(folder).predict(instances), strict=False):
        ids = tokenizer(prompt, return_tensors="pt")
        wanted = model.generate(**ids, max_new_tokens=20)[0, ids.input_ids.shape[1] :].tolist()
        assert [each["token_id"] for each in result["logprobs"]] == wanted
        assert result["finish_reason"] == "stop" or len(wanted) == 20


def test_the_generation_config_sets_the_sampling_defaults(tiny_llama, tmp_path, runtime, expected):
    values = {"temperature": 1.3, "top_p": 0.8}
    sampling = runtime_for(with_generation_config(tiny_llama, tmp_path / "model", do_sample=True, **values))
    sampled = texts_of(sampling, PROMPTS, max_tokens=40, seed=1)
    assert sampled == texts_of(runtime, PROMPTS, max_tokens=40, seed=1, top_k=50, **values) != expected
    assert texts_of(sampling, PROMPTS, max_tokens=40, temperature=0) == expected


def test_a_generation_config_that_cannot_be_honoured_is_refused(tiny_llama, tmp_path):
    with pytest.raises(ModelError, match="num_beams=4"):
        runtime_for(with_generation_config(tiny_llama, tmp_path / "model", num_beams=4))


def test_logprobs_are_the_models_own(runtime, tiny_llama):
    options = {"temperature": 2, "seed": 0, "repetition_penalty": 1.5}
    assert tiny.logprob_drift(runtime, tiny_llama, PROMPTS[:3], **options) < 1e-4


def test_chunks_join_to_the_plain_reply_and_stop_strings_do_not_leak(runtime, expected):
    for prompt, text in zip(PROMPTS, expected, strict=True):
        stop = text[12:16] or "never"
        instance = {"prompt": prompt, "max_tokens": 40, "stop": stop}
        events = list(runtime.run([instance], stream=True))
        assert "".join(event.delta["text"] for event in events if event.delta) == text.partition(stop)[0]
        assert events[-1].result == runtime.predict([instance])[0]


@pytest.mark.parametrize(
    ("instance", "message"),
    [
        ({"prompt": tiny.TEXT * 5}, r"prompt: it has \d{3} tokens, but the context is 512"),
        ({"prompt": "a" * 10**6}, r"prompt: it has 4097 tokens in its first 4096 characters"),
        (
            {"prompt": "a", "max_tokens": 511},
            r"max_tokens: 2 prompt tokens and 511 more exceed the context of 512",
        ),
        ({"prompt": "a", "json_schema": {"type": "tuple"}}, r"json_schema: .*tuple"),
    ],
)
def test_refusals_name_the_numbers(runtime, instance, message):
    with pytest.raises(BadRequest, match=message):
        runtime.predict([instance])


def test_answers_follow_their_schema(runtime):
    fields = {
        "ripe": {"type": "boolean"},
        "kind": {"enum": ["nut", "fruit"]},
        "name": {"type": "string", "maxLength": 5},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    for text in texts_of(runtime, PROMPTS, json_schema=schema, temperature=1, seed=0):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_leaving_frees_what_a_request_holds_and_harms_no_other(model_type, tmp_path):
    folder = tiny.causal_lm(tmp_path, model_type)
    runtime = runtime_for(folder)
    for name, prompt in (("stays", PROMPTS[1]), ("leaves", PROMPTS[2]), ("leaves early", PROMPTS[3])):
        runtime.submit(Request(name, [{"prompt": prompt, "max_tokens": 10 if name == "stays" else 300}]))
    runtime.abort("leaves early")
    events = runtime.step() + runtime.step()
    runtime.abort("leaves")
    events += [event for _ in range(10) for event in runtime.step()]
    assert [event.result["text"] for event in events] == tiny.reference_texts(folder, PROMPTS[1:2], 10)
    assert not runtime.busy
    assert runtime.stats().get("kv_blocks_used", 0) == 0


def test_logits_that_are_not_finite_fail_their_request_alone(tiny_llama, tmp_path, expected):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][tiny.tokenizer().convert_tokens_to_ids("~")] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    runtime = runtime_for(folder)
    runtime.submit(Request("broken", [{"prompt": "~ and more"}]))
    runtime.submit(Request("sound", [{"prompt": PROMPTS[0], "max_tokens": 40}]))
    events = {event.request_id: event for _ in range(40) for event in runtime.step()}
    assert isinstance(events["broken"].error, MarulaError)
    assert "not finite" in str(events["broken"].error)
    assert events["sound"].result["text"] == expected[0]


@pytest.mark.parametrize("kernel", ["act_and_mul", "attention"])
def test_a_wrong_kernel_is_caught_at_start_up(kernel, tiny_llama, expected, monkeypatch, caplog):
    right = getattr(operations, kernel)
    monkeypatch.setattr(operations, kernel, lambda *args: right(*args) * 1.05)
    with caplog.at_level("WARNING", "marula"):
        runtime = runtime_for(tiny_llama, device="cpu")
    assert runtime.describe()["engine"]["path"] == "paged"
    assert runtime.stats()["engine_fallback"] == 1
    assert "differ from the plain model's" in caplog.text
    assert texts_of(runtime, PROMPTS, max_tokens=40) == expected


def test_running_a_step_ahead_changes_no_answer(tiny_llama, expected):
    """A GPU's next step is launched before stops are seen. The cache is so small that blocks are reused."""
    runtime = runtime_for(tiny_llama, kv_cache_size=2**18)
    engine = runtime.task.engine
    engine._sizes = dataclasses.replace(engine._sizes, overlap_scheduling=True)
    stops = [text[8:12] or "never" for text in expected]
    instances = [{"prompt": p, "max_tokens": 40, "stop": s} for p, s in zip(PROMPTS, stops, strict=True)]
    assert [each["text"] for each in runtime.predict(instances)] == [
        text.partition(stop)[0] for text, stop in zip(expected, stops, strict=True)
    ]
    assert texts_of(runtime, PROMPTS, max_tokens=40) == expected
    assert runtime.stats()["kv_blocks_used"] == 0


def test_a_special_token_works_as_a_stop_string(tiny_llama, tmp_path):
    runtime = runtime_for(with_generation_config(tiny_llama, tmp_path / "model", sequence_bias=[[[1], 99.0]]))
    results = runtime.predict([{"prompt": "a", "max_tokens": 5} | more for more in ({"stop": "<s>"}, {})])
    assert [(each["finish_reason"], each["completion_tokens"]) for each in results] == [
        ("stop", 1),
        ("length", 5),
    ]


def test_rules_that_leave_no_token_are_the_requests_fault(runtime):
    endless = {"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}}
    with pytest.raises(BadRequest, match="schema"):
        runtime.predict([{"prompt": "a", "json_schema": endless}])
