"""Uploads: a multipart form, or a bare file, read into the JSON that would say the same."""

import base64
import io
import json

from multipart import MultipartError, MultipartParser
from urllib3 import encode_multipart_formdata

from ..errors import BadRequest
from ..messages import Json
from .body import read_body

MAX_PARTS = 256
# The parts that hold a file. TorchServe's clients call it `data`.
FILE_FIELDS = ("file", "image", "audio", "data")


def read_upload(raw: bytes, media: str, as_instances: bool) -> Json:
    """The body of a request to a task that takes `media`. As for JSON, its bytes tell what it is."""
    start = raw[:1024].decode(json.detect_encoding(raw), errors="replace").lstrip()
    if not start or start.startswith(("{", "[")):
        return read_body(raw)
    files, fields = _form(raw) if start.startswith("--") else ([raw], {})
    encoded = [base64.b64encode(each).decode() for each in files]
    if not encoded:
        raise BadRequest("the form holds no file; send one as the part `file`", "file")
    if as_instances:
        return {"instances": [{media: each} for each in encoded], "parameters": fields}
    if len(encoded) > 1:
        raise BadRequest("send one file at a time", "file")
    return fields | {"file": encoded[0]}


def is_upload(fields: Json) -> bool:
    """Whether these are the fields of a form with a file, which TorchServe has taken apart."""
    return any(isinstance(fields.get(name), bytes | bytearray) for name in FILE_FIELDS) and set(fields) != {
        "data"
    }


def write_form(fields: Json) -> bytes:
    parts = {
        name: bytes(each) if isinstance(each, bytes | bytearray) else str(each)
        for name, each in fields.items()
    }
    return encode_multipart_formdata(parts)[0]


def _form(raw: bytes) -> tuple[list[bytes], Json]:
    files: list[bytes] = []
    fields: Json = {}
    try:
        boundary = raw[:1024].lstrip().partition(b"\r\n")[0].removeprefix(b"--").decode()
        in_memory = {"spool_limit": len(raw), "memory_limit": len(raw)}
        for part in MultipartParser(io.BytesIO(raw), boundary, part_limit=MAX_PARTS, **in_memory):
            if part.name in FILE_FIELDS:
                files.append(part.raw)
            elif part.filename:
                raise BadRequest("send a file as the part `file`", part.name[:100])
            elif part.name.endswith("[]"):
                fields.setdefault(part.name, []).append(part.raw.decode())
            elif part.size:
                fields[part.name] = part.raw.decode()
    except MultipartError as error:
        raise BadRequest(f"the body is no valid form of up to {MAX_PARTS} parts: {error!s:.100}") from None
    except UnicodeError:
        raise BadRequest("a field of the form is not UTF-8 text") from None
    # A form has only text. The options' own checks read numbers from it.
    if "stream" in fields:
        fields["stream"] = {"true": True, "false": False}.get(fields["stream"].lower(), fields["stream"])
    return files, {name.removesuffix("[]"): value for name, value in fields.items()}
