"""Keeps a folder in a bucket from reading as a mix of two models while `push` replaces one with another."""

import posixpath
from collections.abc import Collection

from ..errors import UsageError
from . import selection
from .progress import abridge
from .shipping import is_read_by_loaders, is_weights_or_index

# An empty object of this name lies in a folder while its files are of two versions. Readers refuse it.
UNFINISHED = ".marula-unfinished"


def model_folders(names: Collection[str]) -> set[str]:
    """The folders that may each be read as a model: those with weights, and a pipeline's own."""
    return {
        posixpath.dirname(name)
        for name in names
        if selection.is_weights(name) or posixpath.basename(name) == selection.PIPELINE_CONFIG
    }


def stale_files(new: Collection[str], old: Collection[str], uri: str) -> list[str]:
    """The old files that would be read with the new ones, or in their place, and the weights they replace.

    Only folders that the new files fill are looked at, so other models under the same prefix are safe.
    """
    models = model_folders(new)
    if not models:
        return []
    folders = {*models, *(posixpath.join(each, "additional_chat_templates") for each in models)}
    folders |= {posixpath.dirname(name) for name in new if is_read_by_loaders(name)}
    stale = []
    for folder in sorted(folders):
        ours, theirs = ([name for name in each if posixpath.dirname(name) == folder] for each in (new, old))
        stale += [name for name in theirs if is_read_by_loaders(name) and name not in ours]
        if folder in models:
            stale += _stale_weights(ours, theirs, uri)
    return sorted(stale)


def _stale_weights(new: list[str], old: list[str], uri: str) -> set[str]:
    def loaded(names: Collection[str]) -> set[str]:
        """Files under their authors' own names, such as kohya LoRAs, are each a model, and never stale."""
        paths = {posixpath.basename(name): name for name in names}
        return {paths[base] for base in selection.choose(paths) if selection.is_standard(base)}

    kinds = {selection.is_adapter(name) for name in new if is_weights_or_index(name)}
    if strangers := sorted(name for name in loaded(old) if selection.is_adapter(name) not in kinds):
        raise UsageError(
            f"{uri} holds {abridge(strangers)}, which would be loaded with the pushed weights. "
            "Choose another place, or delete that with `gcloud storage rm`."
        )
    stale = loaded(old) - set(new)
    while hiding := loaded({*new, *old} - stale) - set(new):
        stale |= hiding
    return stale
