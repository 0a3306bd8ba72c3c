"""Turning an unexpected exception into an error for a client, and a log entry that holds no prompt."""

import logging
import traceback

from .errors import BadRequest, MarulaError, Unavailable

log = logging.getLogger(__name__)

# Only CUDA has an exception class for it: the CPU and MPS allocators raise RuntimeError.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "not enough memory", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    )


def explain(error: Exception, activity: str, index: int | None = None) -> MarulaError:
    """A library's message may quote the prompt, so only the exception's type and frames are kept."""
    if isinstance(error, BadRequest):
        return BadRequest(error.reason, error.field, error.index if index is None else index)
    if isinstance(error, MarulaError):
        return error.with_traceback(None)
    if is_out_of_memory(error):
        log.error("Out of memory while %s. Lower --max-batch or --max-model-len, or add memory", activity)
        return Unavailable(f"the server ran out of memory while {activity}; try again, or send less at once")
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s while %s\n%s", type(error).__name__, activity, frames.rstrip())
    return MarulaError(f"{type(error).__name__} while {activity}; the server's log shows where")
