"""What a deployment serves: the checked model and adapters, and where its container finds them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..archive.inspection import facts_of
from ..archive.locating import archive_location
from ..archive.pack import hooks_source
from ..archive.read import archive_settings, open_archive
from ..descriptions import describe
from ..errors import UsageError
from ..messages import Json
from ..models.servable import check_servable
from ..settings import DEFAULT_ADAPTER, Settings, load_settings, variables_of
from ..storage import FolderSource, Source
from ..storage.fingerprint import fingerprint
from ..storage.media_samples import small_input
from ..storage.secrets import refuse_secrets
from ..storage.shipping import shippable
from ..storage.uris import is_gcs, local_path, parse_hub_id
from ..weights.checks import check_source
from ..weights.facts import Facts, read_facts
from ..weights.sources import name_base

# Vertex AI expands this to its own copy of the staged files, which the container needs no account to read.
_ARTIFACTS = "$(AIP_STORAGE_URI)"
_PASSED_SETTINGS = ("task", "precision", "quantization", "trust_remote_code", "max_model_len")


@dataclass(frozen=True)
class Bundle:
    facts: Facts
    task: str
    precision: str
    quantization: str | None
    adapter_bytes: int
    # For `marula serve` in the container.
    arguments: list[str]
    variables: dict[str, str]
    # The files to stage, by their folder, and a hash of the base's. An adapter's folder is named by its own.
    parts: dict[str, Source]
    base_fingerprint: str
    test_instance: Json
    has_hooks: bool = False


def read_bundle(settings: Settings, stage_public: bool = False, include: Sequence[str] = ()) -> Bundle:
    """Check all that can be checked without loading the model. A model's weights are not downloaded."""
    unpacked = None
    if uri := archive_location(settings):
        settings = settings.model_copy(update={"model": uri})
        served, facts = facts_of(settings)
        inside = all(
            each.startswith(f"{uri}/") for each in (str(served.model), *served.named_adapters.values())
        )
        if inside and include:
            raise UsageError(f"all of {uri} is deployed; give --include to `marula pack`")
        if is_gcs(uri) and inside:
            # It is copied from bucket to bucket. Any other archive is unpacked, which starts sooner.
            parts = {"archive": settings.fetcher().source(uri)}
            location = f"{_ARTIFACTS}/archive/{uri.rpartition('/')[2].replace('$', '$$')}"
            arguments = [location, *_stage_hooks(settings, parts)]
            return _bundle(served, facts, served.task_name or str(facts.task), arguments, parts)
        chosen = settings.model_dump(exclude_defaults=True, exclude={"model"})
        unpacked = open_archive(uri, settings.fetcher())
        settings = load_settings(chosen, archive_settings(unpacked), environ={})
    return _read_folders(name_base(settings), stage_public, include, unpacked)


def origins_of(settings: Settings) -> list[str]:
    """Where the model and the adapters come from, whatever their version or spelling."""

    def origin(uri: str) -> str:
        if path := local_path(uri):
            return os.path.abspath(path)
        return uri.rstrip("/") if is_gcs(uri) else parse_hub_id(uri)[0]

    return [origin(str(settings.model)), *sorted(map(origin, settings.named_adapters.values()))]


def _read_folders(
    settings: Settings, stage_public: bool, include: Sequence[str], unpacked: Path | None
) -> Bundle:
    from ..tasks.rehearsal import rehearse

    fetcher, adapters = settings.fetcher(), settings.named_adapters
    sources = {uri: fetcher.source(uri) for uri in dict.fromkeys([str(settings.model), *adapters.values()])}
    for source in sources.values():
        check_source(source)
    model = sources[str(settings.model)]
    named = {name: sources[uri] for name, uri in adapters.items()}
    task = check_servable(settings, model, named).name
    facts = read_facts(model, named.get(DEFAULT_ADAPTER))
    test_options = rehearse(settings, task, model, named)

    shipped = shippable(sources, include)
    for uri, source in sources.items():
        if unpacked and isinstance(source, FolderSource) and source.root.is_relative_to(unpacked.absolute()):
            # What an archive holds was chosen when it was packed.
            shipped |= shippable({uri: source}, ["*"])
    parts: dict[str, Source] = {}
    locations: dict[str, str] = {}
    for uri, source in shipped.items():
        if not (stage_public or source.included) and _is_public(source):
            locations[uri] = source.pinned_uri
            continue
        refuse_secrets(source)
        folder = "model" if uri == settings.model else f"adapters/{fingerprint(source)[:16]}"
        parts[folder], locations[uri] = source, f"{_ARTIFACTS}/{folder}"
    arguments = [locations[str(settings.model)]]
    arguments += [f"--adapter={name}={locations[uri]}" for name, uri in sorted(adapters.items())]
    arguments += _stage_hooks(settings, parts)
    adapter_bytes = sum(source.size for source in sources.values() if source is not model)
    return _bundle(settings, facts, task, arguments, parts, adapter_bytes, test_options)


def _stage_hooks(settings: Settings, parts: dict[str, Source]) -> list[str]:
    """Add the hooks to `parts`, and return the argument that names them there."""
    if not settings.hooks:
        return []
    source = hooks_source(settings)
    folder, (name,) = f"hooks/{fingerprint(source)[:16]}", source.files
    parts[folder] = source
    return [f"--hooks={_ARTIFACTS}/{folder}/{name.replace('$', '$$')}"]


def _bundle(
    settings: Settings,
    facts: Facts,
    task: str,
    arguments: list[str],
    parts: dict[str, Source],
    adapter_bytes: int = 0,
    test_options: Json | None = None,
) -> Bundle:
    passed = settings.model_dump(include=set(_PASSED_SETTINGS), exclude_defaults=True)
    if any(source.included for source in parts.values()):
        passed["fetch_all"] = True
    base = parts.get("model") or parts.get("archive")
    return Bundle(
        facts=facts,
        task=task,
        precision=settings.precision,
        quantization=settings.quantization,
        adapter_bytes=adapter_bytes,
        arguments=arguments,
        variables={variables_of(name)[-1]: str(value).lower() for name, value in passed.items()},
        parts=parts,
        base_fingerprint=fingerprint(base) if base else "0" * 64,
        test_instance=(small_input(media) if (media := describe(task).media) else {"prompt": "Hello"})
        | describe(task).quick_options
        | (test_options or {}),
        has_hooks=bool(settings.hooks),
    )


def _is_public(source: Source) -> bool:
    """Whether a container can download it from the Hub with no token."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    from ..storage.hub import HubSource

    # A mirror may have models that the Hub itself has not.
    if not isinstance(source, HubSource) or os.environ.get("HF_ENDPOINT"):
        return False
    largest = max(source.files, key=source.files.__getitem__)
    try:
        get_hf_file_metadata(hf_hub_url(source.repo, largest, revision=source.commit), token=False)
    except Exception:
        # Whatever the cause, staging it works.
        return False
    return True
