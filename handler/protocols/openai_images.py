"""OpenAI's image generations."""

from typing import ClassVar, Literal

from pydantic import Field

from ..messages import Json
from .base import Call
from .openai_base import Body, OpenAiCodec

MAX_IMAGES = 10


class _ImageBody(Body):
    prompt: str
    n: int = Field(1, ge=1, le=MAX_IMAGES)
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    output_format: Literal["png", "jpeg"] = "png"
    # A replica keeps no files, so it has no URL to give.
    response_format: Literal["b64_json"] = "b64_json"


class Images(OpenAiCodec):
    idle_values: ClassVar = {
        "background": ("auto", "opaque"),
        "moderation": ("auto",),
        "partial_images": (0,),
        "quality": ("auto", "standard"),
        "stream": (False,),
    }
    sources: ClassVar = {"width": "size", "height": "size", "format": "output_format"}

    def __init__(self, body: Json, call: Call) -> None:
        fields, options = self.read(_ImageBody, body, call, needs="images")
        if fields.size != "auto":
            options["width"], options["height"] = map(int, fields.size.split("x"))
        self._format = options["format"] = fields.output_format
        self.fan_out([{"prompt": fields.prompt}], options, fields.seed)

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        return (
            "instances" not in body
            and {"prompt", "model"} <= body.keys()
            and "images" in call.served["features"]
        )

    def reply(self, results: list[Json]) -> Json:
        images = [{"b64_json": result["image"], "seed": result["seed"]} for result in results]
        return {"created": self.created, "output_format": self._format, "data": images}
