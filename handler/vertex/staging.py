"""Puts a deployment's files in Cloud Storage, from where Vertex AI copies them, and takes them away again."""

import tempfile
from pathlib import Path

from google.api_core.exceptions import Conflict, NotFound

from ..errors import StorageError, UsageError
from ..storage import FolderSource, Source
from ..storage.bucket import TIMEOUT, explained, list_folder, locate, retry
from ..storage.gcs import GcsSource
from ..storage.hub import HubSource
from ..storage.progress import progress
from ..storage.push import push
from .client import EndpointName

_ROLE = "roles/storage.objectUser"


def ensure_bucket(uri: str, endpoint: EndpointName) -> bool:
    """Make the project's staging bucket if it is missing, and say whether it was."""
    bucket, _ = locate(uri)
    with explained(uri, "roles/storage.admin"):
        # Anyone can take a bucket's name and open it to all, so it must be among the project's own.
        own = bucket.client.list_buckets(project=endpoint.project, prefix=bucket.name, retry=retry())
        if any(each.name == bucket.name for each in own):
            return False
        bucket.iam_configuration.uniform_bucket_level_access_enabled = True
        bucket.iam_configuration.public_access_prevention = "enforced"
        try:
            bucket.client.create_bucket(bucket, project=endpoint.project, location=endpoint.region)
        except Conflict:
            raise UsageError(
                f"{uri} belongs to another project; name a bucket of yours with --bucket"
            ) from None
    return True


def stage(parts: dict[str, Source], uri: str) -> None:
    """Files that an earlier run sent are not sent again."""
    for folder, source in parts.items():
        if isinstance(source, GcsSource):
            _copy(source, f"{uri}/{folder}")
            continue
        assert isinstance(source, HubSource | FolderSource)
        root = source.fetch() if isinstance(source, HubSource) else source.root
        # Only the model's own files go: no checkpoints, data or keys that lie beside them.
        with tempfile.TemporaryDirectory() as links:
            for name in source.files:
                Path(links, name).parent.mkdir(parents=True, exist_ok=True)
                Path(links, name).symlink_to(root.absolute() / name)
            push(Path(links), f"{uri}/{folder}", force=True)


def unstage(uri: str) -> None:
    bucket, path = locate(uri)
    with explained(uri, _ROLE):
        try:
            blobs = list_folder(bucket, f"{path}/")
        except NotFound:
            return
        bucket.delete_blobs(list(blobs.values()), on_error=lambda gone: None, retry=retry())


def object_uri(source: GcsSource, name: str) -> str:
    """A source is a folder, or one object."""
    is_object = list(source.files) == [name] and source.uri.endswith(f"/{name}")
    return source.uri if is_object else f"{source.uri.rstrip('/')}/{name}"


def _copy(source: GcsSource, uri: str) -> None:
    """Cloud Storage does the copying, of the generations that were checked."""
    bucket, path = locate(uri)
    with explained(uri, _ROLE), progress(uri, source.size) as advance:
        present = list_folder(bucket, f"{path}/")
        for name in source.files.keys() - present.keys():
            origin, place = locate(object_uri(source, name))
            original = origin.blob(place, generation=source.generations[name])
            token, copied = None, 0
            while True:
                try:
                    token, total, _ = bucket.blob(f"{path}/{name}").rewrite(
                        original, token, retry=retry(), timeout=(TIMEOUT[0], 300)
                    )
                except NotFound:
                    raise StorageError(
                        f"{name} in {source.uri} changed after it was checked; try again"
                    ) from None
                advance(total - copied)
                copied = total
                if token is None:
                    break
