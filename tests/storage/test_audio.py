import contextlib
import functools
import io

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marula.errors import BadRequest
from marula.storage import audio
from marula.storage.audio import decode_audio
from tests.tiny_media import RATE, picture, recording, sound

FORMATS = [
    ("wav", "pcm_s16le", 44100, "stereo"),
    ("wav", "pcm_s24le", 96000, "5.1"),
    ("wav", "pcm_mulaw", 8000, "mono"),
    ("flac", "flac", 22050, "stereo"),
    ("mp3", "mp3", 44100, "stereo"),
    ("ogg", "libopus", 48000, "stereo"),
    ("webm", "libopus", 48000, "mono"),
    ("ipod", "aac", 44100, "stereo"),
    ("adts", "aac", 32000, "mono"),
    ("aiff", "pcm_s16be", 11025, "mono"),
]


@functools.cache
def saved(container, codec, rate, layout):
    return recording(sound(0, 1, rate), rate, container, codec, layout)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_every_format_gives_the_same_sound(form):
    samples = decode_audio(saved(*form), "audio", RATE)
    assert samples.dtype == np.float32 and abs(len(samples) / RATE - 1) < 0.08
    # Lossy codecs delay the sound, so its spectrum is compared.
    spectra = [np.abs(np.fft.rfft(each, 2 * RATE)) for each in (samples, sound(0))]
    assert np.corrcoef(spectra)[0, 1] > 0.98


def test_a_file_at_the_models_rate_is_unchanged():
    assert np.array_equal(decode_audio(recording(sound(1)), "audio", RATE), sound(1))


def test_joined_mp3s_and_a_wav_that_was_piped_are_read_whole():
    joined = saved("mp3", "mp3", 44100, "stereo") + saved("mp3", "mp3", 32000, "mono")
    assert abs(len(decode_audio(joined, "audio", RATE)) / RATE - 2) < 0.2
    head, mark, rest = recording(sound(0)).partition(b"data")
    assert len(decode_audio(head + mark + b"\xff" * 4 + rest[4:], "audio", RATE)) == RATE


def video(with_sound):
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        pictures = output.add_stream("mpeg4", 1, width=32, height=32)
        if with_sound:
            track = output.add_stream("aac", RATE, layout="mono")
            frame = av.AudioFrame.from_ndarray(sound(0)[None], "fltp", "mono")
            frame.rate = RATE
            output.mux([*track.encode(frame), *track.encode(None)])
        output.mux([*pictures.encode(av.VideoFrame(32, 32)), *pictures.encode(None)])
    return file.getvalue()


def test_a_video_gives_its_sound():
    assert abs(len(decode_audio(video(with_sound=True), "audio", RATE)) / RATE - 1) < 0.15


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "no audio in one of these formats"),
        (lambda: picture(0), "no audio in one of these formats"),
        (lambda: video(with_sound=False), "no audio track"),
        (lambda: recording(sound(0, 0.01)), "shorter than 0.1 seconds"),
        (lambda: recording(sound(0) * np.float32("nan")), "not finite"),
    ],
)
def test_what_cannot_be_read_names_the_cause(make, cause):
    with pytest.raises(BadRequest, match=cause) as caught:
        decode_audio(make(), "audio", RATE)
    assert caught.value.field == "audio"


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(recording(sound(0)))
    with pytest.raises(BadRequest, match="no audio"):
        decode_audio(b"ffconcat version 1.0\nfile own.wav\n", "audio", RATE)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_a_long_recording_is_refused_before_it_is_decoded(form, monkeypatch):
    monkeypatch.setattr(audio, "_frames", None)
    with pytest.raises(BadRequest, match=r"limit of 0\.2 seconds"):
        decode_audio(saved(*form), "audio", RATE, max_seconds=0.2)
    monkeypatch.setattr(audio, "MAX_STORED_SAMPLES", 4000)
    with pytest.raises(BadRequest, match="4,000 samples"):
        decode_audio(saved(*form), "audio", RATE)


@given(st.sampled_from(FORMATS), st.integers(0, 300), st.binary(max_size=8), st.integers(1, 20_000))
def test_a_damaged_file_is_read_or_refused(form, place, noise, end):
    data = saved(*form)
    with contextlib.suppress(BadRequest):
        samples = decode_audio((data[:place] + noise + data[place + len(noise) :])[:end], "audio", RATE, 5)
        assert 0 < len(samples) <= 6 * RATE
