import json

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from marula.errors import ModelError
from tests.tasks.text_to_image.support import INSTANCE, distance, draw, reference, serve
from tests.tiny_diffusion import lora, pixels, reference_pipeline

PARTS = {
    "sd": ("unet", "text_encoder"),
    "xl": ("unet", "text_encoder", "text_encoder_2"),
    "flux": ("transformer",),
}
UNEVEN = {"rank_pattern": {"to_k": 2, "fc1": 6}, "alpha_pattern": {"to_v": 40, "to_k": 1, "v_proj": 30}}
KOHYA_FILE = "my style.safetensors"


@pytest.fixture(scope="module")
def runtimes(bases, tmp_path_factory):
    """Each has one adapter, "style", which a test replaces with its own."""
    root = tmp_path_factory.mktemp("styles")
    for name, base in bases.items():
        lora(base, root / name, "peft", parts=PARTS[name][:1])
    return {name: serve(base, adapters={"style": str(root / name)}) for name, base in bases.items()}


def draw_with(runtime, path):
    runtime.task.load_adapter("style", path)
    return draw(runtime, adapter="style")


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        *((name, layout, UNEVEN) for name in ("sd", "xl") for layout in ("diffusers", "kohya", "peft")),
        ("sd", "diffusers", {"use_rslora": True}),
        ("sd", "peft", {"use_dora": True}),
        ("sd", "peft", {"lora_bias": True, "target_modules": ["conv1", "ff.net.2", "fc1"]}),
        ("flux", "diffusers", {}),
        ("flux", "peft", UNEVEN),
    ],
)
def test_a_lora_is_applied_at_its_own_scale(bases, runtimes, tmp_path, name, layout, options):
    trained = reference(lora(bases[name], tmp_path, layout, parts=PARTS[name], **options))
    assert distance(draw_with(runtimes[name], tmp_path), trained) <= 1
    assert distance(draw(runtimes[name]), trained) > 4


@pytest.mark.parametrize("layout", ["diffusers", "kohya"])
def test_a_lora_file_gives_what_load_lora_weights_gives(bases, runtimes, tmp_path, layout):
    lora(bases["xl"], tmp_path, layout, parts=PARTS["xl"])
    [file] = tmp_path.iterdir()
    # Without metadata, as older versions of diffusers saved it.
    save_file({key: tensor.half() for key, tensor in load_file(file).items()}, file)
    pipeline = reference_pipeline(bases["xl"])
    pipeline.load_lora_weights(tmp_path)
    assert distance(draw_with(runtimes["xl"], file), reference(pipeline)) <= 1


def test_a_lora_that_the_unet_saved_alone_is_no_no_op(bases, runtimes, tmp_path):
    pipeline = reference_pipeline(bases["sd"])
    pipeline.unet.add_adapter(LoraConfig(r=2, lora_alpha=9, target_modules=["to_v"], init_lora_weights=False))
    pipeline.unet.save_lora_adapter(tmp_path)
    assert distance(draw_with(runtimes["sd"], tmp_path), reference(pipeline)) <= 1
    assert distance(draw(runtimes["sd"]), reference(pipeline)) > 10


def test_base_then_a_lora_then_base_gives_the_first_image_again(bases, tmp_path):
    one = lora(bases["sd"], tmp_path / "one", "kohya", seed=1, parts=PARTS["sd"])
    two = lora(bases["sd"], tmp_path / "two", "peft", seed=2)
    runtime = serve(bases["sd"], adapter=str(tmp_path / "one"), adapters={"two": str(tmp_path / "two")})
    names = ["base", None, "two", "base", None]
    results = runtime.predict([INSTANCE | {"adapter": name} for name in names])
    plain = reference_pipeline(bases["sd"])
    for result, pipeline in zip(results, [plain, one, two, plain, one], strict=True):
        assert distance(pixels(result["image"]), reference(pipeline)) <= 1
    first = draw(runtime, adapter="base")
    draw(runtime)
    assert distance(draw(runtime, adapter="base"), first) == 0


@pytest.mark.parametrize("layout", ["diffusers", "kohya", "peft"])
def test_a_lora_for_another_model_is_refused_and_changes_nothing(bases, runtimes, tmp_path, layout):
    before = draw(runtimes["sd"], adapter="style")
    lora(bases["xl"], tmp_path, layout, parts=PARTS["sd"])
    with pytest.raises(ModelError, match=r"not made for this model.*attn2\.to_k"):
        runtimes["sd"].task.load_adapter("style", tmp_path)
    assert distance(draw(runtimes["sd"], adapter="style"), before) == 0


def test_a_language_models_lora_is_refused(runtimes, tiny_adapters):
    with pytest.raises(ModelError, match=r"not made for this model.*layers\.0"):
        runtimes["sd"].task.load_adapter("style", tiny_adapters["one"])


LAYER = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q"
STRAY = LAYER.replace("blocks_0", "blocks_9")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {f"{STRAY}.lora_down.weight": torch.ones(4, 32), f"{STRAY}.lora_up.weight": torch.ones(32, 4)},
            r"1 of its \d+ layers .*transformer_blocks\.9",
        ),
        ({f"{LAYER}.lora_up.weight": None}, "lora_up"),
        ({f"{LAYER}.lora_up.weight": torch.full((32, 4), torch.nan)}, "not finite"),
        ({f"{LAYER}.dora_scale": torch.ones(1, 32)}, "DoRA"),
        ({f"{LAYER}.hada_w1_a": torch.ones(32, 4)}, "hada_w1_a"),
    ],
)
def test_a_lora_that_fits_only_in_part_is_refused(bases, runtimes, tmp_path, changes, message):
    lora(bases["sd"], tmp_path, "kohya")
    tensors = load_file(tmp_path / KOHYA_FILE) | changes
    save_file({key: each for key, each in tensors.items() if each is not None}, tmp_path / KOHYA_FILE)
    with pytest.raises(ModelError, match=message):
        runtimes["sd"].task.load_adapter("style", tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"init_lora_weights": "pissa"}, "pissa"), ({"peft_type": "LOHA"}, "LOHA"), ({"r": 8}, "rank")],
)
def test_peft_options_that_cannot_be_honoured_are_refused(bases, runtimes, tmp_path, changes, message):
    lora(bases["sd"], tmp_path, "peft")
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | changes), encoding="utf-8-sig")
    with pytest.raises(ModelError, match=message):
        runtimes["sd"].task.load_adapter("style", tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["pytorch_lora_weights.bin"], "pickled"),
        (["a.safetensors", "b.safetensors"], r"several LoRA files \(a.safetensors, b.safetensors\)"),
        (["cut short.safetensors"], "cut short.safetensors cannot be read"),
    ],
)
def test_a_folder_without_one_readable_lora_is_refused(runtimes, tmp_path, files, message):
    for name in files:
        (tmp_path / name).write_bytes(b"1234")
    with pytest.raises(ModelError, match=message):
        runtimes["sd"].task.load_adapter("style", tmp_path)
