"""The names and limits of the archive format. Commands that must start quickly import only this."""

from ..storage.uris import local_path

FORMAT = 1
# Only for an archive with hooks, so that a release which would skip them refuses it.
HOOKS_FORMAT = 2
HOOKS_FILE = "marula_hooks.py"
MANIFEST = "marula.json"
MODEL_FOLDER = "model"
ADAPTERS_FOLDER = "adapters"
TORCHSERVE_MANIFEST = "MAR-INF/MANIFEST.json"

MAX_FILES = 50_000
MAX_MANIFEST_BYTES = 2**25
# Weights barely compress. Below the allowance, any ratio will do.
MAX_EXPANSION = 20
EXPANSION_ALLOWANCE = 2**28


def is_archive(uri: str) -> bool:
    """Whether `uri` names a .mar, or a local folder that holds one unpacked."""
    path = local_path(uri)
    return (path / MANIFEST).is_file() if path and path.is_dir() else uri.lower().endswith(".mar")
