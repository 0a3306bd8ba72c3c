"""One line for each log record: plain for a terminal, or JSON as Cloud Logging reads it."""

import importlib
import json
import logging
import os
import sys
from datetime import UTC, datetime

from .settings import Settings

# These install handlers of their own when they are imported.
_LIBRARIES = ("huggingface_hub", "transformers")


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


def adopt_library_logs(settings: Settings) -> None:
    """Log these libraries' warnings as JSON too. Cloud Logging takes a plain line on stderr for an error."""
    if not wants_json(settings):
        return
    for name in _LIBRARIES:
        importlib.import_module(f"{name}.utils.logging")
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
