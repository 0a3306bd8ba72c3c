"""What happened to one request: for its log line, its reply's version and the metrics."""

import hashlib
import time
from dataclasses import dataclass, field
from typing import Any

VERSION_HEADER = "X-Model-Version"


@dataclass
class AdapterUsage:
    # None for the base model.
    version: str | None
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass
class Trace:
    """The runtime fills it in. Times are `time.monotonic()`, of the first instance to get that far."""

    received_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    first_output_at: float | None = None
    model_version: str = ""
    # By name, for each adapter that an instance has started on.
    adapters: dict[str, AdapterUsage] = field(default_factory=dict)

    @property
    def version(self) -> str:
        """The model's version, and that of the adapter or of the set of adapters."""
        versions = sorted({usage.version for usage in self.adapters.values() if usage.version})
        if len(versions) > 1:
            versions = [hashlib.sha256("".join(versions).encode()).hexdigest()[:12]]
        return "-".join([self.model_version, *versions])

    def note_output(self, started_at: float, output_at: float) -> None:
        self.started_at = min(started_at, self.started_at or started_at)
        self.first_output_at = min(output_at, self.first_output_at or output_at)

    def facts(self) -> dict[str, Any] | None:
        """As JSON, until now. None before any output."""
        if self.started_at is None or self.first_output_at is None:
            return None
        return {
            "version": self.version,
            "queue_seconds": round(self.started_at - self.received_at, 4),
            "prefill_seconds": round(self.first_output_at - self.started_at, 4),
            "decode_seconds": round(time.monotonic() - self.first_output_at, 4),
            "tokens": {
                name: [usage.prompt_tokens, usage.completion_tokens] for name, usage in self.adapters.items()
            },
        }
