import io
import shutil

import peft
import pytest
import transformers
from PIL import Image
from urllib3 import encode_multipart_formdata

from marula.errors import BadRequest, ModelError, Overloaded, TooLarge
from marula.messages import Request
from marula.offline.feeding import answers_of
from marula.offline.rows import Row
from marula.protocols.forms import read_upload
from marula.runtime import preparer
from marula.tasks.pipelines import bridge
from marula.worker.service import Service
from tests import tiny, tiny_media
from tests.servers import ask
from tests.tiny_media import encoded, picture

ONE_IMAGE = 3 * 32 * 32 * 4


@pytest.fixture(scope="module")
def runtime(start, vit, vit_lora):
    return start(vit, adapters={"own": str(vit_lora)})


def pipeline_scores(folder, adapter=None, top_k=5, **options):
    model = transformers.AutoModelForImageClassification.from_pretrained(folder, **options)
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
    pipeline = transformers.pipeline("image-classification", model, image_processor=str(folder), device="cpu")
    return lambda data: {
        each["label"]: each["score"] for each in pipeline(Image.open(io.BytesIO(data)), top_k=top_k)
    }


def test_a_mixed_batch_equals_the_pipeline(runtime, vit, vit_lora):
    references = {"base": pipeline_scores(vit), "own": pipeline_scores(vit, vit_lora)}
    cases = [(picture(seed, (40 + seed, 30)), name) for seed in range(4) for name in references]
    before = runtime.stats()["batches_total"]
    answers = runtime.predict([{"image": encoded(data), "adapter": name} for data, name in cases])
    assert runtime.stats()["batches_total"] == before + 2
    for (data, name), answer in zip(cases, answers, strict=True):
        expected = references[name](data)
        assert list(answer["scores"]) == list(expected)
        assert answer["scores"] == pytest.approx(expected, abs=1e-5)
        assert answer["label"] == tiny_media.LABELS[answer["index"]] == next(iter(expected))


@pytest.mark.parametrize("mode", ["int8", "4bit"])
def test_quantized_weights_stay_near(start, vit, vit_lora, mode):
    runtime = start(vit, quantization=mode, adapter=str(vit_lora))
    [answer] = runtime.predict([{"image": encoded(picture(0)), "top_k": 99}])
    expected = pipeline_scores(vit, vit_lora, top_k=99)(picture(0))
    assert answer["scores"] == pytest.approx(expected, abs=0.02 if mode == "int8" else 0.15)
    assert answer["scores"] != pytest.approx(expected, abs=1e-5)


def test_an_adapter_brings_the_head_and_labels_that_its_base_lacks(start, tmp_path):
    base, folder = tiny_media.vit(tmp_path / "base", transformers.ViTModel), tmp_path / "adapter"
    own = {"id2label": {0: "no", 1: "yes"}, "num_labels": 2}
    model = transformers.AutoModelForImageClassification.from_pretrained(base, **own)
    config = peft.LoraConfig(
        target_modules="all-linear", modules_to_save=["classifier"], init_lora_weights=False
    )
    peft.get_peft_model(model, config).save_pretrained(folder)
    model.config.save_pretrained(folder)
    runtime, instance = start(base, adapter=str(folder)), {"image": encoded(picture(0))}
    [answer] = runtime.predict([instance])
    assert answer["scores"] == pytest.approx(pipeline_scores(base, folder, **own)(picture(0)), abs=1e-5)
    with pytest.raises(BadRequest, match="no trained head"):
        runtime.predict([instance | {"adapter": "base"}])


def test_a_convolutional_model_equals_the_pipeline(start, tmp_path):
    base, kind = tiny_media.resnet(tmp_path / "base"), transformers.AutoModelForImageClassification
    folder = tiny.lora(base, tmp_path / "adapter", 1, kind, target_modules=["classifier.1"])
    [answer] = start(base, adapter=str(folder)).predict([{"image": encoded(picture(0))}])
    assert answer["scores"] == pytest.approx(pipeline_scores(base, folder)(picture(0)), abs=1e-5)


def test_a_jpeg_whose_first_text_is_a_bracket_is_not_taken_for_json():
    data = b"\xff\xd8\xff\xe1{\x00Exif"
    assert read_upload(data, "image", as_instances=True)["instances"] == [{"image": encoded(data)}]


def test_a_folder_without_its_image_processor_is_refused(start, vit, tmp_path):
    folder = shutil.copytree(vit, tmp_path / "bare", ignore=shutil.ignore_patterns("preprocessor*"))
    with pytest.raises(ModelError, match=r"no preprocessor_config\.json"):
        start(folder)


def test_every_way_to_send_an_image_gives_one_answer(runtime):
    service, data = Service(runtime), picture(0)
    expected = 200, {"predictions": runtime.predict([{"image": encoded(data)}])}
    for body in (
        {"instances": [encoded(data)]},
        {"instances": [{"image": f"data:image/png;base64,{encoded(data)}"}]},
        encode_multipart_formdata({"file": ("mon été.png", data), "top_k": "5"})[0],
        data,
    ):
        assert ask(service, body) == expected
    two = encode_multipart_formdata([("image", ("a", data)), ("image", ("b", b"junk"))])[0]
    status, reply = ask(service, two)
    assert (status, reply["error"]["index"], reply["error"]["field"]) == (400, 1, "image")
    for body, cause in ((two[:-60], "no valid form"), (encode_multipart_formdata({"a": "1"})[0], "no file")):
        status, reply = ask(service, body)
        assert status == 400 and cause in reply["error"]["message"]


def test_an_image_that_breaks_the_model_fails_alone(runtime):
    def fail_on_white(_, arguments, inputs):
        assert not (inputs["pixel_values"] == 1).flatten(1).all(1).any()

    Image.new("RGB", (8, 8), "white").save(white := io.BytesIO(), "PNG")
    with runtime.task.model.register_forward_pre_hook(fail_on_white, with_kwargs=True):
        for name, data in {"a": picture(0), "white": white.getvalue(), "b": picture(1)}.items():
            runtime.submit(Request(name, [{"image": encoded(data)}]))
        failed = {}
        while runtime.busy:
            failed |= {event.request_id: bool(event.error) for event in runtime.step()}
    assert failed == {"a": False, "white": True, "b": False}


def test_decoded_images_are_bounded_for_a_request_and_in_all(runtime, monkeypatch):
    monkeypatch.setattr(preparer, "MAX_WORK_BYTES", 2 * ONE_IMAGE)
    monkeypatch.setattr(bridge, "MAX_HELD_BYTES", 3 * ONE_IMAGE)
    monkeypatch.setattr(bridge, "_RESERVE_BYTES", 0)
    instance = {"image": encoded(picture(0))}
    with pytest.raises(TooLarge):
        runtime.predict([instance] * 3)
    runtime.submit(Request("first", [instance] * 2))
    with pytest.raises(Overloaded):
        runtime.submit(Request("second", [instance] * 2))
    runtime.abort("first")
    [expected] = runtime.predict([instance])
    # A batch job waits for room instead.
    rows = (Row(line, instance) for line in range(10))
    answers = [each for some in answers_of(runtime, rows, lambda row: row.value) for each in some]
    assert [(row.line, answer["label"]) for row, answer in answers] == [
        (n, expected["label"]) for n in range(10)
    ]
