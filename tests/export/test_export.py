import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from marula.export import run as export_module
from marula.export.quality import read_passages
from tests import tiny, tiny_classifiers, tiny_seq2seq
from tests.fake_gcs import FakeGcs
from tests.folders import marula
from tests.quantization.checkpoints import FIXTURES, changed_copy, distance, load, loaded

IDS = torch.arange(3, 33)[None]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "exported modèle"


@pytest.fixture
def run(out, capsys):
    """Runs the command, and returns its exit code and what it printed."""

    def run(*arguments):
        capsys.readouterr()
        return marula("export", *arguments, "-o", out), "".join(capsys.readouterr())

    return run


@pytest.fixture
def export(run):
    def export(*arguments):
        code, printed = run(*arguments, "--json")
        assert code == 0, printed
        return json.loads(printed)

    return export


@pytest.fixture
def refusal(run, out):
    def refusal(*arguments):
        code, printed = run(*arguments)
        assert code != 0
        assert not list(out.parent.glob(f"*{out.name}*"))
        return printed

    return refusal


def logits(folder, adapter=None, **options):
    return tiny.reference_model(folder, adapter, **options)(IDS).logits


def test_a_training_checkpoint_becomes_a_complete_sharded_model(export, out, tiny_llama, tmp_path):
    checkpoint = shutil.copytree(tiny_llama, tmp_path / "checkpoint-50")
    kept = {
        "trainer_state.json": '{"global_step": 50}',
        "generation_config.json": '{"temperature": 0.3}',
        "LICENSE": "Mine",
        "preprocessor_config.json": "{}",
    }
    for name, text in (kept | {"optimizer.pt": "state", "training_args.bin": "arguments"}).items():
        (checkpoint / name).write_text(text)

    report = export(checkpoint, "--max-shard-size", "200kB")

    shards = sorted(out.glob("model-*.safetensors"))
    assert len(shards) > 1
    assert shards[0].stat().st_mode == (out / "config.json").stat().st_mode
    assert {name: (out / name).read_text() for name in kept} == kept
    assert set(report["files"]) == {path.name for path in out.iterdir()}
    assert not {"optimizer.pt", "training_args.bin"} & set(report["files"])
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.CHAT_TEMPLATE
    assert json.loads((out / "tokenizer.json").read_bytes())["truncation"] is None
    assert torch.equal(logits(out), logits(tiny_llama))
    assert report["perplexity_after"] == pytest.approx(report["perplexity_before"])


def test_a_checkpoint_in_a_bucket_keeps_its_trainer_state(export, out, tiny_llama):
    with FakeGcs() as gcs:
        gcs.put_folder("gs://runs/checkpoint-7", tiny_llama)
        gcs.put("gs://runs/checkpoint-7/trainer_state.json", b'{"global_step": 7}')
        export("gs://runs/checkpoint-7")
    assert json.loads((out / "trainer_state.json").read_bytes()) == {"global_step": 7}
    assert torch.equal(logits(out), logits(tiny_llama))


def test_an_archive_is_exported_with_its_default_adapter(export, out, tiny_llama, tiny_adapters, tmp_path):
    assert marula("pack", tiny_llama, "--adapter", tiny_adapters["two"], "-o", tmp_path / "model.mar") == 0
    export(tmp_path / "model.mar", "--merge")
    assert distance(logits(out), logits(tiny_llama, tiny_adapters["two"])) < 1e-5


def test_the_perplexity_is_that_of_transformers(export, tiny_llama, tmp_path):
    text = (tiny.TEXT * 5)[:1500]
    (tmp_path / "text.txt").write_text(text, encoding="utf-8-sig")
    ids = tiny.tokenizer()(text[:700], return_tensors="pt").input_ids[:, :256]
    expected = tiny.reference_model(tiny_llama)(ids, labels=ids).loss.exp().item()
    assert export(tiny_llama, "--text", tmp_path / "text.txt")["perplexity_before"] == pytest.approx(
        expected, rel=1e-4
    )


def test_calibration_and_measurement_share_no_text():
    calibration, measured = read_passages(None)
    assert calibration and measured and not set(calibration) & set(measured)


@pytest.mark.parametrize(("flags", "dtype"), [((), torch.bfloat16), (("--precision", "fp16"), torch.float16)])
def test_the_precision_is_the_checkpoints_unless_a_flag_says_otherwise(
    export, out, tmp_path, monkeypatch, flags, dtype
):
    monkeypatch.setenv("PRECISION_LOADING_MODE", "4bit")
    base = tiny.causal_lm(tmp_path / "base", dtype=torch.bfloat16)
    export(base, *flags)
    expected = {name: tensor.to(dtype) for name, tensor in load_file(base / "model.safetensors").items()}
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(out).dtype == dtype


def test_a_merged_adapter_answers_as_in_peft_and_brings_its_own_files(
    export, out, tiny_llama, tiny_adapters, tmp_path
):
    adapter = shutil.copytree(tiny_adapters["one"], tmp_path / "checkpoint-9")
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (adapter / "trainer_state.json").write_text("{}")
    export(adapter, "--merge")
    assert distance(logits(out), logits(tiny_llama, adapter)) < 1e-5
    assert AutoTokenizer.from_pretrained(out).chat_template == "{{ messages[0].content }}!"
    assert (out / "trainer_state.json").is_file()
    assert not (out / "adapter_config.json").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_new_end_token_and_its_bases_template_are_kept(export, out, tiny_llama, tmp_path):
    adapter = tmp_path / "chat"
    grown = tiny.chat_lora(tiny_llama, adapter)
    (adapter / "chat_template.jinja").unlink()
    export(tiny_llama, "--adapter", adapter, "--merge")
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<|end|>", tiny.CHAT_TEMPLATE)
    assert tiny.reference_model(out).generation_config.eos_token_id == [2, tokenizer.eos_token_id]
    assert distance(logits(out), logits(grown, adapter)) < 1e-5


def test_a_new_head_does_not_inherit_the_problem_type_of_the_old_one(export, out, tmp_path):
    base = tiny_classifiers.classifier(tmp_path / "base", problem_type="multi_label_classification")
    tiny_classifiers.classifier_lora(base, tmp_path / "lora", num_labels=5)
    export(base, "--adapter", tmp_path / "lora", "--merge")
    config = AutoModelForSequenceClassification.from_pretrained(out).config
    assert (config.num_labels, config.problem_type) == (5, None)


def test_force_does_not_replace_the_folder_that_holds_the_archive(run, out, tiny_llama):
    assert marula("pack", tiny_llama, "-o", out / "model.mar") == 0
    code, printed = run(out / "model.mar", "--force")
    assert code != 0
    assert "would replace" in printed
    assert (out / "model.mar").is_file()


@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({}, True),
    ],
)
def test_a_tied_base_keeps_an_embedding_and_a_head_that_were_trained_apart(
    export, out, tmp_path, options, tied
):
    base = tiny.causal_lm(tmp_path / "base", tie_word_embeddings=True)
    adapter = tiny.lora(base, tmp_path / "adapter", **options)
    export(base, "--adapter", adapter, "--merge")
    model = tiny.reference_model(out)
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight) == tied
    assert distance(model(IDS).logits, logits(base, adapter)) < 1e-5


def test_a_classifier_gets_its_head_and_labels_from_the_adapter(export, out, tiny_llama, tmp_path):
    kind = {"auto_class": AutoModelForSequenceClassification}
    adapter = tiny.lora(tiny_llama, tmp_path / "adapter", task_type="SEQ_CLS", **kind)
    (adapter / "config.json").write_text(json.dumps({"id2label": {0: "sour", 1: "sweet"}}))
    assert export(adapter, "--merge")["task"] == "text-classification"
    assert tiny.reference_model(out, **kind).config.label2id == {"sour": 0, "sweet": 1}
    assert distance(logits(out, **kind), logits(tiny_llama, adapter, **kind)) < 1e-5


def test_a_seq2seq_model_is_merged_and_held_to_its_own_answers(export, out, tmp_path):
    base = tiny_seq2seq.seq2seq_lm(tmp_path / "base", "bart")
    adapter = tiny_seq2seq.lora(base, tmp_path / "adapter")
    report, prompts = export(adapter, "--merge"), tiny.prompts(2)
    assert report["perplexity_after"] == pytest.approx(report["perplexity_before"])
    assert tiny_seq2seq.reference_answers(out, prompts, max_new_tokens=6) == tiny_seq2seq.reference_answers(
        base, prompts, adapter, max_new_tokens=6
    )


def test_a_head_that_nobody_trained_is_refused(refusal, tiny_adapters):
    assert "score.weight" in refusal(tiny_adapters["one"], "--merge", "--task", "text-classification")


@pytest.mark.parametrize(("mode", "error"), [("8bit", 0.1), ("4bit", 0.6), ("awq", 0.6)])
def test_a_quantized_export_loads_in_its_mode(export, out, tiny_llama, tiny_adapters, mode, error):
    export(tiny_adapters["one"], "--merge", "--quantization", mode)
    model = load(out)
    assert (loaded(out).quantization, model.config.use_cache) == (mode, True)
    assert distance(model(IDS).logits, logits(tiny_llama, tiny_adapters["one"])) < error
    assert (out / "model.safetensors").stat().st_size < 0.6 * (
        tiny_llama / "model.safetensors"
    ).stat().st_size


def test_a_ruined_model_is_not_kept(refusal, tiny_llama, monkeypatch):
    monkeypatch.setattr(export_module, "cast_model", lambda model, dtype: model.lm_head.weight.mul_(5))
    assert "the export was not kept: perplexity went from" in refusal(tiny_llama)


def test_weights_that_overflow_float16_are_named(refusal, tiny_llama, tmp_path):
    large = changed_copy(
        tiny_llama, tmp_path / "large", tensors=lambda all: all["model.embed_tokens.weight"][0].fill_(1e6)
    )
    assert "model.embed_tokens.weight has values too large" in refusal(large, "--precision", "float16")


def test_a_checkpoint_without_a_tokenizer_can_be_given_one(refusal, export, out, tiny_llama, tmp_path):
    bare = shutil.copytree(tiny_llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "holds no tokenizer" in refusal(bare)
    assert "tokenizer.json" in export(bare, "--tokenizer", tiny_llama)["files"]


def test_mistakes_are_refused_with_their_remedy(refusal, tiny_llama, tiny_adapters, tmp_path):
    (tmp_path / "short.txt").write_text("Too little.")
    assert "fold it in with --merge" in refusal(tiny_adapters["one"])
    assert "--merge needs an adapter" in refusal(tiny_llama, "--merge")
    assert "choose from: awq, 8bit, 4bit" in refusal(tiny_llama, "--quantization", "gptq")
    assert "is already quantized" in refusal(FIXTURES / "awq")
    assert "give at least 1400" in refusal(tiny_llama, "--text", tmp_path / "short.txt")
    assert "tokenizer is not this model's" in refusal(tiny.causal_lm(tmp_path / "small", vocab_size=99))
    assert "cannot be read" in refusal(tiny_llama, "--text", tmp_path / "absent.txt")
    assert "cannot quantize a gpt2" in refusal(
        tiny.causal_lm(tmp_path / "gpt2", "gpt2"), "--quantization", "awq"
    )


def test_output_is_replaced_only_by_force_and_never_when_it_is_the_input(run, out, tiny_llama):
    shutil.copytree(tiny_llama, out)
    assert "--force" in run(tiny_llama)[1]
    assert "would replace" in run(out, "--force")[1]
    code, printed = run(tiny_llama, "--force", "--precision", "bfloat16")
    assert (code, printed.splitlines()[1][:11]) == (0, "Perplexity:")
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
