"""Every answer is compared with transformers' `generate` on the same files."""

import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from marula.errors import BadRequest, ModelError
from marula.messages import Request
from marula.models.parts.encoder_decoder import CrossAttention
from tests import tiny, tiny_seq2seq
from tests.engine.support import path_of
from tests.tasks.seq2seq.support import answers, serve
from tests.tiny_seq2seq import reference_answers, seq2seq_lm

PROMPTS = tiny.prompts(6)
WITHOUT_CODES = ["t5", "madlad", "mt5", "umt5", "bart", "marian", "pegasus", "blenderbot"]


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", WITHOUT_CODES)
def test_prompts_of_unequal_length_get_their_solo_answers(seq2seq_folder, seq2seq_runtime, kind, beams):
    runtime = seq2seq_runtime(kind)
    expected = reference_answers(seq2seq_folder(kind), PROMPTS, max_new_tokens=16, num_beams=beams)
    assert answers(runtime, PROMPTS, max_tokens=16, num_beams=beams) == expected
    assert path_of(runtime) == "paged"


@pytest.mark.parametrize(
    ("kind", "source", "target", "token"),
    [
        ("nllb", "deu_Latn", "fra_Latn", "fra_Latn"),
        ("m2m100", "de", "fr", "__fr__"),
        ("mbart", "de_DE", "fr_XX", "fr_XX"),
    ],
)
def test_language_codes_mark_the_source_and_force_the_first_token(
    seq2seq_folder, seq2seq_runtime, kind, source, target, token
):
    folder, runtime = seq2seq_folder(kind), seq2seq_runtime(kind)
    forced = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(token)
    for beams, language in ((2, source), (1, None)):
        expected = reference_answers(
            folder, PROMPTS, src_lang=language, forced_bos_token_id=forced, max_new_tokens=9, num_beams=beams
        )
        codes = {"source_lang": language, "target_lang": target.upper()}
        found = answers(runtime, PROMPTS, max_tokens=9, num_beams=beams, **codes)
        assert found == expected
        assert not any(token in text for text, _ in found)
    assert path_of(runtime) == "paged"
    assert target in runtime.describe()["languages"]


def test_the_first_mbart_starts_its_answer_with_the_language(seq2seq_folder, seq2seq_runtime):
    folder = seq2seq_folder("mbart25")
    start = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("ro_RO")
    expected = reference_answers(
        folder, PROMPTS, src_lang="de_DE", decoder_start_token_id=start, max_length=9
    )
    codes = {"source_lang": "de_DE", "target_lang": "ro_RO"}
    assert answers(seq2seq_runtime("mbart25"), PROMPTS, max_length=9, **codes) == expected


def test_an_adapter_brings_its_own_tokenizer(seq2seq_folder, tmp_path):
    base = seq2seq_folder("t5")
    tiny_seq2seq.lora(base, tmp_path)
    AutoTokenizer.from_pretrained(seq2seq_folder("madlad")).save_pretrained(tmp_path)
    runtime = serve(base, adapter=str(tmp_path))
    [result] = runtime.predict([{"prompt": "A", "target_lang": "de", "max_tokens": 1}])
    assert result["prompt_tokens"] == len(AutoTokenizer.from_pretrained(tmp_path)("<2de> A").input_ids)
    with pytest.raises(BadRequest, match="the tokenizer knows and the model does not"):
        runtime.predict([{"prompt": "yellow"}])
    with pytest.raises(BadRequest, match="no language codes"):
        runtime.predict([{"prompt": "A", "target_lang": "de", "adapter": "base"}])


def test_an_adapter_brings_its_own_generation_config(seq2seq_folder, tmp_path):
    base, rules = seq2seq_folder("t5"), {"num_beams": 3, "no_repeat_ngram_size": 1, "max_new_tokens": 7}
    tiny_seq2seq.lora(base, tmp_path)
    GenerationConfig.from_pretrained(base, **rules).save_pretrained(tmp_path)
    expected = reference_answers(base, PROMPTS, tmp_path, **rules)
    assert answers(serve(base, adapter=str(tmp_path)), PROMPTS) == expected


def test_a_requests_source_language_is_not_the_default_of_a_later_adapter(seq2seq_folder, tmp_path):
    base = seq2seq_folder("nllb")
    adapter = tiny_seq2seq.lora(base, tmp_path / "late")
    GenerationConfig.from_pretrained(base).save_pretrained(adapter)
    options = {"prompt": "A tree", "target_lang": "fra_Latn", "max_tokens": 3, "logprobs": 0}
    runtime = serve(base, adapter=str(adapter), adapter_root=str(tmp_path))
    [expected] = runtime.predict([options])
    assert runtime.predict([options | {"source_lang": "deu_Latn"}]) != [expected]
    assert runtime.predict([options | {"adapter": "late"}]) == [expected]


def test_madlad_gets_its_target_as_a_tag(seq2seq_folder, seq2seq_runtime):
    tagged = [f"<2zh_Hant> {prompt}" for prompt in PROMPTS]
    expected = reference_answers(seq2seq_folder("madlad"), tagged, max_new_tokens=8)
    assert answers(seq2seq_runtime("madlad"), PROMPTS, max_tokens=8, target_lang="zh-hant") == expected


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("nllb", {}, "target_lang: this model needs one"),
        ("nllb", {"target_lang": "fr"}, "unknown language 'fr'; the nearest are fra_Latn"),
        ("m2m100", {"target_lang": "fr", "source_lang": "xx"}, "source_lang: unknown language 'xx'"),
        ("madlad", {"target_lang": "tlh"}, "target_lang: unknown language"),
        ("madlad", {"source_lang": "de"}, "source_lang: this model takes no source language"),
        ("t5", {"target_lang": "de"}, "target_lang: this model has no language codes"),
    ],
)
def test_a_language_that_would_be_ignored_is_refused(seq2seq_runtime, kind, options, message):
    with pytest.raises(BadRequest, match=message):
        answers(seq2seq_runtime(kind), ["A tree"], **options)


@pytest.mark.parametrize(("kind", "options"), [("t5", {}), ("nllb", {"target_lang": "fra_Latn"})])
def test_truncate_cuts_a_prompt_as_the_tokenizer_does(seq2seq_folder, seq2seq_runtime, kind, options):
    runtime, tokenizer = seq2seq_runtime(kind), AutoTokenizer.from_pretrained(seq2seq_folder(kind))
    prompt, limit = f"{tiny.TEXT} " * 400, runtime.describe()["context_length"]
    with pytest.raises(BadRequest, match=f"reads {limit}"):
        answers(runtime, [prompt], **options)
    work = runtime.task.prepare(runtime.task.options(prompt=prompt, truncate=True, **options))
    assert work.sequence.source == tokenizer(prompt, truncation=True, max_length=limit).input_ids


SUMMARIZER = {
    "num_beams": 4,
    "no_repeat_ngram_size": 2,
    "min_length": 6,
    "max_length": 15,
    "length_penalty": 2.0,
}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("bart", SUMMARIZER | {"early_stopping": True, "forced_bos_token_id": 1, "forced_eos_token_id": 2}),
        ("bart", {"no_repeat_ngram_size": 3, "min_new_tokens": 4, "max_new_tokens": 12}),
        ("madlad", {"repetition_penalty": 1.7, "max_length": 12, "suppress_tokens": [9, 10]}),
        ("madlad", {"repetition_penalty": 1.7, "num_beams": 3, "max_length": 12, "eos_token_id": [1, 30]}),
        ("marian", {"num_beams": 4, "bad_words_ids": [[25]], "renormalize_logits": True, "max_length": 9}),
        ("nllb", {"forced_bos_token_id": 99, "max_length": 10}),
    ],
)
def test_generation_config_holds(tmp_path, kind, config):
    if kind == "nllb":
        tokenizer = AutoTokenizer.from_pretrained(seq2seq_lm(tmp_path, kind))
        config = config | {"forced_bos_token_id": tokenizer.convert_tokens_to_ids("deu_Latn")}
    seq2seq_lm(tmp_path, kind, **config)
    assert answers(serve(tmp_path), PROMPTS) == reference_answers(tmp_path, PROMPTS)


def test_a_generation_config_that_cannot_be_honoured_is_refused(tmp_path):
    with pytest.raises(ModelError, match="32 beams"):
        serve(seq2seq_lm(tmp_path, num_beams=32))


@pytest.fixture(scope="module")
def quick_to_end(tmp_path_factory):
    """A model for which a fifth of all tokens end the answer, so that beams end at all lengths."""
    folder = seq2seq_lm(tmp_path_factory.mktemp("ends"), "madlad", eos_token_id=list(range(1, 90, 5)))
    return serve(folder), AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@settings(max_examples=40)
@given(
    prompt=st.sampled_from(tiny.prompts(20)),
    beams=st.integers(2, 5),
    max_tokens=st.integers(1, 12),
    length_penalty=st.sampled_from([-1.0, 0.0, 0.6, 1.0, 2.0]),
    early_stopping=st.sampled_from([False, True, "never"]),
)
def test_beams_end_as_in_transformers(
    quick_to_end, prompt, beams, max_tokens, length_penalty, early_stopping
):
    runtime, model, tokenizer = quick_to_end
    rules = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    vars(runtime.task.model.generation_config).update(rules)
    inputs = tokenizer(prompt, return_tensors="pt")
    [expected] = model.generate(**inputs, num_beams=beams, max_new_tokens=max_tokens, **rules)
    [result] = runtime.predict(
        [{"prompt": prompt, "num_beams": beams, "max_tokens": max_tokens, "logprobs": 0}]
    )
    assert [each["token_id"] for each in result["logprobs"]] == expected[1:].tolist()


@pytest.mark.parametrize(("kind", "beams"), [("t5", 1), ("umt5", 1), ("bart", 3), ("m2m100", 1)])
def test_log_probabilities_are_the_models_own(seq2seq_folder, seq2seq_runtime, kind, beams):
    folder = seq2seq_folder(kind)
    options = {"prompt": PROMPTS[3], "max_tokens": 30, "ignore_eos": True, "logprobs": 2, "num_beams": beams}
    options |= {"temperature": 3, "seed": 1} if beams == 1 else {}
    [result] = seq2seq_runtime(kind).predict([options | ({"target_lang": "fr"} if kind == "m2m100" else {})])
    tokens = torch.tensor([[each["token_id"] for each in result["logprobs"]]])
    inputs = AutoTokenizer.from_pretrained(folder)(PROMPTS[3], return_tensors="pt")
    expected = (
        AutoModelForSeq2SeqLM.from_pretrained(folder)(**inputs, labels=tokens).logits[0].log_softmax(-1)
    )
    found = [each["logprob"] for each in result["logprobs"]]
    assert found == pytest.approx(expected.gather(1, tokens.T)[:, 0].tolist(), abs=2e-3)
    assert [each["top"][0]["token_id"] for each in result["logprobs"]] == expected.argmax(1).tolist()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("madlad", {"use_dora": True, "target_modules": ["q", "k", "wo"], "modules_to_save": ["lm_head"]}),
        ("t5", {"target_modules": ["relative_attention_bias", "v"]}),
        ("bart", {"r": 8, "target_modules": ["v_proj", "fc2"]}),
    ],
)
def test_requests_for_different_adapters_each_get_pefts_answer(seq2seq_folder, tmp_path, kind, options):
    base = seq2seq_folder(kind)
    adapters = {
        "one": tiny_seq2seq.lora(base, tmp_path / "1", 1),
        "two": tiny_seq2seq.lora(base, tmp_path / "2", 2, **options),
    }
    runtime = serve(base, adapters={name: str(folder) for name, folder in adapters.items()})
    asked = [
        (prompt, name, 1 + index % 2)
        for index, prompt in enumerate(PROMPTS[1:5])
        for name in ("one", "base", "two")
    ]
    results = runtime.predict(
        [
            {"prompt": prompt, "adapter": name, "num_beams": beams, "max_tokens": 10}
            for prompt, name, beams in asked
        ]
    )
    found = [(result["text"], result["completion_tokens"]) for result in results]
    assert found == [
        reference_answers(base, [prompt], adapters.get(name), max_new_tokens=10, num_beams=beams)[0]
        for prompt, name, beams in asked
    ]
    assert found[0::3] != found[1::3] != found[2::3]


@pytest.mark.parametrize("kind", ["madlad", "pegasus"])
@pytest.mark.parametrize(
    ("served", "loaded", "tolerance"),
    [
        ({"precision": "bfloat16"}, {"dtype": torch.bfloat16}, 0.3),
        ({"precision": "float16"}, {"dtype": torch.float16}, 0.05),
        ({"quantization": "int8"}, {}, 0.3),
        ({"quantization": "8bit"}, {"load_in_8bit": True, "llm_int8_threshold": 1e-6}, 0.1),
        ({"quantization": "4bit"}, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, 0.01),
    ],
    ids=["bfloat16", "float16", "int8", "8bit", "4bit"],
)
def test_each_precision_and_mode_with_an_adapter(seq2seq_folder, tmp_path, kind, served, loaded, tolerance):
    from peft import PeftModel

    base = seq2seq_folder(kind)
    runtime = serve(base, adapter=str(tiny_seq2seq.lora(base, tmp_path)), **served)
    if served.get("quantization") in ("8bit", "4bit"):
        loaded = {"quantization_config": BitsAndBytesConfig(**loaded), "device_map": "cpu"}
    model = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(base, **loaded), tmp_path)
    tiny.on_plain_4bit_kernels(model)
    tokenizer, errors = AutoTokenizer.from_pretrained(base), []
    for prompt in PROMPTS:
        [result] = runtime.predict([{"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "logprobs": 0}])
        tokens = torch.tensor([[each["token_id"] for each in result["logprobs"]]])
        logits = model(**tokenizer(prompt, return_tensors="pt"), labels=tokens).logits[0].float()
        expected = logits.log_softmax(-1).gather(1, tokens.T)[:3, 0]
        errors += (
            (expected - torch.tensor([each["logprob"] for each in result["logprobs"][:3]])).abs().tolist()
        )
    assert torch.tensor(errors).median() < tolerance
    assert path_of(runtime) == "paged"


def test_a_decoder_that_differs_from_the_models_own_is_not_used(seq2seq_folder, monkeypatch):
    monkeypatch.setattr(CrossAttention, "run", lambda self, rows: rows)
    runtime = serve(seq2seq_folder("bart"))
    assert path_of(runtime) == "generate"
    for beams in (1, 3):
        expected = reference_answers(seq2seq_folder("bart"), PROMPTS, max_new_tokens=6, num_beams=beams)
        assert answers(runtime, PROMPTS, max_tokens=6, num_beams=beams) == expected


@pytest.mark.hub
def test_flan_t5_translates_as_in_transformers():
    prompts = ["translate English to German: The house is wonderful.", f"summarize: {tiny.TEXT}"]
    runtime = serve("google/flan-t5-small")
    for beams in (1, 4):
        expected = reference_answers(runtime.task.spec.folder, prompts, max_new_tokens=24, num_beams=beams)
        assert answers(runtime, prompts, max_tokens=24, num_beams=beams) == expected
    assert expected[0][0].startswith("Das Haus")


def test_a_requests_trace_tells_decode_from_prefill(seq2seq_runtime):
    runtime, request = (
        seq2seq_runtime("bart"),
        Request("traced", [{"prompt": "A", "max_tokens": 4, "ignore_eos": True}]),
    )
    runtime.submit(request)
    while runtime.busy:
        before_last_step = time.monotonic()
        runtime.step()
    assert request.trace.started_at <= request.trace.first_output_at < before_last_step
