"""Images and recordings are given to transformers' pipeline, as its users call it."""

import difflib
from functools import cached_property
from typing import Any, ClassVar

import torch
import transformers

from ...descriptions import IMAGE_CLASSIFICATION, SPEECH_RECOGNITION
from ...messages import Json
from ...storage.audio import decode_audio
from ...storage.media_samples import usual_input
from ...weights.configs import PREPROCESSOR_CONFIGS
from .base import Comparison
from .plain import TINY, TransformersReference

_WINDOW_SECONDS = 30


class PipelineReference(TransformersReference):
    preprocessor_class: ClassVar[Any]

    def samples(self) -> list[Json]:
        return [usual_input(str(self.description.media), seed) for seed in range(3)]

    @cached_property
    def preprocessor(self) -> Any:
        has_own = self.adapter and any((self.adapter / name).is_file() for name in PREPROCESSOR_CONFIGS)
        return self.preprocessor_class.from_pretrained(
            self.adapter if has_own else self.spec.folder,
            trust_remote_code=self.spec.settings.trust_remote_code,
        )

    def conventions(self) -> Json:
        return {f"preprocessor's {name}": repr(value) for name, value in self.preprocessor.to_dict().items()}

    @cached_property
    def pipeline(self) -> Any:
        parts = {
            name: self.tokenizer if name == "tokenizer" else self.preprocessor
            for name in self.description.preprocessors
        }
        return self.make_pipeline(self.description.name, **parts)

    def source_of(self, instance: Json) -> str:
        return str(instance.get(str(self.description.media)) or instance["prompt"])


class ImageClassificationReference(PipelineReference):
    description = IMAGE_CLASSIFICATION
    preprocessor_class = transformers.AutoImageProcessor
    unit = "nats a label"
    fields = ("image", "prompt")

    def load_base(self, **options: Any) -> Any:
        rows = self.saved_rows(r"classifier(\.\d+)?")
        if rows not in (None, self.files.config.num_labels):
            options |= {"num_labels": rows, "problem_type": None, "ignore_mismatched_sizes": True}
        model, beside = super().load_base(**options), self.config_beside_adapter
        if beside.get("id2label"):
            model.config.id2label = {int(index): name for index, name in beside["id2label"].items()}
        model.config.problem_type = beside.get("problem_type") or model.config.problem_type
        return model

    def compare(self, instance: Json, prediction: Json) -> Comparison:
        image = self.spec.settings.media_reader().image(self.source_of(instance), "image")
        ranked, config = self.pipeline(image, top_k=self.model.config.num_labels), self.model.config
        drifts = []
        for label, score in prediction["scores"].items():
            # Labels that share a name are served with their index added.
            own = [each["score"] for each in ranked if each["label"] == label]
            own = own or [each["score"] for each in ranked if each["label"] == label.rpartition("_")[0]]
            if not own:
                return Comparison(0, 0, fault="its labels are not the source's")
            scores = torch.tensor([score, *own], dtype=torch.float64)
            scores = scores if config.problem_type == "regression" else (scores + TINY).log()
            drifts.append(float((scores[1:] - scores[0]).abs().min()))
        agrees = config.id2label[prediction["index"]] == ranked[0]["label"]
        return Comparison(sum(drifts) / len(drifts), int(agrees))


class SpeechRecognitionReference(PipelineReference):
    description = SPEECH_RECOGNITION
    preprocessor_class = transformers.AutoFeatureExtractor
    unit = "of the characters"
    fields = ("audio", "prompt", "language")

    def complete(self, instance: Json) -> Json:
        return instance | {"num_beams": 1}

    def compare(self, instance: Json, prediction: Json) -> Comparison:
        rate = self.preprocessor.sampling_rate
        data = self.spec.settings.media_reader().read(self.source_of(instance), "audio")
        samples, steps = decode_audio(data, "audio", rate), _Steps()
        is_long = len(samples) > getattr(self.preprocessor, "n_samples", _WINDOW_SECONDS * rate)
        if self.model.can_generate():
            options: Json = {"num_beams": 1}
            options |= {"return_timestamps": True} if is_long else {"logits_processor": [steps]}
            options |= {"language": instance["language"]} if instance.get("language") else {}
        else:
            options = {"chunk_length_s": _WINDOW_SECONDS} if is_long else {}
        own, served = self.pipeline(samples, **options)["text"], prediction["text"]
        if own.strip() == served:
            return Comparison(0, 1)
        differing = 1 - difflib.SequenceMatcher(None, own.strip(), served, autojunk=False).ratio()
        # After a near tie, all that follows may differ. So the difference counts by how clear the choice was.
        tokens = self.tokenizer(" " * own.startswith(" ") + served, add_special_tokens=False)["input_ids"]
        return Comparison(differing * min(1, steps.first_gap([*tokens, self.tokenizer.eos_token_id])), 0)


class _Steps:
    """A logits processor that only keeps each step's scores."""

    def __init__(self) -> None:
        self._scores: list[torch.Tensor] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._scores.append(scores[0].float().cpu())
        return scores

    def first_gap(self, tokens: list[int]) -> float:
        """In nats, how far the first token that the source did not choose lay behind its choice."""
        gaps = (float(each.max() - each[token]) for each, token in zip(self._scores, tokens, strict=False))
        return next(filter(None, gaps), 1.0)
