"""FP8, compressed-tensors, ModelOpt and MXFP4, against the tools that wrote the checkpoints."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from marula.errors import ModelError, UsageError
from marula.kernels.experts import PackedExperts
from marula.kernels.linear import PackedLinear
from marula.models import loading
from marula.quantization.dequantize import load_dequantized
from marula.quantization.fp8 import Fp8
from marula.quantization.mxfp4 import Mxfp4
from marula.runtime import Runtime
from marula.settings import Settings
from marula.storage import FolderSource
from marula.weights.facts import read_facts
from tests import tiny
from tests.quantization.checkpoints import FORMAT_NAMES, FORMATS, changed_copy, distance, load, loaded, spec

PROBE = "model.layers.0.self_attn.v_proj"


def expected(name):
    return load_file(FORMATS / "expected" / f"{name}.safetensors")


def mode_of(name):
    own = {"block": "fp8", "modelopt": "modelopt", "mxfp4": "mxfp4"}
    return own.get(name.split("-")[0], "compressed-tensors")


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_answers_as_the_tool_that_wrote_the_checkpoint(name):
    wanted, result = expected(name), loaded(FORMATS / name)
    plain = load_dequantized(AutoModelForCausalLM, FORMATS / name, torch.float32)
    assert result.quantization == mode_of(name)
    assert not any(isinstance(each, PackedLinear | PackedExperts) for each in plain.modules())
    for model in (result.model, plain):
        logits = model(wanted["input_ids"]).logits
        assert distance(logits, wanted["weight_only"]) < 0.001
        # The tool also rounds each layer's inputs, to three bits of mantissa for FP8.
        assert distance(logits, wanted["logits"]) < 0.08


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_weights_stay_narrow(name):
    model = load(FORMATS / name)
    matrices = [model.get_submodule(PROBE).matrix] if name != "mxfp4" else []
    for experts in (each for each in model.modules() if isinstance(each, PackedExperts)):
        matrices += experts.matrices
    assert len(matrices) == {"mxfp4": 2}.get(name, 3 if "experts" in name else 1)
    for matrix in matrices:
        # Layers this small also spend up to two bits a weight on scales and biases.
        assert 8 * matrix.panels.nbytes <= (6 if "4" in name else 10) * matrix.unpack().numel()


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_inspect_counts_the_plain_models_parameters(name):
    facts = read_facts(FolderSource(FORMATS / name))
    assert (facts.quantization, facts.parameters) == (mode_of(name), loaded(FORMATS / name).parameter_count)


@pytest.mark.parametrize(("name", "mode"), [("block-fp8-experts", Fp8), ("mxfp4", Mxfp4)])
def test_the_reference_is_not_marulas_reader_where_transformers_has_one(monkeypatch, name, mode):
    monkeypatch.setattr(mode, "unpack", lambda *_: pytest.fail("Marula read the weights"))
    plain, wanted = load_dequantized(AutoModelForCausalLM, FORMATS / name, torch.float32), expected(name)
    assert distance(plain(wanted["input_ids"]).logits, wanted["weight_only"]) < 0.001


def test_the_reference_reads_a_shorter_last_block(tmp_path):
    def change(config):
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [24, 32]}

    def rename(tensors):
        tensors.update({f"{name}_inv": tensors.pop(name) for name in [*tensors] if name.endswith("_scale")})

    folder = changed_copy(FORMATS / "fp8-block", tmp_path / "copy", change, rename)
    plain, wanted = load_dequantized(AutoModelForCausalLM, folder, torch.float32), expected("fp8-block")
    assert distance(plain(wanted["input_ids"]).logits, wanted["weight_only"]) < 0.001


def test_tensors_that_lie_in_no_mapped_file_survive_their_reading():
    """Where files cannot be mapped, giving a tensor's pages back would fill it with zeros."""
    folder, ids = FORMATS / "w8a8", expected("w8a8")["input_ids"]
    unmapped = loading.load(AutoModelForCausalLM, spec(folder), disable_mmap=True).model
    assert torch.equal(unmapped(ids).logits, load(folder)(ids).logits)


def test_llama_4s_experts_are_read_one_by_one(tmp_path):
    """llm-compressor splits them into linear layers. A scale of 1/64 loses nothing."""
    shape = {"num_local_experts": 3, "intermediate_size": 32, "intermediate_size_mlp": 32, "head_dim": 16}
    source = tiny.causal_lm(tmp_path / "source", "llama4_text", **shape)

    def coarsen(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].mul(64).round().clamp(-127, 127) / 64

    def split(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            block, _, projection = name.rpartition(".")
            parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else ("down_proj",)
            for index, weight in enumerate(tensors.pop(name)):
                for part, rows in zip(parts, weight.T.chunk(len(parts)), strict=True):
                    tensors[f"{block}.{index}.{part}.weight"] = rows.mul(64).to(torch.int8).contiguous()
                    tensors[f"{block}.{index}.{part}.weight_scale"] = torch.tensor([1 / 64])

    stored = json.loads((FORMATS / "w8a8" / "config.json").read_bytes())["quantization_config"]
    plain = changed_copy(source, tmp_path / "plain", tensors=coarsen)
    folder = changed_copy(
        plain, tmp_path / "copy", lambda config: config.update(quantization_config=stored), split
    )
    ids = expected("w8a8")["input_ids"]
    for model in (load(folder), load_dequantized(AutoModelForCausalLM, folder, torch.float32)):
        assert distance(model(ids).logits, tiny.reference_model(plain)(ids).logits) < 0.001


@pytest.fixture
def side_file_only(tmp_path):
    """As ModelOpt's earlier releases wrote it."""
    return changed_copy(
        FORMATS / "modelopt-fp8", tmp_path / "old", lambda config: config.pop("quantization_config")
    )


def test_scales_that_only_a_side_file_describes_are_applied(side_file_only):
    wanted = expected("modelopt-fp8")
    for model in (
        load(side_file_only),
        load_dequantized(AutoModelForCausalLM, side_file_only, torch.float32),
    ):
        assert distance(model(wanted["input_ids"]).logits, wanted["weight_only"]) < 0.001
    assert read_facts(FolderSource(side_file_only)).quantization == "modelopt"


def test_another_modelopt_algorithm_is_refused(side_file_only):
    (side_file_only / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "NVFP4"}})
    )
    with pytest.raises(ModelError, match="the algorithm NVFP4"):
        load(side_file_only)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("fp8-dynamic", f"{PROBE}.weight_scale"),
        ("w8a8", f"{PROBE}.weight_scale"),
        ("w4a16-asymmetric", f"{PROBE}.weight_zero_point"),
        ("w4a16-asymmetric", f"{PROBE}.weight_packed"),
        ("block-fp8-experts", "model.layers.0.mlp.experts.2.up_proj.weight_scale_inv"),
        ("block-fp8-experts", "model.layers.0.mlp.experts.1.down_proj.weight"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, name, tensor):
    with pytest.raises(ModelError, match=f"lacks these tensors: {tensor}"):
        load(changed_copy(FORMATS / name, tmp_path / "copy", tensors=lambda all: all.pop(tensor)))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("modelopt-fp8", f"{PROBE}.pre_quant_scale"),
        ("block-fp8-experts", "model.layers.0.mlp.experts.3.up_proj.weight_scale_inv"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_global_scale"),
    ],
)
def test_a_scale_that_would_be_left_unread_is_refused(tmp_path, name, tensor):
    with pytest.raises(ModelError, match=f"unread.*{tensor}"):
        load(
            changed_copy(
                FORMATS / name, tmp_path / "copy", tensors=lambda all: all.update({tensor: torch.ones(1)})
            )
        )


def test_scales_that_do_not_fit_the_config_are_refused(tmp_path):
    def change(config):
        config["quantization_config"]["weight_block_size"] = [8, 8]

    with pytest.raises(ModelError, match="cannot be read as fp8: its scales"):
        load(changed_copy(FORMATS / "block-fp8-experts", tmp_path / "copy", change))


@pytest.mark.parametrize("name", ["fp8-dynamic", "w8a8"])
def test_the_status_that_earlier_releases_wrote_is_read_too(tmp_path, name):
    def change(config):
        config["quantization_config"]["quantization_status"] = "frozen"

    model, wanted = load(changed_copy(FORMATS / name, tmp_path / "copy", change)), expected(name)
    assert distance(model(wanted["input_ids"]).logits, wanted["weight_only"]) < 0.001


def test_rotated_weights_go_to_transformers_which_names_its_package(tmp_path):
    def change(config):
        config["quantization_config"]["transform_config"] = {"config_groups": {}}

    with pytest.raises(ModelError, match="pip install compressed-tensors"):
        load(changed_copy(FORMATS / "w8a8", tmp_path / "copy", change))


@pytest.mark.parametrize("mode", ["compressed-tensors", "modelopt", "mxfp4"])
def test_a_plain_checkpoint_is_not_taken_for_a_quantized_one(tiny_llama, mode):
    with pytest.raises(UsageError, match="needs a checkpoint in that format"):
        load(tiny_llama, quantization=mode)


@pytest.mark.parametrize("name", ["fp8-dynamic", "w4a16-experts"])
def test_a_served_batch_with_adapters_answers_as_peft(tmp_path, name):
    folder = shutil.copytree(FORMATS / name, tmp_path / "model")
    tiny.tokenizer().save_pretrained(folder)
    load_dequantized(AutoModelForCausalLM, folder, torch.float32).save_pretrained(tmp_path / "plain")
    adapters = {
        kind: str(
            tiny.lora(
                tmp_path / "plain",
                tmp_path / kind,
                use_dora=kind == "dora",
                target_modules=["q_proj", "v_proj"],
            )
        )
        for kind in ("lora", "dora")
    }
    runtime = Runtime(Settings(model=str(folder), adapters=adapters, precision="float32", device="cpu"))
    try:
        request = {"prompt": tiny.prompts(1)[0], "max_tokens": 6, "temperature": 0}
        results = runtime.predict([request | {"adapter": kind} for kind in adapters])
    finally:
        runtime.close()
    ids = tiny.tokenizer()(request["prompt"], return_tensors="pt").input_ids
    for adapter, result in zip(adapters.values(), results, strict=True):
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), adapter)
        tokens = model.generate(input_ids=ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert result["text"] == tiny.tokenizer().decode(tokens, skip_special_tokens=True)
