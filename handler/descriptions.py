"""What each task is, known without importing torch. Every command and protocol asks here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, Literal

from .messages import Json
from .registry import Registry

Layout = Literal[
    "one stack",
    "image encoder",
    "encoder-decoder",
    "speech encoder-decoder",
    "vision encoder-decoder",
    "pipeline",
]


@dataclass(frozen=True)
class TaskDescription:
    name: str
    # Its `Task`, and the `Reference` that `verify` compares it with, as "module:Class".
    implementation: str | None = None
    reference: str | None = None

    # What a prediction is: "text", "label", "embedding", "entities", "span", "image" or "transcript".
    output: str | None = None
    # The routes that it suits besides the predict route, such as "chat" and "embeddings".
    features: tuple[str, ...] = ()
    # The field of an instance that holds a file, for a task that reads one instead of a text.
    media: Literal["image", "audio"] | None = None
    # What keeps a test request short.
    quick_options: Json = field(default_factory=dict)

    # The class in transformers that loads its model, and the one for a model with a vision tower.
    auto_class: str | None = None
    image_text_class: str | None = None
    # Preferred to `auto_class` for the model types that it takes. It loads a T5 without its decoder.
    text_encoder_class: str | None = None
    # The class for a model without a decoder, if `auto_class` takes only encoder-decoders.
    encoder_class: str | None = None
    # What makes the model's inputs: "tokenizer", "image_processor" or "feature_extractor".
    preprocessors: tuple[str, ...] = ("tokenizer",)
    # A pretrained base may lack these modules. An adapter must then bring them.
    head_modules: tuple[str, ...] = ()

    # The models that it can run. With None, nothing is checked before its `Task` loads one.
    layouts: tuple[Layout, ...] | None = None
    # What it is detected by, in this order: a file, a pattern for the end of the model's class name, and
    # its adapter's `task_type`.
    marker: str | None = None
    architectures: str | None = None
    adapter_type: str | None = None


TEXT_TO_IMAGE = TaskDescription(
    "text-to-image",
    "marula.tasks.text_to_image:TextToImage",
    "marula.archive.references.images:ImageReference",
    output="image",
    features=("images",),
    quick_options={"steps": 2},
    layouts=("pipeline",),
    architectures="",
)
# How a classifier's refusal of a query begins.
CANNOT_RERANK = "this model cannot rerank"
TEXT_CLASSIFICATION = TaskDescription(
    "text-classification",
    "marula.tasks.text_classification:TextClassification",
    "marula.archive.references.classification:ClassificationReference",
    output="label",
    auto_class="AutoModelForSequenceClassification",
    head_modules=(
        *("classifier", "pre_classifier", "score", "classification_head"),
        *("pooler", "head", "sequence_summary", "logits_proj"),
    ),
    layouts=("one stack", "encoder-decoder"),
    architectures="ForSequenceClassification",
    adapter_type="SEQ_CLS",
)
EMBEDDING = TaskDescription(
    "embedding",
    "marula.tasks.embedding:Embedding",
    "marula.archive.references.embedding:EmbeddingReference",
    output="embedding",
    features=("embeddings",),
    auto_class="AutoModel",
    text_encoder_class="AutoModelForTextEncoding",
    head_modules=("pooler",),
    layouts=("one stack", "encoder-decoder"),
    marker="modules.json",
    adapter_type="FEATURE_EXTRACTION",
)
TOKEN_CLASSIFICATION = TaskDescription(
    "token-classification",
    "marula.tasks.token_classification:TokenClassification",
    "marula.archive.references.spans:TaggingReference",
    output="entities",
    auto_class="AutoModelForTokenClassification",
    head_modules=("classifier", "score", "head"),
    layouts=("one stack", "encoder-decoder"),
    architectures="ForTokenClassification",
    adapter_type="TOKEN_CLS",
)
QUESTION_ANSWERING = TaskDescription(
    "question-answering",
    "marula.tasks.question_answering:QuestionAnswering",
    "marula.archive.references.spans:AnswerReference",
    output="span",
    quick_options={"context": "Hello, world."},
    auto_class="AutoModelForQuestionAnswering",
    head_modules=("qa_outputs", "classifier", "head"),
    layouts=("one stack", "encoder-decoder"),
    architectures="ForQuestionAnswering(Simple)?",
    adapter_type="QUESTION_ANS",
)
SEQ2SEQ = TaskDescription(
    "seq2seq",
    "marula.tasks.seq2seq:Seq2Seq",
    "marula.archive.references.text:Seq2SeqReference",
    output="text",
    features=("completions",),
    quick_options={"max_tokens": 8},
    auto_class="AutoModelForSeq2SeqLM",
    layouts=("encoder-decoder",),
    # Translation models have class names such as MarianMTModel.
    architectures="ForConditionalGeneration|^(?!.*(For|EncoderModel)).*",
    adapter_type="SEQ_2_SEQ_LM",
)
TEXT_GENERATION = TaskDescription(
    "text-generation",
    "marula.tasks.text_generation:TextGeneration",
    "marula.archive.references.text:TextGenerationReference",
    output="text",
    features=("completions", "chat"),
    quick_options={"max_tokens": 8},
    auto_class="AutoModelForCausalLM",
    image_text_class="AutoModelForImageTextToText",
    layouts=("one stack",),
    architectures="ForCausalLM|LMHeadModel|ForConditionalGeneration|^$",
    adapter_type="CAUSAL_LM",
)
IMAGE_CLASSIFICATION = TaskDescription(
    "image-classification",
    "marula.tasks.pipelines.image_classification:ImageClassification",
    "marula.archive.references.pipelines:ImageClassificationReference",
    output="label",
    media="image",
    auto_class="AutoModelForImageClassification",
    preprocessors=("image_processor",),
    head_modules=("classifier", "cls_classifier", "distillation_classifier"),
    layouts=("image encoder", "one stack"),
    architectures="ForImageClassification(WithTeacher)?",
    # PEFT has no type for images. An adapter that saves a classifier counts as this one.
    adapter_type="SEQ_CLS",
)
SPEECH_RECOGNITION = TaskDescription(
    "automatic-speech-recognition",
    "marula.tasks.pipelines.speech_recognition:SpeechRecognition",
    "marula.archive.references.pipelines:SpeechRecognitionReference",
    output="transcript",
    features=("transcriptions",),
    media="audio",
    quick_options={"max_tokens": 8},
    auto_class="AutoModelForSpeechSeq2Seq",
    encoder_class="AutoModelForCTC",
    preprocessors=("feature_extractor", "tokenizer"),
    layouts=("speech encoder-decoder", "one stack"),
    architectures="ForCTC|ForConditionalGeneration|ForSpeechToText|SpeechEncoderDecoderModel",
)
BUILT_IN: Mapping[str, TaskDescription] = {
    each.name: each
    for each in (
        TEXT_GENERATION,
        TEXT_CLASSIFICATION,
        SEQ2SEQ,
        TEXT_TO_IMAGE,
        EMBEDDING,
        TOKEN_CLASSIFICATION,
        QUESTION_ANSWERING,
        IMAGE_CLASSIFICATION,
        SPEECH_RECOGNITION,
    )
}

TASKS = Registry("marula.tasks", "task", {name: each.implementation for name, each in BUILT_IN.items()})
_REFERENCES = Registry("marula.references", "reference")
_DESCRIPTIONS = Registry("marula.descriptions", "task description")


def describe(task: str) -> TaskDescription:
    """An installed package's task is described by that package or not at all, whatever its name."""
    if _DESCRIPTIONS.is_added(task):
        description: TaskDescription = _DESCRIPTIONS.load(task)
        return replace(description, name=task)
    return BUILT_IN[task] if task in BUILT_IN and not TASKS.is_added(task) else TaskDescription(task)


def reference_class(task: str) -> Any:
    """The `Reference` that `verify` compares the task with, or None."""
    if _REFERENCES.is_added(task):
        return _REFERENCES.load(task)
    place = describe(task).reference
    return resolve_name(place) if place else None
