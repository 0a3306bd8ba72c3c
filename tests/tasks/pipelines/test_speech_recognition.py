import json
import shutil
import threading

import peft
import pytest
import transformers

from marula.engine import time_slices
from marula.errors import BadRequest
from marula.messages import Request
from tests import tiny_media
from tests.servers import wait_for
from tests.tiny_media import WINDOW, encoded, recording, sound

TASK = "automatic-speech-recognition"


@pytest.fixture(scope="module")
def runtime(start, whisper, whisper_lora):
    return start(whisper, adapters={"own": str(whisper_lora)})


@pytest.fixture(scope="module")
def pipelines(whisper, whisper_lora):
    made = {name: transformers.pipeline(TASK, str(whisper), device="cpu") for name in ("base", "own")}
    peft.PeftModel.from_pretrained(made["own"].model, whisper_lora).merge_and_unload()
    return made


@pytest.fixture(autouse=True)
def _pause_everywhere(monkeypatch):
    monkeypatch.setattr(time_slices, "SLICE_SECONDS", 0)


def instance(samples, **options):
    return {"audio": encoded(recording(samples))} | options


def test_a_mixed_batch_equals_the_pipeline(runtime, pipelines):
    hint = pipelines["base"].tokenizer.get_prompt_ids("abc", return_tensors="pt")
    cases = [
        *((sound(seed, 0.5 + seed / 3), {}, {}) for seed in range(3)),
        (sound(3), {"language": "de-CH", "num_beams": 1}, {"language": "de", "num_beams": 1}),
        (sound(4), {"initial_prompt": "abc", "max_tokens": 5}, {"prompt_ids": hint, "max_new_tokens": 5}),
        *((sound(seed), {"timestamps": True}, {"return_timestamps": True}) for seed in (5, 6)),
        (sound(7, 2.5 * WINDOW), {"num_beams": 1}, {"num_beams": 1, "return_timestamps": True}),
        (sound(8, 1.5 * WINDOW), {"num_beams": 3}, {"num_beams": 3, "return_timestamps": True}),
    ]
    cases = [
        (samples, ours | {"adapter": name}, theirs) for samples, ours, theirs in cases for name in pipelines
    ]
    before = runtime.stats()["batches_total"]
    answers = runtime.predict([instance(samples, **ours) for samples, ours, _ in cases])
    assert runtime.stats()["batches_total"] == before + 12
    assert len({each["text"] for each in answers}) > len(cases) / 2
    for (samples, ours, theirs), answer in zip(cases, answers, strict=True):
        expected = pipelines[ours["adapter"]](samples, **theirs)
        assert answer["text"] == expected["text"].strip(), ours
        assert answer["duration"] == pytest.approx(len(samples) / tiny_media.RATE, abs=1e-3)
        if "timestamps" in ours:
            said = [each["text"].strip() for each in expected["chunks"] if each["text"].strip()]
            assert [each["text"] for each in answer["segments"]] == said


def test_beams_share_their_recordings_keys(runtime):
    keys, rows = runtime.task.model.get_decoder().layers[0].encoder_attn.k_proj, []
    with keys.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        runtime.predict([instance(sound(seed), language="de", num_beams=4) for seed in range(3)])
    assert max(rows) == 3


@pytest.mark.parametrize(
    "defaults",
    [{"return_timestamps": "word", "alignment_heads": [[0, 1]]}, {"cache_implementation": "static"}],
    ids=["word-timestamps", "static-cache"],
)
def test_beams_follow_a_checkpoints_generation_defaults(start, whisper, tmp_path, defaults):
    folder = shutil.copytree(whisper, tmp_path / "model")
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | defaults))
    pipeline, sounds = transformers.pipeline(TASK, str(folder), device="cpu"), [sound(0), sound(1)]
    answers = start(folder).predict([instance(each) for each in sounds])
    assert [each["text"] for each in answers] == [pipeline(each)["text"].strip() for each in sounds]


def test_long_recordings_hold_up_no_short_one_and_stop_when_dropped(runtime):
    runtime.submit(Request("long", [instance(sound(seed, 20 * WINDOW)) for seed in range(4)]))
    for _ in range(5):
        assert not runtime.step()
    runtime.submit(Request("short", [instance(sound(0))]))
    while not (events := runtime.step()):
        pass
    assert [(event.request_id, event.error) for event in events] == [("short", None)]
    runtime.abort("long")
    assert not runtime.busy
    wait_for(lambda: all(each.name != "marula-sliced-call" for each in threading.enumerate()), "calls to end")
    assert runtime.predict([instance(sound(0))]) == [events[0].result]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("language", "klingon", "choose from: de, en"),
        ("initial_prompt", "abc " * 20, "the limit is 16"),
        ("initial_prompt", "<|en|>", "special tokens"),
        ("audio", encoded(b"just text"), "no audio"),
    ],
)
def test_bad_options_name_their_field(runtime, field, value, cause):
    with pytest.raises(BadRequest, match=cause) as caught:
        runtime.predict([instance(sound(0)) | {field: value}])
    assert caught.value.field == field


def test_a_ctc_model_equals_the_pipeline(start, tmp_path):
    runtime = start(tiny_media.wav2vec2(tmp_path))
    pipeline = transformers.pipeline(TASK, str(tmp_path), device="cpu")
    short, long = runtime.predict([instance(sound(0, 3), timestamps=True), instance(sound(1, 70))])
    expected = pipeline(sound(0, 3), return_timestamps="word")
    assert short["text"] == expected["text"] != ""
    assert [(each["start"], each["end"]) for each in short["segments"]] == [
        pytest.approx(each["timestamp"]) for each in expected["chunks"]
    ]
    assert long["text"] == pipeline(sound(1, 70), chunk_length_s=30)["text"]
