"""Names the serving image, and checks it in Artifact Registry before anything waits for it."""

import os
import re
import shlex

from google.auth.transport.requests import AuthorizedSession

from ..errors import UsageError
from ..messages import Json
from .client import (
    API_VARIABLE,
    CONNECT_SECONDS,
    EndpointName,
    api_url,
    credentials_for,
    explained_failures,
)

DEVICE_LABEL, CUDA_LABEL = "marula.device", "marula.cuda"
# The version that the Dockerfile builds for.
DEFAULT_CUDA = "13.0"
# By CUDA's major version: every minor one runs on the driver of the first.
_DRIVERS = {"12": "525.60.13", "13": "580.65.06"}

_IMAGE = re.compile(
    r"(?P<host>[a-z0-9-]+-docker\.pkg\.dev)/(?P<path>[a-z0-9._-]+(?:/[a-z0-9._-]+){2,})"
    r"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


def minimum_driver(cuda: str) -> str:
    return _DRIVERS[cuda.partition(".")[0]]


def suggested_image(endpoint: EndpointName, device: str) -> str:
    return f"{endpoint.region}-docker.pkg.dev/{endpoint.project.replace(':', '/')}/marula/marula:{device}"


def build_command(image: str, device: str) -> str:
    return shlex.join(["scripts/build_image", "--device", device, "--push", image])


def parse_image(image: str, region: str) -> re.Match[str]:
    parts = _IMAGE.fullmatch(image)
    if not parts or parts["host"] != f"{region}-docker.pkg.dev":
        raise UsageError(
            f"Vertex AI cannot use the image {image!r}: it must be in Artifact Registry in the endpoint's "
            f"region, as {region}-docker.pkg.dev/PROJECT/REPOSITORY/NAME:TAG"
        )
    return parts


def pin_image(image: str, region: str, device: str) -> tuple[str, str]:
    """The image by its digest, so that pushing to the same tag again counts as a change, and its CUDA."""
    parts = parse_image(image, region)
    registry = api_url(region) if os.environ.get(API_VARIABLE, "").strip() else f"https://{parts['host']}"
    with explained_failures():
        session = AuthorizedSession(credentials_for(registry))

    def read(path: str) -> tuple[Json, str]:
        with explained_failures():
            reply = session.get(
                f"{registry}/v2/{parts['path']}/{path}",
                headers={"Accept": ", ".join(_MANIFEST_TYPES)},
                timeout=CONNECT_SECONDS,
            )
        if reply.status_code == 404:
            raise UsageError(f"there is no image {image}. Make it with: {build_command(image, device)}")
        if not reply.ok:
            raise UsageError(
                f"cannot read the image {image} (HTTP {reply.status_code}). "
                "Check its name, and that you have roles/artifactregistry.reader"
            )
        return reply.json(), reply.headers.get("Docker-Content-Digest", "")

    manifest, digest = read(f"manifests/{parts['digest'] or parts['tag'] or 'latest'}")
    for each in manifest.get("manifests", ()):
        if each.get("platform", {}).get("architecture") == "amd64":
            manifest = read(f"manifests/{each['digest']}")[0]
    config = read(f"blobs/{manifest['config']['digest']}")[0] if "config" in manifest else {}

    rebuild = build_command(f"{parts['host']}/{parts['path']}:{device}", device)
    labels = config.get("config", {}).get("Labels") or {}
    built_for, cuda = labels.get(DEVICE_LABEL), labels.get(CUDA_LABEL) or DEFAULT_CUDA
    if config.get("architecture") != "amd64":
        raise UsageError(f"{image} is not an x86-64 image, which Vertex AI needs. Make one with: {rebuild}")
    if built_for is None:
        raise UsageError(f"{image} is not a Marula image. Make one with: {rebuild}")
    if device == "cuda" and built_for != "cuda":
        raise UsageError(f"{image} cannot use a GPU. Add --device cpu, or make one that can with: {rebuild}")
    if device == "cuda" and not re.fullmatch(rf"({'|'.join(_DRIVERS)})\.\d+", cuda):
        raise UsageError(
            f"Marula knows no driver for CUDA {cuda}, which {image} has. Make one with: {rebuild}"
        )
    return f"{parts['host']}/{parts['path']}@{digest}" if digest else image, cuda
