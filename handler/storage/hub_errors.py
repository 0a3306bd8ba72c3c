"""What the Hub's errors mean, and which of them are worth another try."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import constants, errors

from ..errors import StorageError
from .publish import Interrupted
from .uris import parse_hub_id

T = TypeVar("T")

# Seconds before each new try, when the Hub says that it is busy or broken.
PAUSES = (0.5, 2, 8)


class UnknownRevision(StorageError):
    pass


@contextmanager
def explained(uri: str) -> Iterator[None]:
    """Turn the client's errors into ones that name `uri` and the remedy."""
    repo, revision = parse_hub_id(uri)
    try:
        yield
    except errors.GatedRepoError as error:
        raise StorageError(
            f"{repo} is gated. Accept its terms on its Hub page, and set HF_TOKEN to your token."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UnknownRevision(f"{repo} has no revision {revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise StorageError(
            f"{repo} is neither a local folder nor a model on the Hub. "
            "Check the name, or set HF_TOKEN if the model is private."
        ) from error
    except Exception as error:
        # The HTTP library and hf_xet each have errors of their own, which differ between releases.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            remedy = "Try again later." if _will_pass(cause) else "Check the name and HF_TOKEN."
            raise Interrupted(f"the Hub answered {status} for {uri}. {remedy}") from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise
        fault = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else type(cause).__name__
        raise Interrupted(
            f"cannot get {uri} from the Hub ({fault}). Check the network, and try again."
        ) from error


def retried(call: Callable[[], T]) -> T:
    """The library tries again for some requests and statuses only."""
    for pause in PAUSES:
        try:
            return call()
        except errors.HfHubHTTPError as error:
            if not _will_pass(error):
                raise
        time.sleep(pause)
    return call()


def _will_pass(error: errors.HfHubHTTPError) -> bool:
    return error.response.status_code == 429 or error.response.status_code >= 500
