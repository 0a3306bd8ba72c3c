"""Calls a Vertex AI endpoint. It needs google-auth alone, so it starts without the SDK's slow import."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import google.auth
import requests
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import AuthorizedSession
from urllib3.connection import HTTPConnection

from ..errors import MarulaError, UsageError
from ..messages import Json

API_VARIABLE = "MARULA_VERTEX_API"
# The longest that a dedicated endpoint lets a request run.
REQUEST_SECONDS = 3600
CONNECT_SECONDS = 30
KEEP_ALIVE_SECONDS = 60
_SOCKET_OPTIONS = [
    *HTTPConnection.default_socket_options,
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), KEEP_ALIVE_SECONDS)
        # macOS calls the first of these by the second name.
        for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
        if hasattr(socket, name)
    ),
]

_PROJECT = re.compile(r"[a-z0-9][a-z0-9.:-]*")
_REGION = re.compile(r"[a-z]+-[a-z]+[0-9]+")
_ENDPOINT_ID = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?|[1-9][0-9]*")
_ENDPOINT_PATH = re.compile(r"projects/([^/]+)/locations/([^/]+)/endpoints/([^/]+)")


@dataclass(frozen=True)
class EndpointName:
    project: str
    region: str
    id: str

    def __post_init__(self) -> None:
        if not _PROJECT.fullmatch(self.project):
            raise UsageError(f"{self.project!r} is not a project's id or number; see `gcloud projects list`")
        if not _REGION.fullmatch(self.region):
            raise UsageError(f"{self.region!r} is not a region; one looks like us-central1")
        if not _ENDPOINT_ID.fullmatch(self.id):
            raise UsageError(
                f"{self.id!r} cannot name an endpoint: use up to 63 small letters, digits and dashes, "
                "with a letter first and no dash last"
            )

    @classmethod
    def parse(cls, endpoint: str, project: str | None = None, region: str | None = None) -> "EndpointName":
        """From a full resource name, or from an id with its project and region."""
        if path := _ENDPOINT_PATH.fullmatch(endpoint.strip()):
            if region and region.strip().lower() != path[2]:
                raise UsageError(f"the endpoint is in {path[2]}, which contradicts --region {region}")
            return cls(*path.groups())
        if not (project and region):
            raise UsageError(
                "give --project and --region, or the endpoint's full name: "
                "projects/PROJECT/locations/REGION/endpoints/ID"
            )
        return cls(project.strip().lower(), region.strip().lower(), endpoint.strip())

    @property
    def location(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    def __str__(self) -> str:
        return f"{self.location}/endpoints/{self.id}"


def api_url(region: str) -> str:
    url = os.environ.get(API_VARIABLE, "").strip() or f"https://{region}-aiplatform.googleapis.com"
    if not url.startswith(("https://", "http://")):
        raise UsageError(f"{API_VARIABLE} must start with https:// or http://")
    return url.rstrip("/")


def credentials_for(url: str) -> Any:
    """The user's default credentials. Plain HTTP gets none, so that no token travels in the clear."""
    if url.startswith("http://"):
        return AnonymousCredentials()
    return google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])[0]


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except GoogleAuthError as error:
        cause = str(error.args[0] if error.args else error).split(". ")[0].rstrip(".")
        raise UsageError(
            f"Google Cloud sign-in failed: {cause}. Run: gcloud auth application-default login"
        ) from error
    except requests.RequestException as error:
        host = urlsplit(error.request.url).netloc if error.request else "Vertex AI"
        raise MarulaError(f"no answer from {host!s} ({type(error).__name__}); check the network") from error


class _KeepAlive(requests.adapters.HTTPAdapter):
    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **options, socket_options=_SOCKET_OPTIONS)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        return super().proxy_manager_for(proxy, **options, socket_options=_SOCKET_OPTIONS)


def kept_alive(session: requests.Session) -> requests.Session:
    """Firewalls and NAT drop a connection that stays silent while a long answer is computed."""
    for scheme in ("http://", "https://"):
        session.mount(scheme, _KeepAlive())
    return session


class EndpointClient:
    """Sends bodies to an endpoint unchanged. The plain predict method would turn integers into floats."""

    def __init__(self, name: EndpointName) -> None:
        api = api_url(name.region)
        with explained_failures():
            self._session = kept_alive(AuthorizedSession(credentials_for(api)))
            found = self._session.get(f"{api}/v1/{name}", timeout=CONNECT_SECONDS)
        if not found.ok:
            raise MarulaError(f"cannot read {name}: {failure_of(found)}")
        endpoint = found.json()
        self.dedicated = bool(endpoint.get("dedicatedEndpointEnabled"))
        if not endpoint.get("deployedModels"):
            raise MarulaError(f"{name} has no deployed model; `marula deploy` adds one")
        if self.dedicated:
            # The API's reference shows this field with a scheme, and its SDK expects it without.
            host = endpoint.get("dedicatedEndpointDns", "").removeprefix("https://")
            api = f"{urlsplit(api).scheme}://{host}"
        self.url = f"{api}/v1/{endpoint['name']}"

    def post(self, body: Json, stream: bool = False) -> requests.Response:
        """The container's reply, whatever its status."""
        if stream and not self.dedicated:
            raise UsageError("only a dedicated endpoint can stream, and this one is shared")
        with explained_failures():
            response: requests.Response = self._session.post(
                f"{self.url}:{'streamRawPredict' if stream else 'rawPredict'}",
                json=body,
                stream=stream,
                timeout=(CONNECT_SECONDS, REQUEST_SECONDS),
            )
        return response


def failure_of(response: requests.Response) -> str:
    """The status and message of a failed reply, from Google's front end or from the container."""
    try:
        message = response.json()["error"]
        message = message["message"] if isinstance(message, dict) else message
    except (ValueError, LookupError, TypeError):
        message = response.text[:300]
    return f"HTTP {response.status_code}: {' '.join(str(message).split())}"


def call_endpoint(
    endpoint: str, body: Json, *, project: str | None = None, region: str | None = None, stream: bool = False
) -> requests.Response:
    """Send a predict body to an endpoint, and return its successful reply."""
    response = EndpointClient(EndpointName.parse(endpoint, project, region)).post(body, stream)
    if not response.ok:
        raise MarulaError(f"the endpoint answered {failure_of(response)}")
    return response
