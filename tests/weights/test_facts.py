import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from marula.errors import ModelError
from marula.storage import FolderSource
from marula.weights.facts import Facts, read_facts
from marula.weights.kind import task_of
from tests import tiny, tiny_classifiers, tiny_diffusion, tiny_seq2seq
from tests.fake_gcs import FakeGcs
from tests.folders import marula, safetensors, write

QUANTIZED = Path(__file__).parents[1] / "quantization" / "fixtures"
BERT = {"architectures": ["BertForMaskedLM"]}
LLAMA = {"architectures": ["LlamaForCausalLM"]}


def inspected(capsys, model):
    capsys.readouterr()
    assert marula("inspect", model, "--json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("config", "adapter", "task"),
    [
        (LLAMA, {}, "text-generation"),
        (LLAMA, {"task_type": "SEQ_CLS"}, "text-classification"),
        (BERT, {"task_type": "TOKEN_CLS", "modules_to_save": ["classifier"]}, "token-classification"),
        (BERT, {"task_type": "QUESTION_ANS"}, "question-answering"),
        (BERT, {"task_type": "FEATURE_EXTRACTION"}, "embedding"),
        (BERT, {"modules_to_save": ["classifier"]}, "text-classification"),
        (LLAMA, {"modules_to_save": ["lm_head"]}, "text-generation"),
        ({"architectures": ["GPT2Model"]}, {"task_type": "CAUSAL_LM"}, "text-generation"),
        ({"architectures": ["OwnModel"], "auto_map": {"AutoModelForCausalLM": "a.B"}}, {}, "text-generation"),
        ({"architectures": ["MarianMTModel"], "is_encoder_decoder": True}, {}, "seq2seq"),
        (
            {"architectures": ["BartForSequenceClassification"], "is_encoder_decoder": True},
            {},
            "text-classification",
        ),
        ({"_class_name": "FluxPipeline", "text_encoder": []}, {}, "text-to-image"),
    ],
)
def test_the_task_comes_from_the_files(config, adapter, task):
    assert task_of("a-t5-classifier", config, adapter) == task


@pytest.mark.parametrize(
    ("config", "adapter", "named"),
    [
        ({}, {}, "config.json"),
        (BERT, {}, "BertForMaskedLM"),
        (
            {"architectures": ["SpeechT5ForTextToSpeech"], "is_encoder_decoder": True, "num_mel_bins": 80},
            {},
            "SpeechT5",
        ),
        ({"architectures": ["ViTModel"], "num_channels": 3}, {}, "ViTModel"),
        ({"architectures": ["T5EncoderModel"], "is_encoder_decoder": True}, {}, "T5EncoderModel"),
        ({"_class_name": "DDPMPipeline", "unet": []}, {}, "no prompt"),
    ],
)
def test_other_kinds_of_model_are_refused(config, adapter, named):
    with pytest.raises(ModelError, match=named):
        task_of("model", config, adapter)


@pytest.mark.parametrize(
    ("build", "auto_class", "structure"),
    [
        (tiny.causal_lm, "AutoModelForCausalLM", "decoder-only"),
        (
            lambda at: tiny.causal_lm(at, "gpt2", intermediate_size=None),
            "AutoModelForCausalLM",
            "decoder-only",
        ),
        (lambda at: tiny_seq2seq.seq2seq_lm(at, "bart"), "AutoModelForSeq2SeqLM", "encoder-decoder"),
        (tiny_seq2seq.seq2seq_lm, "AutoModelForSeq2SeqLM", "encoder-decoder"),
        (tiny_classifiers.classifier, "AutoModelForSequenceClassification", "encoder-only"),
    ],
)
def test_facts_are_those_of_the_loaded_model(tmp_path, build, auto_class, structure):
    model = getattr(transformers, auto_class).from_pretrained(build(tmp_path))
    facts = read_facts(FolderSource(tmp_path))
    assert (facts.parameters, facts.structure, facts.dtype) == (model.num_parameters(), structure, "float32")
    assert facts.embedding_size == model.get_input_embeddings().embedding_dim
    assert facts.context_length == getattr(model.config, "max_position_embeddings", None)
    # Some tools save tied weights under each of their names.
    save_file(
        {name: each.clone() for name, each in model.state_dict().items()}, tmp_path / "model.safetensors"
    )
    assert read_facts(FolderSource(tmp_path)).parameters == model.num_parameters()


def test_a_pipeline_counts_all_its_parts(tmp_path):
    pipeline = tiny_diffusion.reference_pipeline(tiny_diffusion.stable_diffusion(tmp_path))
    facts = read_facts(FolderSource(tmp_path))
    parts = (pipeline.unet, pipeline.vae, pipeline.text_encoder)
    assert facts.parameters == sum(part.num_parameters() for part in parts)
    assert (facts.task, facts.structure, facts.shards, facts.context_length) == (
        "text-to-image",
        "diffusion",
        3,
        77,
    )


@pytest.mark.parametrize("mode", ["awq", "gptq"])
def test_packed_weights_count_at_their_true_number(mode):
    config = transformers.AutoConfig.from_pretrained(QUANTIZED / mode)
    del config.quantization_config
    facts = read_facts(FolderSource(QUANTIZED / mode))
    expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert (facts.parameters, facts.quantization) == (expected, mode)


@pytest.mark.parametrize("mode", ["4bit", "8bit"])
def test_bitsandbytes_weights_count_at_their_true_number(tiny_llama, tmp_path, mode):
    config = transformers.BitsAndBytesConfig(**{f"load_in_{mode}": True}, bnb_4bit_use_double_quant=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(tiny_llama, quantization_config=config, device_map="cpu").save_pretrained(tmp_path)
    facts = read_facts(FolderSource(tmp_path))
    assert (facts.parameters, facts.quantization) == (load(tiny_llama).num_parameters(), mode)


def test_an_adapters_weights_alone_are_no_model(tiny_adapters, tmp_path, capsys):
    shutil.copytree(tiny_adapters["one"], tmp_path / "lora")
    for place, cause in [
        (tmp_path, "inside it (lora)"),
        (tmp_path / "lora" / "adapter_model.safetensors", "folder"),
    ]:
        assert marula("inspect", place) != 0
        assert cause in capsys.readouterr().err


def test_pickled_weights_are_estimated(tiny_llama, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    facts = read_facts(FolderSource(tmp_path))
    assert facts.parameters_estimated
    assert facts.parameters == pytest.approx(model.num_parameters(), rel=0.05)


def test_gpus_for_eight_billion_parameters():
    facts = Facts(
        None, None, "decoder-only", 8 * 10**9, False, 7 * 10**9, 4096, "bfloat16", None, 4, 0, 8192, 65536
    )
    assert 16e9 < facts.memory("bfloat16") < 20e9
    smallest = [
        facts.gpus(*each)[0].name for each in [(), ("float32",), ("auto", "4bit"), ("bfloat16", "4bit")]
    ]
    assert smallest == ["L4", "A100 40GB", "T4", "L4"]


def test_a_model_an_adapter_and_archives_in_a_bucket_are_read_in_place(tmp_path, capsys, monkeypatch):
    base = tiny.causal_lm(tmp_path / "base", vocab_size=20_000)
    expected = inspected(capsys, base)["parameters"]
    assert inspected(capsys, tiny.lora(base, tmp_path / "lora"))["base"] == str(base)
    monkeypatch.setenv("MARULA_CACHE_DIR", str(tmp_path / "cache"))
    with FakeGcs() as bucket:
        bucket.redirect(monkeypatch)
        uri = bucket.put_folder("gs://models/base", base)
        assert marula("pack", tmp_path / "lora", "-o", tmp_path / "full.mar") == 0
        assert marula("pack", base, "-o", tmp_path / "unpacked", "--unpacked") == 0
        assert marula("pack", uri, "-o", tmp_path / "thin.mar", "--thin") == 0
        remote = bucket.put("gs://models/full.mar", (tmp_path / "full.mar").read_bytes())
        for model in (uri, remote, tmp_path / "full.mar", tmp_path / "thin.mar", tmp_path / "unpacked"):
            assert inspected(capsys, model)["parameters"] == expected
        assert list(inspected(capsys, remote)["adapters"]) == ["default"]
    assert not list((tmp_path / "cache").rglob("*"))


def test_file_tools_import_no_torch(tiny_llama, tmp_path):
    script = (
        "import sys\nfrom marula.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    )
    for arguments in (
        ["--help"],
        ["shard", tiny_llama, tmp_path / "out"],
        ["pack", tiny_llama, "-o", tmp_path / "a.mar"],
        ["inspect", tiny_llama],
    ):
        done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert "LlamaForCausalLM (decoder-only)" in done.stdout


KEYS = [
    "architectures",
    "_class_name",
    "text_config",
    "quantization_config",
    "bits",
    "hidden_size",
    "n_layer",
    "n_head",
    "dtype",
]


@given(
    st.dictionaries(
        st.sampled_from(KEYS),
        st.recursive(
            st.none() | st.booleans() | st.integers() | st.sampled_from(["", "APipeline", "AForCausalLM"]),
            lambda inner: (
                st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
            ),
        ),
    )
)
def test_a_config_of_any_form_gives_facts(tmp_path, config):
    write(tmp_path, {"config.json": json.dumps(config).encode(), "model.safetensors": safetensors(8)})
    facts = read_facts(FolderSource(tmp_path))
    assert facts.parameters == 8
    assert facts.memory("float32") > 0
