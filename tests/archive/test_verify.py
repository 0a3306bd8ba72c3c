import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

from marula.descriptions import TaskDescription
from tests import tiny, tiny_classifiers, tiny_diffusion, tiny_seq2seq
from tests.archive.support import altered, entries, having, leaves_a_mark, pack, stub_model
from tests.folders import marula
from tests.quantization.checkpoints import changed_copy
from tests.tiny_multimodal import seeing_model

QUANTIZED = Path(__file__).parents[1] / "quantization" / "fixtures"
LORA = "adapters/default/adapter_model.safetensors"


def nudged(content, by):
    """Safetensors with noise added to one matrix."""
    tensors = load(content)
    name = max(name for name, tensor in tensors.items() if tensor.ndim == 2)
    noise = torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(0))
    return save(tensors | {name: tensors[name] + by * noise}, {"format": "pt"})


@pytest.fixture(scope="module")
def mar(tiny_llama, tiny_adapters, tmp_path_factory):
    return pack(tmp_path_factory.mktemp("verify"), tiny_llama, "--adapter", tiny_adapters["one"])


@pytest.mark.torchserve
def test_a_sound_archive_passes_on_torchserve_and_its_code_does_not_run(
    tiny_llama, tiny_adapters, tmp_path, verify
):
    model = shutil.copytree(tiny_llama, tmp_path / "mon modèle")
    (model / "__init__.py").write_bytes(leaves_a_mark(tmp_path / "ran"))
    adapters = [f"--adapter={name}={folder}" for name, folder in tiny_adapters.items()]
    mar = pack(
        tmp_path,
        model,
        *adapters,
        "--task",
        "causal-language-modeling-lora",
        "--precision",
        "fp32",
        "--max-shard-size",
        "200kB",
    )
    code, checks = verify(mar, "--strict", backend="torchserve")
    assert (code, having(checks, "ok")) == (0, set(checks))
    for name in ("base", "one", "two"):
        figures = checks[f"answers of {name}"]["figures"]
        assert (figures["prompts"], figures["agreement"]) == (6, 1)
    assert not (tmp_path / "ran").exists()
    assert not os.listdir(Path(os.environ["MARULA_CACHE_DIR"]) / "verify")


def swapped_adapter(files, tiny_llama, tmp_path):
    return {
        LORA: (tiny.lora(tiny_llama, tmp_path / "other", seed=9) / "adapter_model.safetensors").read_bytes()
    }


def altered_tensor(files, *_):
    return {"model/model.safetensors": nudged(files["model/model.safetensors"], 0.01)}


def other_tokenizer(files, *_):
    tokenizer = json.loads(files["model/tokenizer.json"])
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["e"], vocabulary["a"] = vocabulary["a"], vocabulary["e"]
    return {"model/tokenizer.json": json.dumps(tokenizer).encode()}


def other_template(files, *_):
    return {
        "model/chat_template.jinja": files["model/chat_template.jinja"].replace(
            b"[assistant]", b"(assistant)"
        )
    }


def lost_template(*_):
    return {"model/chat_template.jinja": None}


def other_stop_tokens(*_):
    return {"model/generation_config.json": json.dumps({"eos_token_id": list(range(0, 384, 2))}).encode()}


@pytest.mark.parametrize(
    "mistake",
    [swapped_adapter, altered_tensor, other_tokenizer, other_template, lost_template, other_stop_tokens],
)
def test_a_packing_mistake_with_matching_hashes_fails(mar, tiny_llama, tmp_path, verify, mistake):
    code, checks = verify(altered(mar, tmp_path / "bad.mar", mistake(entries(mar), tiny_llama, tmp_path)))
    in_the_base = {"source of base", "answers of base", "answers of default"}
    expected = {"source of default", "answers of default"} if mistake is swapped_adapter else in_the_base
    assert (code, having(checks, "failed")) == (1, expected)


def test_a_change_too_small_for_any_answer_fails(mar, tmp_path, verify):
    code, checks = verify(altered(mar, tmp_path / "bad.mar", {LORA: nudged(entries(mar)[LORA], 1e-7)}))
    assert (code, having(checks, "failed")) == (1, {"source of default"})


def test_a_config_that_disagrees_with_the_shards_fails(mar, tmp_path, verify):
    config = json.loads(entries(mar)["model/config.json"]) | {"num_hidden_layers": 3}
    code, checks = verify(
        altered(mar, tmp_path / "bad.mar", {"model/config.json": json.dumps(config).encode()})
    )
    assert code == 1
    assert "model.layers.2" in checks["start"]["detail"]


def test_a_source_out_of_reach_is_reported_and_can_be_given(tiny_llama, tmp_path, verify):
    mar = pack(tmp_path, shutil.copytree(tiny_llama, tmp_path / "model"))
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    code, checks = verify(mar)
    assert (code, having(checks, "unchecked")) == (0, {"source of base", "TorchServe"})
    assert verify(mar, "--strict")[0] == 1
    code, checks = verify(mar, "--against", moved)
    assert (code, having(checks, "unchecked")) == (0, {"TorchServe"})
    code, checks = verify(mar, "--against", tiny.causal_lm(tmp_path / "other", seed=5))
    assert (code, having(checks, "failed")) == (1, {"answers of base"})


def test_prompts_come_from_flags_and_from_files_as_windows_saves_them(mar, tmp_path, verify, capsys):
    (tmp_path / "a.txt").write_bytes("\ufeffUn café\r\n\r\nDeux\r\n".encode())
    (tmp_path / "b.JSONL").write_bytes(
        b'"One"\r\n{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}'
    )
    for name in ("a.txt", "b.JSONL"):
        code, checks = verify(mar, "--prompts", tmp_path / name, "--prompt", "Three")
        assert (code, checks["answers of default"]["figures"]["prompts"]) == (0, 3)
    for text, cause in (('"One"\n{"prompt": ', "line 2"), ('{"prompt": "a", "top_k": 3}', "top_k")):
        (tmp_path / "bad.jsonl").write_text(text)
        assert marula("verify", mar, "--backend", "embedded", "--prompts", tmp_path / "bad.jsonl") == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["bfloat16", "float16", "8bit", "4bit", "int8", "fp8", "awq", "gptq"])
def test_every_precision_passes_and_still_shows_a_wrong_adapter(
    tiny_llama, tiny_adapters, tmp_path, verify, mode
):
    model = {
        "awq": [QUANTIZED / "awq"],
        "gptq": [QUANTIZED / "gptq"],
        "int8": [tiny_llama, "--quantization", "int8"],
        "fp8": [tiny_llama, "--quantization", "fp8"],
    }
    adapters = ["--adapter", tiny_adapters["one"], "--adapter", f"wrong={tiny_adapters['two']}"]
    mar = pack(tmp_path, *model.get(mode, [tiny_llama, "--precision", mode]), *adapters)
    code, checks = verify(mar, "--adapter", f"wrong={tiny_adapters['one']}", "--prompt", tiny.TEXT[:60])
    assert (code, having(checks, "failed")) == (1, {"answers of wrong"})
    assert mode in checks["answers of default"]["detail"]


def test_a_checkpoint_that_only_a_side_file_describes_is_packed_whole(tmp_path, verify):
    source = QUANTIZED / "formats" / "modelopt-fp8"
    folder = changed_copy(source, tmp_path / "model", lambda config: config.pop("quantization_config"))
    tiny.tokenizer().save_pretrained(folder)
    code, checks = verify(pack(tmp_path, folder), "--prompt", tiny.TEXT[:60])
    assert (code, having(checks, "unchecked")) == (0, {"TorchServe"})
    assert any("modelopt" in check["detail"] for check in checks.values())


def test_adapters_with_their_own_vocabulary_template_and_stop_tokens(
    tiny_llama, tiny_adapters, tmp_path, verify
):
    tiny.chat_lora(tiny_llama, tmp_path / "chat")
    files = shutil.copytree(tiny_adapters["one"], tmp_path / "files")
    (files / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    (files / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(99)]}))
    mar = pack(tmp_path, tiny_llama, "--adapter", tmp_path / "chat", "--adapter", f"files={files}")
    code, checks = verify(mar)
    assert (code, having(checks, "failed")) == (0, set())


def classifier(folder, seed):
    base = tiny_classifiers.classifier(folder / "base", head=False)
    tiny_classifiers.classifier_lora(
        base, folder / f"lora{seed}", seed, num_labels=4, modules_to_save=["pooler"]
    )
    return base, folder / f"lora{seed}"


def translator(folder, seed):
    base = tiny_seq2seq.seq2seq_lm(folder / "base", "nllb", no_repeat_ngram_size=2, num_beams=3)
    return base, tiny_seq2seq.lora(base, folder / f"lora{seed}", seed)


def painter(folder, seed):
    base = tiny_diffusion.stable_diffusion(folder / "base")
    tiny_diffusion.lora(base, folder / f"lora{seed}", ("peft", "kohya")[seed], seed)
    return base, folder / f"lora{seed}"


@pytest.mark.parametrize("build", [classifier, translator, painter])
def test_each_task_passes_and_shows_a_wrong_adapter(tmp_path, verify, build):
    (base, first), (_, second) = build(tmp_path, 0), build(tmp_path, 1)
    mar = pack(tmp_path, base, "--adapter", first, "--adapter", f"b={second}", "--adapter", f"wrong={second}")
    code, checks = verify(mar, "--adapter", f"wrong={first}")
    assert (code, having(checks, "failed")) == (1, {"answers of wrong"})
    assert having(checks, "ok") >= {"answers of default", "answers of b"}


def test_swapped_labels_fail(tmp_path, verify):
    mar = pack(
        tmp_path, tiny_classifiers.classifier(tmp_path / "model", problem_type="multi_label_classification")
    )
    assert verify(mar)[0] == 0
    config = json.loads(entries(mar)["model/config.json"]) | {"id2label": {0: "good", 1: "fair", 2: "bad"}}
    code, checks = verify(
        altered(mar, tmp_path / "bad.mar", {"model/config.json": json.dumps(config).encode()})
    )
    assert code == 1
    assert "labels" in checks["answers of base"]["detail"]


def test_a_task_without_a_reference_is_started_but_not_compared(mar, verify, monkeypatch):
    monkeypatch.setattr("marula.descriptions.describe", TaskDescription)
    code, checks = verify(mar)
    assert (code, checks["start"]["status"], checks["answers"]["status"]) == (0, "ok", "unchecked")


def test_code_that_an_archive_carries_fails_it_unrun(mar, tmp_path, verify):
    code, files = leaves_a_mark(tmp_path / "ran"), entries(mar)
    torchserve = files["MAR-INF/MANIFEST.json"]
    for name, content in (
        ("marula_handler.py", code + files["marula_handler.py"]),
        ("sitecustomize.py", code),
        ("model-config.yaml", files["model-config.yaml"] + b"parallelType: custom\n"),
        ("model-config.yaml", f"a: !!python/object/apply:os.mkdir ['{tmp_path}/ran']".encode()),
        ("MAR-INF/MANIFEST.json", torchserve.replace(b"marula_handler.py", b"model.own")),
        ("MAR-INF/MANIFEST.json", torchserve.replace(b'"modelVersion"', b'"requirementsFile"')),
    ):
        exit_code, checks = verify(altered(mar, tmp_path / "bad.mar", {name: content}), backend="auto")
        assert (exit_code, having(checks, "failed")) == (1, {"serving files"})
        assert name in checks["serving files"]["detail"]
    assert not (tmp_path / "ran").exists()


def test_remote_code_is_not_run_unasked(mar, tmp_path, verify):
    config = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    files = {
        "model/config.json": json.dumps(config).encode(),
        "model/own.py": leaves_a_mark(tmp_path / "ran"),
    }
    code, checks = verify(altered(mar, tmp_path / "bad.mar", files))
    assert code == 1
    assert "TRUST_REMOTE_CODE" in checks["start"]["detail"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/new.json"])
def test_an_unpacked_archive_is_hashed_in_place(tmp_path, verify, name):
    folder = tmp_path / "unpacked"
    assert marula("pack", stub_model(tmp_path / "model"), "--unpacked", "-o", folder) == 0
    (folder / name).write_bytes((folder / "model/model.safetensors").read_bytes()[:-1] + b"x")
    code, checks = verify(folder)
    assert code == 1
    assert name in checks["hashes"]["detail"]


@pytest.mark.parametrize("model_type", ["gemma3", "llava"])
def test_an_image_shows_another_processor(model_type, tmp_path, verify):
    source = seeing_model(tmp_path / "source", model_type)
    mar = pack(tmp_path, source, "--precision", "fp32")
    code, checks = verify(mar)
    assert (code, checks["answers of base"]["figures"]["prompts"]) == (0, 7)
    config = json.loads((source / "processor_config.json").read_text())
    config["image_processor"]["image_mean"] = [0.0] * 3
    (source / "processor_config.json").write_text(json.dumps(config))
    assert having(verify(mar, "--against", source)[1], "failed") == {"answers of base"}
