"""Made-up images and sounds in base64, for the requests that Marula sends itself."""

import base64
import io
import math
import random
import wave

from ..messages import Json

_RATE = 8000


def sample_image(seed: int = 0, side: int = 8) -> str:
    """Patches of colour that blend into each other."""
    from PIL import Image

    patches = Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48))
    patches.resize((side, side)).save(file := io.BytesIO(), "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def sample_audio(seed: int = 0, seconds: float = 0.125) -> str:
    """A warbling tone."""
    pitch = random.Random(seed).uniform(0.1, 0.4)
    phases = (pitch * at + 30 * math.sin(at / 400) for at in range(int(seconds * _RATE)))
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, _RATE, 0, "NONE", ""))
        sound.writeframes(bytes(128 + int(60 * math.sin(phase)) for phase in phases))
    return base64.b64encode(file.getvalue()).decode()


def small_input(media: str) -> Json:
    """The least that a task needs, by its description's `media`."""
    return {media: sample_image() if media == "image" else sample_audio()}


def usual_input(media: str, seed: int) -> Json:
    """Of a size that clients send."""
    return {media: sample_image(seed, 512) if media == "image" else sample_audio(seed, 5)}
