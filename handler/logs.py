"""One line for each log record: plain for a terminal, or JSON as Cloud Logging reads it."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from .settings import Settings

# These print through handlers of their own unless those are taken away.
_LIBRARIES = ("transformers", "diffusers", "huggingface_hub")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "severity": record.levelname,
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "message": super().format(record),
            "logger": record.name,
        }
        return json.dumps(entry | getattr(record, "fields", {}))


def wants_json(settings: Settings) -> bool:
    if settings.log_format == "auto":
        # Vertex AI sets this in every container that it serves.
        return bool(os.environ.get("AIP_MODE"))
    return settings.log_format == "json"


def configure_logging(settings: Settings) -> None:
    """Log to stderr. In JSON, a record's `extra={"fields": {...}}` become fields of its line."""
    handler = logging.StreamHandler(sys.stderr)
    if wants_json(settings):
        handler.setFormatter(_JsonFormatter())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Libraries log request bodies and URLs with tokens below this level.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger(__package__).setLevel(level)
    logging.captureWarnings(True)


def adopt_library_logs() -> None:
    """Give the records of the libraries that are imported by now the same form as Marula's."""
    for name in _LIBRARIES:
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
