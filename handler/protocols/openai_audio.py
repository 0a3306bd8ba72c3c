"""OpenAI's audio transcriptions."""

import html
import math
from collections.abc import Iterator
from typing import ClassVar, Literal

from ..errors import BadRequest
from ..messages import Json
from .base import DONE, Call, PlainText
from .openai_base import Body, OpenAiCodec


class _TranscriptionBody(Body):
    file: str
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: tuple[Literal["segment"], ...] = ()
    stream: bool = False


class Transcriptions(OpenAiCodec):
    idle_values: ClassVar = {"chunking_strategy": ("auto",)}
    sources: ClassVar = {
        "audio": "file",
        "initial_prompt": "prompt",
        "timestamps": "response_format",
        "detect_language": "response_format",
    }

    def __init__(self, body: Json, call: Call) -> None:
        fields, options = self.read(_TranscriptionBody, body, call, needs="transcriptions")
        self._format, self.stream = fields.response_format, fields.stream
        timed = self._format in ("verbose_json", "srt", "vtt")
        if self.stream and timed:
            raise BadRequest("only json and text can be streamed", "response_format")
        own = {"audio": fields.file, "timestamps": timed, "detect_language": self._format == "verbose_json"}
        self.instances = [options | own | ({"initial_prompt": fields.prompt} if fields.prompt else {})]

    def reply(self, results: list[Json]) -> Json | PlainText:
        [result] = results
        if self._format == "text":
            return PlainText(result["text"] + "\n")
        if self._format in ("srt", "vtt"):
            return PlainText(_subtitles(result["segments"], self._format))
        reply = {
            "text": result["text"],
            "usage": {"type": "duration", "seconds": math.ceil(result["duration"])},
        }
        if self._format == "json":
            return reply
        segments = [{"id": index} | each for index, each in enumerate(result["segments"])]
        language = result.get("language") or self.instances[0].get("language", "")
        return reply | {"language": language, "duration": result["duration"], "segments": segments}

    def last_chunks(self, results: list[Json]) -> Iterator[Json | str]:
        yield {"type": "transcript.text.delta", "delta": results[0]["text"]}
        yield {"type": "transcript.text.done", "text": results[0]["text"]}
        yield DONE


def _subtitles(segments: list[Json], kind: str) -> str:
    cues = ["WEBVTT\n\n"] if kind == "vtt" else []
    for number, segment in enumerate(segments, 1):
        times = f"{_clock(segment['start'])} --> {_clock(segment['end'])}"
        # A blank line would end the cue.
        text = " ".join(segment["text"].split())
        if kind == "vtt":
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
        else:
            cues.append(f"{number}\n{times.replace('.', ',')}\n{text}\n\n")
    return "".join(cues)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
