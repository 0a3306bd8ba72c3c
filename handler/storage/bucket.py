"""Talking to Google Cloud Storage: the client, its retries, what its errors mean, and reading objects."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException

import google.auth
import requests
import urllib3
from google.api_core import exceptions
from google.api_core.retry import Retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Blob, Bucket, Client
from google.cloud.storage.retry import DEFAULT_RETRY

from ..errors import StorageError, UsageError
from .publish import Interrupted

STREAMS = 32
BILLING_VARIABLE = "MARULA_BILLING_PROJECT"
# Seconds to connect, and seconds of silence after which a stream counts as broken.
TIMEOUT = (10, 30)
_URI = re.compile(r"gs://([a-z0-9][a-z0-9._-]*[a-z0-9]|[a-z0-9])(?:/(.*))?", re.DOTALL)
_NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, HTTPException, ConnectionError)


def locate(uri: str) -> tuple[Bucket, str]:
    """The bucket of a gs:// URI, and the path inside it."""
    match = _URI.fullmatch(uri)
    if not match:
        raise UsageError(f"{uri!r} names no bucket; write gs://BUCKET/PATH, with the bucket in lower case")
    with explained(uri):
        client, _ = _connect(os.environ.get("STORAGE_EMULATOR_HOST"))
    return client.bucket(match[1], user_project=os.environ.get(BILLING_VARIABLE, "").strip() or None), match[
        2
    ] or ""


def uri_of(blob: Blob) -> str:
    return f"gs://{blob.bucket.name}/{blob.name}"


def list_folder(bucket: Bucket, prefix: str) -> dict[str, Blob]:
    """The objects under a prefix that is empty or ends in a slash, by relative name."""
    blobs = bucket.list_blobs(prefix=prefix or None, retry=retry(), timeout=TIMEOUT)
    # The console and gcsfuse mark a folder with an empty object.
    return {blob.name.removeprefix(prefix): blob for blob in blobs if not blob.name.endswith("/")}


def with_checksum(blob: Blob) -> Blob:
    """A listing leaves out the crc32c of an object that a customer-managed key encrypts."""
    if blob.crc32c is None:
        with explained(uri_of(blob)):
            try:
                blob.reload(retry=retry(), timeout=TIMEOUT)
            except exceptions.NotFound:
                raise _replaced(blob) from None
    return blob


def retry() -> Retry:
    """Google's own list of passing faults, tried again sooner and given up on sooner."""
    seconds = os.environ.get("MARULA_RETRY_SECONDS") or "60"
    if not re.fullmatch(r"\d+(\.\d+)?", seconds):
        raise UsageError(f"MARULA_RETRY_SECONDS is {seconds!r}; give a number of seconds")
    return DEFAULT_RETRY.with_delay(initial=0.25, maximum=8, multiplier=2).with_timeout(float(seconds))


@contextmanager
def open_stream(
    blob: Blob, start: int = 0, stop: int | None = None, timeout: float | tuple[float, float] = TIMEOUT
) -> Iterator[urllib3.HTTPResponse]:
    """The stored bytes of the listed generation. With `stop`, only those from `start` up to it.

    The client's own download moves 8 kB at a time, so the interpreter would limit parallel streams.
    """
    client, session = _connect(os.environ.get("STORAGE_EMULATOR_HOST"))
    whole = stop is None or (start, stop) == (0, blob.size)
    # Without this, an object that is stored gzipped is unpacked on the way and matches no checksum.
    headers = {"Accept-Encoding": "gzip"}
    if stop is not None and not whole:
        headers["Range"] = f"bytes={start}-{stop - 1}"
    url = f"{client.api_endpoint}/download/storage/v1{blob.path}"
    query = {"alt": "media", "generation": blob.generation, "userProject": blob.user_project}
    with session.get(url, params=query, headers=headers, stream=True, timeout=timeout) as response:
        if response.status_code in (404, 412):
            raise _replaced(blob)
        if not response.ok:
            raise exceptions.from_http_response(response)
        if not whole and response.status_code != 206:
            raise StorageError(f"the server of {uri_of(blob)} ignores Range requests; check your proxy")
        yield response.raw


@contextmanager
def explained(uri: str, role: str = "roles/storage.objectViewer") -> Iterator[None]:
    """Turn the client's errors into ones that name `uri` and the remedy."""
    try:
        yield
    except (exceptions.Forbidden, exceptions.Unauthorized) as error:
        raise StorageError(
            f"access to {uri} was denied ({error.code}: {_reason(error)})\nSign in with `gcloud auth "
            f"application-default login`, or grant the service account {role} on the bucket."
        ) from error
    except exceptions.NotFound as error:
        raise StorageError(f"the bucket of {uri} does not exist; check its name") from error
    except GoogleAuthError as error:
        raise StorageError(
            f"cannot sign in to reach {uri}: {_reason(error)}\n"
            "Run `gcloud auth application-default login`, or check GOOGLE_APPLICATION_CREDENTIALS."
        ) from error
    except (exceptions.RetryError, *_NETWORK_ERRORS) as error:
        cause = error.cause if isinstance(error, exceptions.RetryError) else error
        fault = f"HTTP {cause.code}" if isinstance(cause, exceptions.GoogleAPICallError) else "no connection"
        raise Interrupted(f"cannot reach {uri} ({fault}). Check the network, and try again.") from error
    except exceptions.GoogleAPICallError as error:
        if "requester pays" in _reason(error).lower():
            raise StorageError(
                f"{uri} is in a requester-pays bucket; set {BILLING_VARIABLE} to the project that is to pay"
            ) from error
        raise StorageError(f"{uri}: HTTP {error.code}: {_reason(error)}") from error


def _replaced(blob: Blob) -> StorageError:
    return StorageError(
        f"{uri_of(blob)} was replaced or deleted while it was being read. "
        "Try again when nothing is writing to it."
    )


def _reason(error: Exception) -> str:
    text = str(getattr(error, "message", None) or error.args[0])
    return " ".join(re.sub(r"^[A-Z]+ http\S+: ", "", text).split())[:300]


@functools.cache
def _connect(emulator: str | None) -> tuple[Client, AuthorizedSession]:
    credentials = AnonymousCredentials()
    if not emulator:
        try:
            credentials, _ = google.auth.default(scopes=Client.SCOPE)
        except DefaultCredentialsError:
            # With no credentials at all, public buckets still work.
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                raise
    # A 401 is the bucket's answer to a stranger, and no sign of a token that needs refreshing.
    anonymous = isinstance(credentials, AnonymousCredentials)
    session = AuthorizedSession(credentials, refresh_status_codes=() if anonymous else (401,))
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=2 * STREAMS))
    return Client(project=None, credentials=credentials, _http=session), session
