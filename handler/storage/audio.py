"""Decodes a client's recording with FFmpeg's libraries, which PyAV brings."""

import io
import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from ..errors import BadRequest, import_extra

MAX_AUDIO_SECONDS = 1800
MIN_AUDIO_SECONDS = 0.1
# Over all channels, before resampling. Silence compresses so well that bytes do not bound the work.
MAX_STORED_SAMPLES = 400_000_000
AUDIO_FORMATS = "WAV, FLAC, MP3, Ogg, M4A, MP4, WebM, AAC, AIFF"
# Without these, FFmpeg would follow a playlist to other files and addresses, and decode a video's frames.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff",
    "protocol_whitelist": "none",
    "max_pixels": "1",
}
# A tag in the middle or at the end of an MP3 reads as a damaged packet.
_SPARE_PACKETS = 3


def require_decoder() -> ModuleType:
    return import_extra("av", "av", "reading audio")


def decode_audio(data: bytes, field: str, rate: int, max_seconds: float = MAX_AUDIO_SECONDS) -> np.ndarray:
    """The first audio track, as mono float32 at `rate`."""
    av = require_decoder()
    try:
        # A header's duration may be a guess, so the packets are added up. That decodes nothing.
        with _opened(data, field) as file:
            track, seconds = file.streams.audio[0], 0.0
            for packet in file.demux(track):
                seconds += float((packet.duration or 0) * track.time_base)
                _check_length(seconds, track.rate * track.channels, max_seconds, field)
        with _opened(data, field) as file:
            pieces = list(_resampled(_frames(file, max_seconds, field), rate))
    except (av.FFmpegError, ValueError):
        raise BadRequest("the audio is damaged or cut short", field) from None
    if sum(map(len, pieces)) < MIN_AUDIO_SECONDS * rate:
        raise BadRequest(f"the audio is shorter than {MIN_AUDIO_SECONDS:g} seconds", field)
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise BadRequest("the audio holds samples that are not finite numbers", field)
    return samples


def _opened(data: bytes, field: str) -> Any:
    av = require_decoder()
    try:
        file = av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise BadRequest(f"it is no audio in one of these formats: {AUDIO_FORMATS}", field) from None
    if not file.streams.audio or file.streams.audio[0].codec_context is None:
        file.close()
        raise BadRequest("the file has no audio track in a known codec", field)
    return file


def _frames(file: Any, max_seconds: float, field: str) -> Iterator[Any]:
    av, seconds, damaged = require_decoder(), 0.0, 0
    for packet in file.demux(file.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if (damaged := damaged + 1) > _SPARE_PACKETS:
                raise
            continue
        for frame in frames:
            # The packets' durations are only what the file claims.
            seconds += frame.samples / frame.rate
            _check_length(seconds, frame.rate * frame.layout.nb_channels, max_seconds, field)
            yield frame


def _resampled(frames: Iterator[Any], rate: int) -> Iterator[np.ndarray]:
    # Files that were joined may change their format midway.
    for _, alike in itertools.groupby(frames, lambda each: (each.rate, each.layout.name, each.format.name)):
        resampler = require_decoder().AudioResampler("flt", "mono", rate)
        for frame in itertools.chain(alike, [None]):
            yield from (each.to_ndarray()[0] for each in resampler.resample(frame))


def _check_length(seconds: float, samples_a_second: int, max_seconds: float, field: str) -> None:
    # Encoders pad a recording to whole packets.
    if seconds > max_seconds + 0.5:
        raise BadRequest(f"the audio is over the limit of {max_seconds:,g} seconds; send it in parts", field)
    if seconds * samples_a_second > MAX_STORED_SAMPLES:
        raise BadRequest(
            f"the audio is over the limit of {MAX_STORED_SAMPLES:,} samples; lower its rate or channels",
            field,
        )
