"""Every failure that Marula explains to a user. Each knows its HTTP status and its exit code."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class MarulaError(Exception):
    """The message names the cause and, where there is one, the remedy. It never holds a prompt or token."""

    status = 500
    exit_code = 1


class UsageError(MarulaError):
    """A flag, setting or path that the operator gave cannot be used."""

    status = 400
    exit_code = 2


class StorageError(MarulaError):
    """A file could not be listed, fetched or written."""

    status = 502


class ModelError(MarulaError):
    """A model, adapter or archive is incomplete, or cannot be served faithfully."""


class BadRequest(MarulaError):
    """`field` and `index` say where in the request the fault is, so each protocol can use its own names."""

    status = 400

    def __init__(self, reason: str, field: str | None = None, index: int | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.field = field
        self.index = index

    def __str__(self) -> str:
        instance = None if self.index is None else f"instances[{self.index}]"
        place = ".".join(part for part in (instance, self.field) if part)
        return f"{place}: {self.reason}" if place else self.reason


class Unauthorized(MarulaError):
    status = 401


class Forbidden(MarulaError):
    status = 403


class TooLarge(MarulaError):
    status = 413


class Overloaded(MarulaError):
    status = 429


class Unavailable(MarulaError):
    status = 503


def first_fault(error: "ValidationError") -> tuple[str, str]:
    """The dotted path of the first fault, which is empty for one of the whole model, and its reason."""
    fault = error.errors()[0]
    reason = "unknown field" if fault["type"] == "extra_forbidden" else fault["msg"]
    return ".".join(map(str, fault["loc"])), reason.removeprefix("Value error, ")


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"{purpose} needs {package}. Install it with: pip install {package}") from error
