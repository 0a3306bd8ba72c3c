import json
import re

import openai
import pytest
import requests

from marula.archive.references.pipelines import ImageClassificationReference, SpeechRecognitionReference
from marula.worker.service import Service
from tests.archive.support import pack
from tests.folders import marula
from tests.servers import BACKENDS, ask, serve
from tests.tiny_media import encoded, picture, recording, sound

MP3 = recording(sound(0, 1.5, 44100), 44100, "mp3", "mp3", "stereo")


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_openai_sdk_gets_transcriptions(whisper, whisper_lora, backend, tmp_path, capsys):
    with serve(whisper, "--adapter", f"own={whisper_lora}", "--backend", backend) as server:
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").audio.transcriptions.create
        asked = {"file": ("mon été.mp3", MP3), "model": "own", "language": "de", "temperature": 0}
        native = {"audio": encoded(MP3), "adapter": "own", "language": "de"}
        plain, timed = server.predict([native, native | {"timestamps": True}])

        assert create(**asked).text == plain["text"] != ""
        assert create(**asked, response_format="text") == plain["text"] + "\n"
        assert [event.text for event in create(**asked, stream=True) if "done" in event.type] == [
            plain["text"]
        ]
        verbose = create(**asked, response_format="verbose_json", timestamp_granularities=["segment"])
        assert (verbose.text, verbose.language, verbose.duration) == (timed["text"], "de", timed["duration"])
        assert [each.end for each in verbose.segments] == [each["end"] for each in timed["segments"]] != []
        assert re.match(r"1\n00:00:0\d,\d{3} --> 00:00:0\d,\d{3}\n\w", create(**asked, response_format="srt"))
        assert create(**asked, response_format="vtt").startswith("WEBVTT\n\n00:00:0")
        for wrong, field in (({"file": ("a.mp3", b"junk")}, "file"), ({"prompt": "abc " * 99}, "prompt")):
            with pytest.raises(openai.BadRequestError) as caught:
                create(**asked | wrong)
            assert caught.value.param == field

        form = {"files": {"file": MP3}, "data": {"adapter": "own", "language": "de"}}
        assert requests.post(f"{server.url}/predict", **form, timeout=60).json() == {"predictions": [plain]}
        # A WAV file may hold anything after its samples.
        large = recording(sound(0)).ljust(25 * 2**20 - 1000, b"\0")
        assert create(**asked | {"file": ("a.wav", large)}).text
        with pytest.raises(openai.APIStatusError, match=r"413.*25 MiB, which MARULA_MAX_UPLOAD_MIB sets"):
            create(**asked | {"file": ("a.wav", large + bytes(1000))})
        info = server.get("/info").json()
        assert (info["media"], info["languages"], info["timestamps"]) == ("audio", ["de", "en"], True)
        (tmp_path / "a.mp3").write_bytes(MP3)
        flags = ("--url", server.url, "--adapter", "own", "-p", "language=de")
        assert marula("predict", tmp_path / "a.mp3", "--file", *flags) == 0
        assert capsys.readouterr().out == plain["text"] + "\n"


def test_a_setting_limits_uploads_and_json_keeps_its_own_limit(start, vit):
    file = picture(0).ljust(2**20, b"\0")
    small, large = (Service(start(vit, max_upload_mib=size)) for size in (1, 32))
    assert ask(small, file)[0] == ask(large, file.ljust(32 * 2**20, b"\0"))[0] == 200
    for service, body, limit in ((small, file + b"\0", "1 MiB"), (large, b"{}".ljust(17 * 2**20), "16 MiB")):
        status, reply = ask(service, body)
        assert status == 413 and f"limit of {limit}" in reply["error"]["message"]


@pytest.fixture(params=["vit", "whisper"])
def folders(request):
    return request.getfixturevalue(request.param), request.getfixturevalue(f"{request.param}_lora")


def test_an_archive_is_inspected_and_verified(vit, vit_lora, tmp_path, capsys):
    mar = pack(tmp_path, vit, "--adapter", vit_lora)
    capsys.readouterr()
    assert marula("inspect", mar) == 0
    assert "image-classification" in capsys.readouterr().out
    against = ("--against", vit, "--adapter", vit_lora)
    assert marula("verify", mar, *against, "--backend", "embedded") == 0
    assert len(re.findall("^ok +answers of", capsys.readouterr().out, re.MULTILINE)) == 2


def test_the_reference_tells_the_adapter_from_the_base(start, folders):
    model, adapter = folders
    runtime = start(model, adapter=str(adapter))
    is_speech = runtime.describe()["media"] == "audio"
    kind = SpeechRecognitionReference if is_speech else ImageClassificationReference
    reference = kind(runtime.task.spec, adapter, runtime.describe())
    instance = reference.complete({"prompt": encoded(MP3 if is_speech else picture(0))})
    right, wrong = runtime.predict([instance, instance | {"adapter": "base"}])
    assert reference.compare(instance, right).drift < reference.tolerance("float32")
    assert reference.compare(instance, wrong).drift > reference.tolerance("float32")


def test_a_batch_job_reads_a_column_of_images(vit, tmp_path, start):
    rows = [{"id": seed, "image": encoded(picture(seed))} for seed in range(3)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert marula("batch", vit, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl") == 0
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    expected = start(vit).predict([{"image": row["image"]} for row in rows])
    assert [each["prediction"]["label"] for each in written] == [each["label"] for each in expected]
