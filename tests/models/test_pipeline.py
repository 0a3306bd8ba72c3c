"""Every tensor that matters is read, in little memory, and nothing that is loaded depends on the files."""

import gc
import shutil
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from marula.descriptions import SEQ2SEQ, TEXT_CLASSIFICATION, TEXT_GENERATION
from marula.errors import ModelError
from marula.models import loading
from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny, tiny_classifiers, tiny_diffusion, tiny_seq2seq
from tests.folders import marula
from tests.quantization.checkpoints import FIXTURES, changed_copy, load, spec

IDS = torch.arange(3, 13)[None]
UP = "model.layers.1.mlp.up_proj"


def with_tensor(base, folder, name, config=None):
    return changed_copy(base, folder, config, lambda tensors: tensors.update({name: torch.ones(128)}))


@pytest.mark.parametrize(
    "name",
    [
        f"{UP}.input_scale",
        f"{UP}.bias",
        f"{UP}.lora_A.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_go_unread_is_refused(name, tiny_llama, tmp_path):
    with pytest.raises(ModelError, match=f"would leave unread.*{name}"):
        load(with_tensor(tiny_llama, tmp_path / "copy", name))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("model.layers.0.self_attn.rotary_emb.inv_freq", {}),
        ("model.layers.0.self_attn.k_proj.k_scale", {}),
        ("mtp.layers.0.mlp.up_proj.weight", {}),
        ("model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("v_head.summary.weight", {}),
    ],
)
def test_a_harmless_one_is_left(name, config, tiny_llama, tmp_path):
    copy = with_tensor(tiny_llama, tmp_path / "copy", name, lambda values: values.update(config))
    assert torch.equal(load(copy)(IDS).logits, tiny.reference_model(tiny_llama)(IDS).logits)


def test_autogptqs_biases_of_zeros_are_harmless(tmp_path):
    zeros = {f"{UP}.bias": torch.zeros(128)}
    copy = changed_copy(FIXTURES / "gptq", tmp_path / "copy", tensors=lambda tensors: tensors.update(zeros))
    assert torch.equal(load(copy)(IDS).logits, load(FIXTURES / "gptq")(IDS).logits)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "electra", "modernbert", "gpt2"])
def test_a_pretraining_head_may_lie_under_a_classifier(model_type, tmp_path):
    config = transformers.AutoConfig.from_pretrained(tiny_classifiers.classifier(tmp_path, model_type))
    auto_class = "AutoModelForMaskedLM" if model_type == "modernbert" else "AutoModelForPreTraining"
    getattr(transformers, auto_class).from_config(config).save_pretrained(tmp_path)
    assert loading.load_for(TEXT_CLASSIFICATION, spec(tmp_path)).lacking


def test_a_compiled_models_names_are_read_and_not_exported(tiny_llama, tmp_path):
    def compile_names(tensors):
        for name in list(tensors):
            tensors[f"_orig_mod.{name}"] = tensors.pop(name)

    copy = changed_copy(tiny_llama, tmp_path / "copy", tensors=compile_names)
    assert torch.equal(load(copy)(IDS).logits, tiny.reference_model(tiny_llama)(IDS).logits)
    assert marula("export", copy, "-o", tmp_path / "out", "--precision", "float16") == 0
    exported, original = (load_file(each / "model.safetensors") for each in (tmp_path / "out", tiny_llama))
    assert exported.keys() == original.keys()


def halved(folder, dtype, float32=()):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: each if name.endswith(float32) else each.to(dtype) for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("task", "build", "read_as"),
    [
        (
            TEXT_GENERATION,
            lambda at: halved(tiny.causal_lm(at), torch.bfloat16, "norm.weight"),
            torch.bfloat16,
        ),
        (
            TEXT_CLASSIFICATION,
            lambda at: halved(tiny_classifiers.classifier(at), torch.float16),
            torch.float16,
        ),
        (SEQ2SEQ, lambda at: halved(tiny_seq2seq.seq2seq_lm(at), torch.bfloat16), torch.bfloat16),
        (SEQ2SEQ, lambda at: halved(tiny_seq2seq.seq2seq_lm(at, "m2m100"), torch.float16), torch.float16),
        (SEQ2SEQ, lambda at: halved(tiny_seq2seq.seq2seq_lm(at, "marian"), torch.bfloat16), torch.float32),
    ],
)
def test_a_half_checkpoint_is_never_widened_whole_and_loses_nothing(
    task, build, read_as, tmp_path, monkeypatch
):
    folder, repack, seen = build(tmp_path), loading.pack_linears, []
    monkeypatch.setattr(
        loading, "pack_linears", lambda model, **how: seen.append(model.dtype) or repack(model, **how)
    )
    loaded = loading.load_for(task, spec(folder))
    reference = tiny.reference_model(folder, auto_class=getattr(transformers, task.auto_class))
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if task is SEQ2SEQ else {})
    torch.testing.assert_close(
        loaded.model(**inputs).logits, reference(**inputs).logits, atol=1e-4, rtol=1e-4
    )
    assert (seen, loaded.model.dtype, loaded.parameter_count) == (
        [read_as],
        torch.float32,
        reference.num_parameters(),
    )


def pickled(folder):
    torch.save(load_file(tiny.causal_lm(folder) / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def saved_in_4bit(folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    plain = tiny.causal_lm(folder.with_name("plain"))
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=config)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


TEXT = {"prompt": "The marula", "max_tokens": 4, "temperature": 0, "logprobs": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SERVED = {
    "float32": (lambda at: tiny.causal_lm(at, tie_word_embeddings=True), {}, TEXT),
    "bfloat16": (lambda at: tiny.causal_lm(at, dtype=torch.bfloat16), {"precision": "bfloat16"}, TEXT),
    "experts": (lambda at: tiny.causal_lm(at, "qwen3_moe", **EXPERTS), {}, TEXT),
    "pickled": (pickled, {}, TEXT),
    "int8": (tiny.causal_lm, {"quantization": "int8"}, TEXT),
    "4bit": (saved_in_4bit, {}, TEXT),
    "gptq": (lambda at: shutil.copytree(FIXTURES / "gptq", at), {"precision": "float16"}, TEXT),
    "classifier": (tiny_classifiers.classifier, {}, {"prompt": "The marula"}),
    "diffusion": (tiny_diffusion.stable_diffusion, {}, {"prompt": "a", "steps": 1, "seed": 1}),
}


@pytest.mark.parametrize("name", SERVED)
def test_weights_that_are_written_over_change_no_answer(name, tmp_path):
    build, settings, instance = SERVED[name]
    build(folder := tmp_path / "model")
    runtime = Runtime(Settings(model=str(folder), device="cpu", **{"precision": "float32"} | settings))
    runtime.close()
    before = runtime.predict([instance])
    for path in (*folder.rglob("*.safetensors"), *folder.glob("*.bin")):
        # In place, as `cp` does, but never shorter: a fault would then end the tests' own process.
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert runtime.predict([instance]) == before
    gc.collect()
    assert not [each for each in psutil.Process().memory_maps() if folder in Path(each.path).parents]
