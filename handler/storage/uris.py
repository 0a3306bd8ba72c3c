"""Tells a local path, a gs:// URI and a Hub id apart."""

import os
import re
from pathlib import Path

from ..errors import UsageError

COMMIT = re.compile(r"[0-9a-f]{40}")
_NAME = r"\w(?:[\w.-]*\w)?"
_HUB_ID = re.compile(rf"((?:{_NAME}/)?{_NAME})(?:@([^\s\\@]+))?", re.ASCII)


def is_gcs(uri: str) -> bool:
    return uri.startswith("gs://")


def local_path(uri: str) -> Path | None:
    """The file or folder that `uri` names, if there is one. It wins over a Hub id of the same spelling."""
    path = os.path.expanduser(uri)
    return Path(path) if not is_gcs(uri) and os.path.exists(path) else None


def parse_hub_id(uri: str) -> tuple[str, str]:
    """The repository and revision of `org/name@revision`."""
    match = _HUB_ID.fullmatch(uri)
    if not match or ".." in uri or "--" in match[1] or not all((match[2] or "main").split("/")):
        raise UsageError(f"{uri!r} is no existing folder, Hub id (org/name@revision) or gs:// URI")
    return match[1], match[2] or "main"
