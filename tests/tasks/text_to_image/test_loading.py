import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from marula.errors import MarulaError, ModelError
from marula.kernels.linear import PackedLinear
from marula.models.spec import ModelSpec
from marula.settings import Settings
from marula.tasks.text_to_image.pipeline import _load_part
from tests import tiny_diffusion
from tests.tasks.text_to_image.support import distance, draw, reference, serve
from tests.tiny_diffusion import reference_pipeline


@pytest.fixture
def folder(bases, tmp_path):
    return shutil.copytree(bases["sd"], tmp_path / "model")


def edit_index(folder, **changes):
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_bytes()) | changes))


@pytest.mark.parametrize(
    "scheduler",
    [diffusers.LCMScheduler(), diffusers.EulerAncestralDiscreteScheduler(timestep_spacing="trailing")],
    ids=["lcm", "turbo"],
)
def test_a_distilled_model_keeps_its_scheduler(tmp_path, scheduler):
    tiny_diffusion.stable_diffusion(tmp_path, scheduler=scheduler)
    assert distance(draw(serve(tmp_path)), reference(reference_pipeline(tmp_path, dpm_solver=False))) <= 1


def test_a_folder_with_only_a_variant_loads(tmp_path):
    tiny_diffusion.stable_diffusion(tmp_path, variant="fp16", max_shard_size="200KB")
    assert distance(draw(serve(tmp_path)), reference(reference_pipeline(tmp_path, variant="fp16"))) <= 1


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_each_precision_gives_diffusers_image(bases, precision):
    pipeline = reference_pipeline(bases["xl"], dtype=getattr(torch, precision))
    assert distance(draw(serve(bases["xl"], precision=precision)), reference(pipeline)) <= 2


@pytest.mark.parametrize("part", ["unet", "vae", "text_encoder"])
def test_a_missing_tensor_is_refused_by_name(folder, part):
    [file] = (folder / part).glob("*.safetensors")
    tensors = load_file(file)
    name = max(tensors)
    del tensors[name]
    save_file({key: each.clone() for key, each in tensors.items()}, file, {"format": "pt"})
    with pytest.raises(ModelError, match=f"{part}.*{name}"):
        serve(folder)


def test_weights_that_are_cut_short_or_absent_are_refused(folder):
    [file] = (folder / "unet").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError, match=file.name):
        serve(folder)
    file.unlink()
    with pytest.raises(MarulaError, match="unet"):
        serve(folder)


def test_a_tokenizer_without_its_vocabulary_is_refused(folder):
    (folder / "tokenizer" / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="holds no tokenizer"):
        serve(folder)


@pytest.mark.parametrize("name", ["model_index.json", "scheduler/scheduler_config.json", "unet/config.json"])
def test_a_config_with_a_byte_order_mark_is_named(folder, name):
    (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig")
    with pytest.raises(ModelError, match=f"{name.rpartition('/')[2]} .*starts with a byte-order mark"):
        serve(folder)


def test_pickles_load_only_when_trusted(bases, folder):
    [file] = (folder / "unet").glob("*.safetensors")
    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()
    with pytest.raises(ModelError, match="only pickled"):
        serve(folder)
    trusting = serve(folder, trust_remote_code=True)
    assert distance(draw(trusting), reference(reference_pipeline(bases["sd"]))) <= 1


@pytest.mark.parametrize(("key", "place"), [("unet", "unet"), ("_class_name", "")])
def test_a_models_own_code_does_not_run(folder, key, place):
    (folder / place / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    edit_index(folder, **{key: ["own", "Own"]})
    with pytest.raises(ModelError, match="TRUST_REMOTE_CODE"):
        serve(folder, task="text-to-image")
    assert not (folder / "ran").exists()


def test_a_pipeline_for_another_job_is_refused(folder):
    edit_index(folder, _class_name="DDPMPipeline")
    with pytest.raises(ModelError, match="no text-to-image pipeline for the DDPMPipeline"):
        serve(folder, task="text-to-image")


BITSANDBYTES = {
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "8bit": {"load_in_8bit": True, "llm_int8_threshold": 1e-6},
}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", BITSANDBYTES)
def test_bitsandbytes_gives_diffusers_image_on_load_and_from_a_checkpoint(bases, tmp_path, mode):
    config = diffusers.BitsAndBytesConfig(**BITSANDBYTES[mode])
    unet = diffusers.UNet2DConditionModel.from_pretrained(
        bases["sd"] / "unet", quantization_config=config, dtype=torch.float32
    )
    pipeline = reference_pipeline(bases["sd"], unet=unet).to("cuda")
    pipeline.save_pretrained(tmp_path / "saved")
    quantized = reference(pipeline)
    assert distance(draw(serve(tmp_path / "saved", device="cuda")), quantized) <= 2
    tiny_diffusion.lora(bases["sd"], tmp_path / "lora")
    runtime = serve(bases["sd"], device="cuda", quantization=mode, adapters={"style": str(tmp_path / "lora")})
    assert distance(draw(runtime), quantized) <= 2
    pipeline.load_lora_weights(tmp_path / "lora")
    assert distance(draw(runtime, adapter="style"), reference(pipeline)) <= 2


@pytest.mark.parametrize(("name", "part"), [("xl", "unet"), ("flux", "transformer")])
def test_int8_stays_close_to_the_plain_image_under_a_lora(bases, tmp_path, name, part):
    trained = reference(tiny_diffusion.lora(bases[name], tmp_path, "peft", parts=[part], use_dora=True))
    runtime = serve(bases[name], quantization="int8", adapter=str(tmp_path))
    assert 0 < abs(draw(runtime) - trained).mean() < abs(draw(runtime, adapter="base") - trained).mean() / 5


def test_int8_layers_are_made_for_the_device_that_will_run_them(bases):
    spec = ModelSpec(bases["sd"], Settings(quantization="int8"), torch.device("meta"), torch.float32, {})
    unet = _load_part(diffusers.UNet2DConditionModel, bases["sd"] / "unet", spec).to(spec.device)
    layers = [each for each in unet.modules() if isinstance(each, PackedLinear)]
    assert {each.gemm.matrix.codes.device for each in layers} == {spec.device}
    latents, text = (
        torch.empty(shape, device="meta") for shape in ((1, 4, 8, 8), (1, 3, unet.config.cross_attention_dim))
    )
    assert unet(latents, 1, text).sample.shape == latents.shape


@pytest.mark.parametrize("mode", ["awq", "gptq", "8bit", "4bit"])
def test_modes_that_cannot_run_on_a_cpu_are_refused(bases, mode):
    with pytest.raises(MarulaError, match=f"{mode} (needs a checkpoint|only on a GPU)"):
        serve(bases["sd"], quantization=mode)
