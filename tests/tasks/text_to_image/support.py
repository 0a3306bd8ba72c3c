from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny_diffusion

PROMPT = "a marula tree"
INSTANCE = {"prompt": PROMPT, "seed": 7, "steps": 3, "width": 32, "height": 32, "format": "png"}


def serve(folder, **settings):
    return Runtime(Settings(**{"model": str(folder), "precision": "float32", "device": "cpu"} | settings))


def draw(runtime, **options):
    return tiny_diffusion.pixels(runtime.predict([INSTANCE | options])[0]["image"])


def reference(pipeline, prompt=PROMPT, seed=7, steps=3, **options):
    return tiny_diffusion.reference_image(
        pipeline, prompt, seed, steps, **{"width": 32, "height": 32} | options
    )


def distance(one, other):
    """The greatest difference in any colour of any pixel, out of 255. Rounding makes 1."""
    assert one.shape == other.shape
    return abs(one - other).max()
