"""Puts a deployment's files in Cloud Storage, from where Vertex AI copies them, and takes them away again."""

from collections.abc import Mapping

from google.api_core.exceptions import Conflict, NotFound
from google.cloud.storage import Blob

from ..errors import StorageError, UsageError
from ..storage import FolderSource, Source
from ..storage.bucket import TIMEOUT, explained, list_folder, locate, retry, uri_of
from ..storage.gcs import GcsSource
from ..storage.hub import HubSource
from ..storage.progress import progress
from ..storage.push import WRITER_ROLE, upload_folder
from .client import EndpointName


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


def is_empty(uri: str) -> bool:
    bucket, path = locate(uri)
    with explained(uri, WRITER_ROLE):
        return not list_folder(bucket, f"{path}/")


def stage(parts: dict[str, Source], uri: str) -> None:
    """No file is sent again that an earlier run sent, for this endpoint or for another of the region."""
    bucket, path = locate(uri)
    region, _, digest = path.rsplit("/", 2)
    with explained(uri, WRITER_ROLE):
        staged = list_folder(bucket, f"{region}/")
    present = {blob.name for blob in staged.values()}
    # Below an endpoint's folder, a name stands for its content.
    twins = {name.partition("/")[2]: blob for name, blob in staged.items()}
    for folder, source in parts.items():
        missing = [name for name in source.files if f"{path}/{folder}/{name}" not in present]
        if isinstance(source, GcsSource):
            _copy({name: source.blob(name) for name in missing}, f"{uri}/{folder}")
            continue
        copies = {name: twin for name in missing if (twin := twins.get(f"{digest}/{folder}/{name}"))}
        _copy(copies, f"{uri}/{folder}")
        if isinstance(source, FolderSource):
            upload_folder(source, f"{uri}/{folder}", force=True)
        elif len(copies) < len(missing):
            assert isinstance(source, HubSource)
            upload_folder(FolderSource(source.fetch()).only(source.files), f"{uri}/{folder}", force=True)


def unstage(uri: str) -> None:
    bucket, path = locate(uri)
    with explained(uri, WRITER_ROLE):
        try:
            blobs = list_folder(bucket, f"{path}/")
        except NotFound:
            return
        bucket.delete_blobs(list(blobs.values()), on_error=lambda gone: None, retry=retry())


def object_uri(source: GcsSource, name: str) -> str:
    """A source is a folder, or one object."""
    is_object = list(source.files) == [name] and source.uri.endswith(f"/{name}")
    return source.uri if is_object else f"{source.uri.rstrip('/')}/{name}"


def _copy(originals: Mapping[str, Blob], uri: str) -> None:
    """Cloud Storage does the copying, of the generations that were listed."""
    bucket, path = locate(uri)
    with explained(uri, WRITER_ROLE), progress(uri, sum(blob.size for blob in originals.values())) as advance:
        for name, original in originals.items():
            token, copied = None, 0
            while True:
                try:
                    token, total, _ = bucket.blob(f"{path}/{name}").rewrite(
                        original, token, retry=retry(), timeout=(TIMEOUT[0], 300)
                    )
                except NotFound:
                    raise StorageError(
                        f"{uri_of(original)} changed after it was checked; try again"
                    ) from None
                advance(total - copied)
                copied = total
                if token is None:
                    break
