"""What `serve` refuses, `inspect`, `pack` and `deploy` refuse in the same words, from configs and headers."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import configuration_auto, modeling_auto
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from marula import descriptions
from marula.descriptions import BUILT_IN, TaskDescription
from marula.errors import BadRequest, MarulaError, ModelError
from marula.runtime import Runtime
from marula.settings import Settings
from marula.storage.gcs import GcsSource
from marula.vertex.bundle import read_bundle
from marula.weights import known
from marula.weights.kind import task_of
from tests import tiny, tiny_classifiers
from tests.fake_gcs import FakeGcs
from tests.folders import marula
from tests.quantization.checkpoints import changed_copy


def with_config(**values):
    return lambda base, at: changed_copy(base, at, lambda config: config.update(values))


def renamed(name, keep_config=True):
    def build(base, at):
        shutil.copytree(base, at)
        (at / "model.safetensors").rename(at / name)
        if not keep_config:
            (at / "config.json").rename(at / "params.json")

    return build


def float8(base, at):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors[f"{name}_scale"] = tensors[name].abs().max() / 448
            tensors[name] = (tensors[name] / tensors[f"{name}_scale"]).to(torch.float8_e4m3fn)

    changed_copy(base, at, tensors=quantize)


def chooser(base, at):
    config = transformers.AutoConfig.from_pretrained(tiny_classifiers.classifier(at))
    transformers.AutoModelForMultipleChoice.from_config(config).save_pretrained(at)


def decoder_tagger(base, at):
    transformers.AutoModelForTokenClassification.from_pretrained(base).save_pretrained(
        shutil.copytree(base, at)
    )


def output_dir(best):
    def build(base, at):
        for step in (500, 1000, 900):
            shutil.copytree(base, at / f"checkpoint-{step}")
        state = {"best_model_checkpoint": best}
        (at / "checkpoint-1000" / "trainer_state.json").write_text(json.dumps(state))

    return build


def mlx_adapter(base, at):
    at.mkdir()
    (at / "adapter_config.json").write_text(json.dumps({"model": str(base), "fine_tune_type": "lora"}))
    save_file({"model.layers.0.mlp.up_proj.lora_a": torch.ones(64, 4)}, at / "adapters.safetensors")


def no_tokenizer(base, at):
    shutil.copytree(base, at, ignore=shutil.ignore_patterns("tokenizer*"))


def with_tensors(tensors):
    return lambda base, at: changed_copy(base, at, tensors=lambda own: own.update(tensors))


def without(name):
    return lambda base, at: changed_copy(base, at, tensors=lambda own: own.pop(name))


def without_scales(dtype):
    def quantize(tensors):
        tensors[f"{UP}.weight"] = (100 * tensors[f"{UP}.weight"]).to(dtype)

    return lambda base, at: changed_copy(base, at, tensors=quantize)


def nvfp4(base, at):
    float8(base, at)
    (at / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))


def adapter_of_another(**shape):
    def build(base, at):
        tiny.lora(tiny.causal_lm(at.with_name("other"), **shape), at)
        config = json.loads((at / "adapter_config.json").read_bytes())
        (at / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))

    return build


UP = "model.layers.1.mlp.up_proj"
CLASSIFY = "text-classification"
REFUSED = {
    "float8": (float8, None, r"down_proj\.weight_scale.*no quantization_config"),
    "float8 alone": (without_scales(torch.float8_e4m3fn), None, "up_proj.weight.*without their scales"),
    "int8 alone": (without_scales(torch.int8), None, "up_proj.weight.*without their scales"),
    "nvfp4": (nvfp4, None, "the algorithm NVFP4"),
    "missing norm": (without("model.norm.weight"), None, "lacks these tensors"),
    "missing in a layer": (without(f"{UP}.weight"), None, "lacks these tensors"),
    "missing layer": (with_config(num_hidden_layers=3), None, "lacks these tensors"),
    "misshapen head": (with_tensors({"lm_head.weight": torch.ones(9, 64)}), None, "has the shape"),
    "misshapen in a layer": (with_tensors({f"{UP}.weight": torch.ones(9, 64)}), None, "has the shape"),
    "unread bias": (with_tensors({"model.norm.bias": torch.ones(64)}), None, "would leave unread"),
    "unread scale": (with_tensors({f"{UP}.scale": torch.ones(1)}), None, "would leave unread"),
    "unread layer": (with_config(num_hidden_layers=1), None, "would leave unread"),
    "adapter of a wider base": (adapter_of_another(hidden_size=128), None, "the model need"),
    "adapter of a deeper base": (adapter_of_another(num_hidden_layers=3), None, "match nothing"),
    "multiple choice": (chooser, None, "BertForMultipleChoice.*trained for none of these$"),
    "tagger as classifier": (decoder_tagger, CLASSIFY, "head was trained for another task"),
    "no head": (with_config(), CLASSIFY, "no trained classification head"),
    "another task": (with_config(), "seq2seq", "LlamaForCausalLM, which cannot do seq2seq"),
    "no pipeline": (with_config(), "text-to-image", "cannot do text-to-image"),
    "newer model": (with_config(model_type="llama99"), None, "does not know the model_type 'llama99'"),
    "unknown method": (with_config(quantization_config={"quant_method": "exl9"}), None, "with exl9"),
    "mlx": (with_config(quantization={"group_size": 64, "bits": 4}), None, "quantized by MLX"),
    "mlx adapter": (mlx_adapter, None, "MLX adapter.*mlx_lm.fuse"),
    "gguf": (renamed("tiny.Q4_K_M.GGUF", keep_config=False), None, "GGUF format.*made from"),
    "consolidated": (renamed("consolidated.safetensors"), None, "Mistral's or Meta's own format"),
    "own name": (renamed("final.safetensors"), None, "final.safetensors.*Rename the file"),
    "no tokenizer": (no_tokenizer, None, "holds no tokenizer"),
    "newest": (
        output_dir(None),
        None,
        r"\(checkpoint-1000, checkpoint-900, checkpoint-500\).*newest, '.*1000'",
    ),
    "best": (output_dir("C:\\out\\checkpoint-900"), None, "best, 'checkpoint-900'"),
    "subfolder": (lambda base, at: tiny.lora(base, at / "final"), None, r"inside it \(final\)"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_every_command_gives_the_same_refusal(name, tiny_llama, tmp_path, capsys):
    build, task, cause = REFUSED[name]
    folder = tmp_path / "model"
    build(tiny_llama, folder)
    settings, flags = Settings(model=str(folder), task=task), ["--task", task] if task else []
    with pytest.raises(MarulaError, match=cause) as served:
        Runtime(settings)
    with pytest.raises(MarulaError) as deployed:
        read_bundle(settings)
    assert str(deployed.value) == str(served.value)
    for command in (["inspect"], ["pack", "-o", tmp_path / "out.mar"]):
        capsys.readouterr()
        assert marula(*command, folder, *flags) != 0
        assert str(served.value) in capsys.readouterr().err


def test_an_odd_checkpoint_that_loads_is_not_refused(tiny_llama, tmp_path):
    with_tensors({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})(tiny_llama, tmp_path / "m")
    assert marula("inspect", tmp_path / "m") == 0


def test_export_does_not_pass_a_tagger_off_as_a_classifier(tiny_llama, tmp_path, capsys):
    decoder_tagger(tiny_llama, tmp_path / "tagger")
    assert marula("export", tmp_path / "tagger", "--task", CLASSIFY, "-o", tmp_path / "out") != 0
    assert "head was trained for another task" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["float8", "missing in a layer"])
def test_a_remote_model_is_refused_before_it_is_fetched(name, tiny_llama, tmp_path, monkeypatch, capsys):
    build, _, cause = REFUSED[name]
    build(tiny_llama, tmp_path / "model")
    monkeypatch.setattr(GcsSource, "download", lambda *_: pytest.fail("it was fetched"))
    monkeypatch.setenv("MARULA_CACHE_DIR", str(tmp_path / "cache"))
    with FakeGcs() as bucket:
        bucket.redirect(monkeypatch)
        uri = bucket.put_folder("gs://models/float8", tmp_path / "model")
        assert marula("pack", uri, "-o", tmp_path / "out.mar") != 0
        for owns_process in (False, True):
            with pytest.raises(ModelError, match=cause) as served:
                Runtime(Settings(model=uri, cache_dir=tmp_path / "cache"), owns_process=owns_process)
    assert str(served.value) in capsys.readouterr().err


def test_a_model_with_its_own_code_is_packed_and_inspect_names_the_switch(tiny_llama, tmp_path, capsys):
    folder = with_config(model_type="own", auto_map={"AutoModelForCausalLM": "own.Own"})(
        tiny_llama, tmp_path / "m"
    )
    assert marula("inspect", folder, "--json") != 0
    assert "TRUST_REMOTE_CODE=true" in json.loads(capsys.readouterr().out)["refusal"]
    assert marula("inspect", folder, "--trust-remote-code") == 0
    assert marula("pack", folder, "-o", tmp_path / "out.mar") == 0


def test_a_taggers_head_is_never_a_classifiers_even_beside_adapters(tiny_llama, tmp_path):
    decoder_tagger(tiny_llama, base := tmp_path / "base")
    # As with BERT, the head then fits a classifier in name and shape.
    tensors = load_file(base / "model.safetensors")
    save_file(
        {name: each for name, each in tensors.items() if name != "score.bias"}, base / "model.safetensors"
    )
    trained = tiny_classifiers.classifier_lora(base, tmp_path / "own")
    shutil.copytree(tmp_path / "own", tmp_path / "tags")
    config = json.loads((tmp_path / "tags" / "adapter_config.json").read_bytes())
    (tmp_path / "tags" / "adapter_config.json").write_text(json.dumps(config | {"task_type": "TOKEN_CLS"}))
    settings = Settings(model=str(base), task=CLASSIFY, precision="float32", adapter_root=str(tmp_path))

    runtime, instance = Runtime(settings), {"prompt": "The marula tree", "adapter": "own"}
    [expected] = tiny_classifiers.reference_scores(base, [instance], trained)
    assert runtime.predict([instance])[0]["scores"] == pytest.approx(expected, abs=1e-4)
    for adapter, cause in [("base", "no trained head"), ("tags", "trained for TOKEN_CLS")]:
        with pytest.raises(BadRequest, match=cause):
            runtime.predict([instance | {"adapter": adapter}])
    runtime.close()
    with pytest.raises(ModelError, match="trained for TOKEN_CLS"):
        Runtime(settings.model_copy(update={"adapter": str(tmp_path / "tags")}))


def test_transformers_tables_read_as_text_say_what_they_say_when_imported():
    types = list(configuration_auto.CONFIG_MAPPING_NAMES)
    assert all(map(known.knows_model_type, types))
    assert all(map(known.knows_quantization, AUTO_QUANTIZATION_CONFIG_MAPPING.keys() - {"marula"}))
    for auto_class, table in {
        "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    }.items():
        assert {each for each in types if known.has_class(auto_class, each)} == set(table).intersection(types)


def test_a_description_is_all_that_detection_needs(monkeypatch):
    for name, facts in {
        "choices": {"architectures": "ForMultipleChoice", "adapter_type": "CHOICE"},
        "vectors": {"marker": "vectors.json"},
    }.items():
        monkeypatch.setitem(BUILT_IN, name, TaskDescription(name, **facts))
    llama = {"architectures": ["LlamaForCausalLM"]}
    whisper = {
        "architectures": ["WhisperForConditionalGeneration"],
        "is_encoder_decoder": True,
        "num_mel_bins": 8,
    }
    assert task_of("m", {"architectures": ["BertForMultipleChoice"]}, {}) == "choices"
    assert task_of("m", {"architectures": ["BertModel"]}, {"task_type": "CHOICE"}) == "choices"
    assert task_of("m", llama, {}, ["vectors.json"]) == "vectors"
    assert task_of("m", whisper, {}) == "automatic-speech-recognition"


def test_an_installed_package_wins_over_a_built_in_and_may_describe_its_task(tmp_path, monkeypatch):
    record = tmp_path / "extras-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: extras\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[marula.tasks]\nseq2seq = json:JSONDecoder\nchatty = json:JSONEncoder\n"
        "[marula.descriptions]\nchatty = marula.descriptions:TEXT_GENERATION\n"
    )
    monkeypatch.setattr("sys.path", [*sys.path, str(tmp_path)])
    assert descriptions.TASKS.load("seq2seq") is json.JSONDecoder
    assert descriptions.describe("seq2seq") == TaskDescription("seq2seq")
    assert descriptions.reference_class("seq2seq") is None
    assert (descriptions.describe("chatty").name, descriptions.describe("chatty").output) == (
        "chatty",
        "text",
    )
