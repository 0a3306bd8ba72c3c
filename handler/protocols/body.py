"""Reads a request's bytes as JSON, and holds the limits on what goes in and out."""

import io
import json
import math
import re
import secrets
from typing import Any, NoReturn

from ..errors import BadRequest, TooLarge
from ..messages import Json, LazyJson

MAX_BODY_BYTES = 16 * 2**20
MAX_REPLY_BYTES = 128 * 2**20
MAX_INSTANCES = 4096
MAX_NESTING = 64
# Three bytes of `[],` become about seventy in memory.
MAX_BRACKETS = 500_000
MAX_VALUES = 200_000
_TOO_DEEP = f"the body is nested more than {MAX_NESTING} levels deep"
_TOO_MANY = f"the body holds more than {MAX_VALUES} JSON values; send it in parts"
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_PLACEHOLDER = secrets.token_hex(16)


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB; send it in parts")


def check_upload_size(size: int, most_mib: int) -> None:
    """For a task that reads a file. JSON must pass `check_body_size` too."""
    if size > most_mib << 20:
        raise TooLarge(
            f"the upload is over the limit of {most_mib} MiB, which MARULA_MAX_UPLOAD_MIB sets; "
            f"compress the file, or send less of it. As JSON, it must also fit {MAX_BODY_BYTES >> 20} MiB"
        )


def check_reply_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise TooLarge(f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB; ask for less at a time")


def read_body(raw: bytes) -> Json:
    """The JSON object in `raw`, whatever the request's Content-Type said."""
    check_body_size(len(raw))
    if not raw.strip():
        raise BadRequest('the body is empty; send JSON such as {"instances": ["Hello"]}')
    if raw.startswith(b"--"):
        raise BadRequest("the body is a form, and this model takes no uploads; send JSON")
    if raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS:
        raise TooLarge(f"the body holds more than {MAX_BRACKETS} opening brackets; send it in parts")
    try:
        text, numbers = raw.decode(json.detect_encoding(raw)), _Numbers()
        # The parser holds the GIL for as long as it reads strings. A named string has four quotes.
        if text.count('"') - text.count('\\"') > 4 * MAX_VALUES:
            raise TooLarge(_TOO_MANY)
        body = json.loads(
            text, parse_int=numbers.integer, parse_float=numbers.real, parse_constant=_refuse_constant
        )
        if not isinstance(body, dict):
            raise BadRequest('the body must be a JSON object, such as {"instances": ["Hello"]}')
        _check_shape(body)
        # Half of a surrogate pair is valid in JSON, but is not text that a tokenizer takes.
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(body, ensure_ascii=False).encode()
    except RecursionError:
        raise BadRequest(_TOO_DEEP) from None
    except UnicodeError:
        raise BadRequest("the body holds bytes or escapes that are not Unicode text; use UTF-8") from None
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None
    return body


class LazyArrays(list[LazyJson]):
    """Lets a JSON encoder pass over the lazy arrays in a value, and then puts them into what it wrote."""

    def placeholder(self, value: Any) -> str:
        if not isinstance(value, LazyJson):
            raise TypeError(f"a {type(value).__name__} is not JSON")
        self.append(value)
        return _PLACEHOLDER

    def fill(self, written: bytes) -> bytes:
        if not self:
            return written
        first, *rest = written.split(f'"{_PLACEHOLDER}"'.encode())
        whole = io.BytesIO()
        whole.write(first)
        for array, after in zip(self, rest, strict=True):
            whole.writelines((b"[", b",".join(array.pieces()), b"]", after))
        return whole.getvalue()


def _outline(value: Any, arrays: LazyArrays) -> bytes:
    text = json.dumps(
        value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=arrays.placeholder
    )
    return text.encode(errors="replace")


def write_body(value: Any) -> bytes:
    arrays = LazyArrays()
    return arrays.fill(_outline(value, arrays))


def body_size(value: Any) -> int:
    arrays = LazyArrays()
    return len(_outline(value, arrays)) + sum(array.size() for array in arrays)


class _Numbers:
    """Counting them as they are parsed refuses millions early, and lets other threads have the GIL."""

    def __init__(self) -> None:
        self._count = 0

    def real(self, text: str) -> float:
        self._count += 1
        if self._count > MAX_VALUES:
            raise TooLarge(_TOO_MANY)
        if math.isinf(number := float(text)):
            raise BadRequest(f"the number {text:.40} is too large")
        return number

    def integer(self, text: str) -> int:
        self.real(text)
        return int(text)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _check_shape(body: Json) -> None:
    values = 0
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        values += sum(map(len, level))
        if values > MAX_VALUES:
            raise TooLarge(_TOO_MANY)
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise BadRequest(_TOO_DEEP)
