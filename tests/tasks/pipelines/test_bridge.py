from typing import ClassVar

import pytest
import torch
import transformers

from marula.descriptions import TaskDescription
from marula.settings import load_settings
from marula.storage.audio import decode_audio
from marula.storage.media_samples import small_input
from marula.tasks.base import Job, ModelSpec
from marula.tasks.pipelines.bridge import MediaOptions, PipelineCall, PipelineTask
from tests.tiny_media import RATE, encoded, recording, sound, wav2vec2


class SoundOptions(MediaOptions):
    audio: str


class AudioClassification(PipelineTask):
    description = TaskDescription(
        "audio-classification",
        media="audio",
        auto_class="AutoModelForAudioClassification",
        preprocessors=("feature_extractor",),
    )
    pipeline_class = transformers.AudioClassificationPipeline
    options = SoundOptions
    warm_up_instance: ClassVar = small_input("audio")

    def call(self, options, pipeline):
        return PipelineCall(decode_audio(self.media.read(options.audio, "audio"), "audio", RATE), max_rows=4)


def test_another_pipeline_takes_a_few_lines(tmp_path):
    transformers.AutoModelForAudioClassification.from_pretrained(wav2vec2(tmp_path)).save_pretrained(
        tmp_path / "m"
    )
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder := tmp_path / "m")
    task = AudioClassification(ModelSpec(folder, load_settings({}), torch.device("cpu"), torch.float32, {}))
    for seed in range(2):
        task.add(Job("r", seed, False, task.prepare(SoundOptions(audio=encoded(recording(sound(seed)))))))
    pipeline = transformers.pipeline("audio-classification", str(folder), device="cpu")
    assert [event.result["output"] for event in task.step()] == [
        [pytest.approx(each, abs=1e-6) for each in pipeline(sound(seed))] for seed in range(2)
    ]
