"""The image-classification task."""

import heapq
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from pydantic import AliasChoices, Field
from transformers import ImageClassificationPipeline

from ...adapters.bank import Adapter
from ...descriptions import IMAGE_CLASSIFICATION
from ...messages import Json
from ...storage.media import IMAGE_FORMATS, MAX_PIXELS
from ...storage.media_samples import small_input
from ..base import ModelSpec
from ..text_classification.labels import Labels
from .bridge import MediaOptions, PipelineCall, PipelineTask
from .executor import Outputs, Work


class ImageOptions(MediaOptions):
    # An instance that is a bare string arrives as `prompt`.
    image: str = Field(validation_alias=AliasChoices("image", "prompt"))
    top_k: int = Field(5, ge=1)


class ImageClassification(PipelineTask):
    description = IMAGE_CLASSIFICATION
    pipeline_class = ImageClassificationPipeline
    options = ImageOptions
    warm_up_instance: ClassVar[Json] = small_input("image")

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._labels = Labels.of(self.model.config.id2label, self.model.config.problem_type)
        self._adapters_labels: WeakKeyDictionary[Adapter, Labels] = WeakKeyDictionary()

    def describe(self) -> Json:
        return {"formats": list(IMAGE_FORMATS), "max_pixels": MAX_PIXELS}

    def accept_adapter(self, adapter: Adapter) -> None:
        self._adapters_labels[adapter] = self._labels.for_adapter(adapter.folder, adapter.output_size)

    def call(self, options: ImageOptions, pipeline: Any) -> PipelineCall:
        rows = 8 if self.spec.device.type == "cpu" else 64
        return PipelineCall(self.media.image(options.image, "image"), {"top_k": options.top_k}, rows)

    def result(self, work: Work, outputs: Outputs) -> Json:
        """The pipeline's own `postprocess` knows the base's labels alone."""
        labels = self._adapters_labels[work.adapter] if work.adapter else self._labels
        whole = labels.result(outputs[0]["logits"][0].float())
        best = heapq.nlargest(
            work.postprocess_options["top_k"], whole["scores"].items(), lambda each: each[1]
        )
        return {"label": whole["label"], "index": whole["index"], "scores": dict(best)}
