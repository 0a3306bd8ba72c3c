"""Reads the images and sounds that clients send, or name by an address that the operator allowed.

No message quotes an address, since a signed URL holds a token.
"""

import base64
import io
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import unquote, urljoin, urlsplit

from ..errors import BadRequest

if TYPE_CHECKING:
    from PIL.Image import Image
    from urllib3 import HTTPResponse

MAX_MEDIA_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000
# Scaling the shorter side to a model's size would make a thinner image huge.
MAX_ASPECT_RATIO = 200
FETCH_SECONDS = 10.0
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_MAX_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443, "gs": None}
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]{0,30}://", re.IGNORECASE)
_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class MediaReader:
    """`prefixes` has commas between them. It is safe to call from several threads."""

    def __init__(self, prefixes: str = "") -> None:
        self._prefixes = []
        for prefix in filter(None, map(str.strip, prefixes.split(","))):
            parts = _parts(prefix.rstrip("/"))
            if parts is None or set(prefix) & set("?#*"):
                raise ValueError(f"{prefix!r} is not a prefix like https://HOST/PATH or gs://BUCKET/PATH")
            self._prefixes.append(parts)

    def read(self, source: str, field: str) -> bytes:
        """The bytes of a data URI, plain base64, a URL or a gs:// object. Errors blame `field`."""
        source = source.strip()
        if not _ADDRESS.match(source):
            return _from_base64(source, field)
        deadline = time.monotonic() + FETCH_SECONDS
        if source.startswith("gs://"):
            return self._from_bucket(source, field, deadline)
        return self._from_web(source, field, deadline)

    def image(self, source: str, field: str) -> "Image":
        return decode_image(self.read(source, field), field)

    def _check(self, address: str, field: str, subject: str = "this address") -> None:
        parts = _parts(address)
        if parts is None or not any(parts[: len(prefix)] == prefix for prefix in self._prefixes):
            raise BadRequest(
                f"{subject} is under none of the server's MARULA_MEDIA_PREFIXES; send a base64 data URI",
                field,
            )

    def _from_web(self, url: str, field: str, deadline: float) -> bytes:
        import requests
        import urllib3

        subject = "this address"
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                self._check(url, field, subject)
                # A session would read a redirect's whole body, even when told not to follow it.
                adapter = requests.adapters.HTTPAdapter()
                request = requests.Request("GET", url, requests.utils.default_headers()).prepare()
                proxies = requests.utils.get_environ_proxies(url)
                timeout = _seconds_left(deadline, field)
                with adapter.send(request, stream=True, timeout=timeout, proxies=proxies) as response:
                    if response.status_code == 200:
                        return _drain(response.raw, field, deadline)
                    if not response.is_redirect:
                        raise BadRequest(f"fetching it gave HTTP {response.status_code}", field)
                    url, subject = urljoin(url, response.headers["Location"]), "the target of its redirect"
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            _seconds_left(deadline, field)
            raise BadRequest(f"it could not be fetched ({type(error).__name__})", field) from None
        raise BadRequest(f"it redirects more than {_MAX_REDIRECTS} times", field)

    def _from_bucket(self, uri: str, field: str, deadline: float) -> bytes:
        from .bucket import explained, locate, open_stream

        self._check(uri, field)
        bucket, name = locate(uri)
        with explained(f"gs://{bucket.name}"):
            blob = bucket.get_blob(name, retry=None, timeout=FETCH_SECONDS) if name else None
            if blob is None:
                raise BadRequest("the bucket has no such object", field)
            _check_size(blob.size, field)
            with open_stream(blob, timeout=_seconds_left(deadline, field)) as stream:
                return _drain(stream, field, deadline)


def image_size(data: bytes, field: str) -> tuple[int, int]:
    """The stored width and height, from the header alone."""
    with _opened(data, field) as image:
        return image.size


def decode_image(data: bytes, field: str) -> "Image":
    """Upright and in RGB, as transformers' `load_image` gives it."""
    from PIL import ImageOps

    with _opened(data, field) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return image.convert("RGB")


@contextmanager
def _opened(data: bytes, field: str) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    too_large = BadRequest(f"the image is over the limit of {MAX_PIXELS:,} pixels; scale it down", field)
    try:
        with Image.open(io.BytesIO(data), formats=IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise BadRequest(f"one side of the image is over {MAX_ASPECT_RATIO} times the other", field)
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadRequest(
            f"it is no image in one of these formats: {', '.join(IMAGE_FORMATS)}", field
        ) from None
    except (BadRequest, MemoryError):
        raise
    except Exception:
        # Pillow's decoders raise many kinds of error.
        raise BadRequest("the image is damaged or cut short", field) from None


def _parts(address: str) -> tuple[object, ...] | None:
    """Scheme, host, port and path segments. None for an address that two parsers could read differently."""
    try:
        url = urlsplit(address)
        port = url.port or _DEFAULT_PORTS[url.scheme]
    except (ValueError, KeyError):
        return None
    if not url.hostname or not re.fullmatch(r"[\w.:\[\]-]+", url.netloc) or re.search(r"[\0-\x1f]", address):
        return None
    if url.scheme == "gs":
        # An object's name is taken as it stands, with any ? or # in it.
        return tuple(address.split("/"))
    if any(part.split(";")[0].strip() == ".." for part in re.split(r"[/\\\0]", unquote(unquote(url.path)))):
        return None
    return url.scheme, url.hostname, port, *map(unquote, url.path.split("/")[1:])


def _from_base64(source: str, field: str) -> bytes:
    header = _DATA_URI.match(source)
    text = source[header.end() if header else 0 :].encode(errors="replace")
    text = text.translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    _check_size(len(text) * 3 // 4, field)
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise BadRequest("it is neither base64, a base64 data URI, nor a URL", field) from None


def _drain(stream: "HTTPResponse", field: str, deadline: float) -> bytes:
    _check_size(stream.length_remaining or 0, field)
    data = io.BytesIO()
    while chunk := stream.read1(2**20, decode_content=True):
        data.write(chunk)
        _check_size(data.tell(), field)
        _seconds_left(deadline, field)
    return data.getvalue()


def _check_size(size: int, field: str) -> None:
    if size > MAX_MEDIA_BYTES:
        raise BadRequest(f"the file is over the limit of {MAX_MEDIA_BYTES >> 20} MiB", field)


def _seconds_left(deadline: float, field: str) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise BadRequest(f"fetching it took more than {FETCH_SECONDS:g} seconds", field)
    return left
