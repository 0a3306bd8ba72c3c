"""The automatic-speech-recognition task: Whisper, other encoder-decoders, and CTC models."""

from typing import Any, ClassVar

from pydantic import AliasChoices, Field
from transformers import AutomaticSpeechRecognitionPipeline
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ...descriptions import SPEECH_RECOGNITION
from ...errors import BadRequest
from ...messages import Json
from ...storage.audio import AUDIO_FORMATS, MAX_AUDIO_SECONDS, decode_audio, require_decoder
from ...storage.media_samples import small_input
from ..base import ModelSpec
from .beams import share_cross_attention
from .bridge import MediaOptions, PipelineCall, PipelineTask
from .executor import Outputs, Work

# How much a model hears at once. Whisper's own figure comes from its feature extractor.
WINDOW_SECONDS = 30
# The beams of the pipeline's default search.
MAX_BEAMS = 5
_MAX_ROWS = 8
_CACHE_BYTES_OF_A_BATCH = 2**30
# Whisper's start, language, task and timestamps tokens.
_START_TOKENS = 4


class SpeechOptions(MediaOptions):
    # An instance that is a bare string arrives as `prompt`.
    audio: str = Field(validation_alias=AliasChoices("audio", "prompt"))
    timestamps: bool = False
    language: str | None = Field(None, max_length=40)
    detect_language: bool = False
    initial_prompt: str | None = Field(None, max_length=10_000)
    temperature: float = Field(0, ge=0, le=1)
    num_beams: int | None = Field(None, ge=1, le=MAX_BEAMS)
    max_tokens: int | None = Field(None, ge=1, le=4096)


class SpeechRecognition(PipelineTask):
    description = SPEECH_RECOGNITION
    pipeline_class = AutomaticSpeechRecognitionPipeline
    options = SpeechOptions
    warm_up_instance: ClassVar[Json] = small_input("audio") | SPEECH_RECOGNITION.quick_options

    def __init__(self, spec: ModelSpec) -> None:
        require_decoder()
        super().__init__(spec)
        kind = self.pipelines[None].type
        self._is_whisper, self._is_ctc = kind == "seq2seq_whisper", kind == "ctc"
        if self._is_whisper:
            share_cross_attention(self.model)
        # Without timestamps, the answers for a long recording's windows cannot be joined reliably.
        self._has_timestamps = self._is_whisper or self._is_ctc
        self._max_seconds = MAX_AUDIO_SECONDS if self._has_timestamps else WINDOW_SECONDS
        config = self.model.generation_config if self._is_whisper else None
        tokens = getattr(config, "lang_to_id", ()) if getattr(config, "is_multilingual", True) else ()
        self._languages = sorted(token.strip("<|>") for token in tokens)

    def describe(self) -> Json:
        return {
            "formats": AUDIO_FORMATS.split(", "),
            "max_seconds": self._max_seconds,
            "languages": self._languages,
            "timestamps": self._has_timestamps,
        }

    def call(self, options: SpeechOptions, pipeline: Any) -> PipelineCall:
        if options.timestamps and not self._has_timestamps:
            raise BadRequest("this model gives no timestamps", "timestamps")
        arguments = self._generate_arguments(options, pipeline.tokenizer)
        extractor = pipeline.feature_extractor
        data = self.media.read(options.audio, "audio")
        samples = decode_audio(data, "audio", extractor.sampling_rate, self._max_seconds)
        seconds = len(samples) / extractor.sampling_rate
        is_long = seconds > (extractor.chunk_length if self._is_whisper else WINDOW_SECONDS)
        if self._is_whisper:
            # Its timestamps tell it where the next window starts.
            arguments["return_timestamps"] = options.timestamps or is_long
        elif self._is_ctc:
            arguments |= {"return_timestamps": "word"} if options.timestamps else {}
            arguments |= {"chunk_length_s": WINDOW_SECONDS} if is_long else {}
        # The pipeline reads the language from a batch's first row only.
        alone = is_long or "return_language" in arguments or "prompt_ids" in arguments
        notes = {"duration": round(seconds, 3), "timestamps": options.timestamps}
        return PipelineCall(samples, arguments, 1 if alone else self._rows(options), is_long, notes)

    def result(self, work: Work, outputs: Outputs) -> Json:
        answer, duration = (
            work.pipeline.postprocess(outputs, **work.postprocess_options),
            work.notes["duration"],
        )
        result, chunks = {"text": answer["text"].strip(), "duration": duration}, answer.get("chunks", [])
        if work.postprocess_options.get("return_language"):
            name = next((chunk["language"] for chunk in chunks), None)
            result["language"] = TO_LANGUAGE_CODE.get(name, name)
        if work.notes["timestamps"]:
            result["segments"] = [_segment(chunk, duration) for chunk in chunks if chunk["text"].strip()]
        return result

    def _generate_arguments(self, options: SpeechOptions, tokenizer: Any) -> Json:
        arguments: Json = {}
        if options.language and (language := self._language(options.language)):
            arguments["language"] = language
        if options.detect_language and self._languages:
            arguments["return_language"] = True
        for name in ("initial_prompt", "temperature"):
            if getattr(options, name) and not self._is_whisper:
                raise BadRequest("only Whisper takes this", name)
        if self._is_ctc:
            return arguments
        room = getattr(self.model.config, "max_target_positions", 0) - _START_TOKENS
        if options.initial_prompt and options.initial_prompt.strip():
            arguments["prompt_ids"] = self._prompt_ids(options.initial_prompt, tokenizer)
            room -= len(arguments["prompt_ids"])
        if options.max_tokens or "prompt_ids" in arguments:
            limits = (options.max_tokens or 0, room)
            arguments["max_new_tokens"] = min(each for each in limits if each > 0)
        chosen = {"temperature": options.temperature, "num_beams": options.num_beams}
        return arguments | {name: value for name, value in chosen.items() if value}

    def _language(self, given: str) -> str | None:
        """A code such as `de` or `de-CH`, or an English name. None if the model has no choice to make."""
        name = given.strip().lower()
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code in self._languages:
            return code
        if self._languages:
            raise BadRequest(f"unknown language; choose from: {', '.join(self._languages)}", "language")
        if self._is_whisper and code != "en":
            raise BadRequest("this model lists no languages to choose from; leave it out", "language")
        return None

    def _prompt_ids(self, prompt: str, tokenizer: Any) -> Any:
        try:
            ids = tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        except ValueError:
            raise BadRequest("it holds one of the model's special tokens", "initial_prompt") from None
        if len(ids) > (most := self.model.config.max_target_positions // 2):
            raise BadRequest(f"it has {len(ids)} tokens, and the limit is {most}", "initial_prompt")
        return ids.to(self.model.device)

    def _rows(self, options: SpeechOptions) -> int:
        if not self._is_whisper:
            return 1
        config, beams = self.model.config, options.num_beams or MAX_BEAMS
        positions = config.max_source_positions + beams * config.max_target_positions
        values = 2 * config.decoder_layers * config.d_model * positions
        return max(1, min(_MAX_ROWS, _CACHE_BYTES_OF_A_BATCH // (values * self.spec.dtype.itemsize)))


def _segment(chunk: Json, duration: float) -> Json:
    """Whisper leaves a time out, or overshoots, when a recording stops in the middle of a phrase."""
    start, end = chunk["timestamp"]
    start, end = min(start or 0, duration), min(duration if end is None else end, duration)
    return {"start": round(float(start), 3), "end": round(float(end), 3), "text": chunk["text"].strip()}
