"""Marula packages fine-tuned Hugging Face models and serves them on TorchServe and Vertex AI."""

__version__ = "0.2.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import Model as Model
    from .api import load as load


def __getattr__(name: str) -> object:
    """`load` and `Model` are imported at their first use, so that `import marula` is instant."""
    if name not in ("load", "Model"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(".api", __name__), name)
