"""Diffusion pipelines. They need the diffusers extra."""

from ...errors import import_extra
from ...models.library_defaults import set_library_defaults

set_library_defaults()
import_extra("diffusers", "diffusers", "text-to-image")

from .task import TextToImage  # noqa: E402

__all__ = ["TextToImage"]
