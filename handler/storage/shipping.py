"""Which of a model's files leave the machine: those that a loader reads, its licence and its card.

Every command that packs, uploads or copies a model asks here. Any other file goes only if the user names it.
"""

import fnmatch
import json
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ..errors import UsageError
from . import selection
from .source import Source

S = TypeVar("S", bound=Source)

_CONFIG = re.compile(
    r"((adapter|generation|(audio_)?tokenizer|(video_)?(pre)?processor|scheduler|router|sentence_[\w-]+"
    r"|(hf_)?quant|quantize|quantization)_)?config\.json"
    r"|((modular_)?model_index|modules|config_sentence_transformers|speaker_embeddings_path)\.json"
)
_TOKENIZER = re.compile(
    r"(tokenizer(\.[\d.]+)?|tekken|special_tokens_map|added_tokens|vocab(-src|-tgt)?|(entity|target)_vocab"
    r"|byte_maps|emoji|normalizer|word_(pronunciation|shape))\.json|(vocab|merges|dict)\.txt|bpe\.codes"
    r"|(tokenizer|tiktoken|spiece|spm(_char)?|sentencepiece(\.bpe)?)\.model(\.v\w+)?"
    r"|.+\.(spm|tiktoken|tokenizer)"
)
_CHAT_TEMPLATE = re.compile(r"(.*/)?(chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja)")
_LICENCE_OR_CARD = re.compile(
    r"((model[-_])?licen[cs]e([-_][\w-]+(\.\d+)?)?|notice|copying|use_policy|readme)(\.(md|txt))?",
    re.IGNORECASE,
)
_CUSTOM_GENERATE = ("custom_generate/generate.py", "custom_generate/requirements.txt")
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from +(\.+)([\w.]*) +import +(\([^)]*|.*)|import +(\.)(\w+))", re.M)
_QUOTED_FILE = re.compile(r"""["']([\w./-]+\.\w+)["']""")


def is_read_by_loaders(name: str) -> bool:
    """Whether it is a config, a tokenizer's file or a chat template, at any depth."""
    base = posixpath.basename(name)
    return bool(_CONFIG.fullmatch(base) or _TOKENIZER.fullmatch(base) or _CHAT_TEMPLATE.fullmatch(name))


def is_weights_or_index(name: str) -> bool:
    return selection.is_weights(name) or selection.is_index(name)


def shippable(sources: Mapping[str, S], include: Sequence[str] = ()) -> dict[str, S]:
    """Each source with only the files that may be shipped, and those that a pattern of `include` matches."""
    shipped, unused = {}, set(include)
    for key, source in sources.items():
        own = model_files(source)
        present = source.all_names() if include else []
        matches = {pattern: {name for name in present if _matches(name, pattern)} for pattern in include}
        unused -= {pattern for pattern, names in matches.items() if names}
        shipped[key] = source.only(own.union(*matches.values()))
        shipped[key].included = frozenset(shipped[key].files.keys() - own)
    if unused:
        places = " or ".join(dict.fromkeys(source.uri for source in sources.values())) or "a MODEL"
        raise UsageError(f"--include {min(unused)!r} matches no file of {places}")
    return shipped


def model_files(source: Source) -> set[str]:
    """The allow-list. It chooses among the source's `files`, which hold one set of weights already."""
    if len(source.files) == 1 and source.uri.endswith(next(iter(source.files))):
        return set(source.files)
    chosen = set(filter(is_read_by_loaders, source.files)) | _weights(source)
    homes = {"", *(posixpath.dirname(name) for name in chosen if is_weights_or_index(name))}
    for name in source.files:
        folder, base = posixpath.split(name)
        if folder in homes and _LICENCE_OR_CARD.fullmatch(base):
            chosen.add(name)
    if any(name.endswith(".py") for name in source.files):
        chosen |= _remote_code(
            source, [name for name in chosen if _CONFIG.fullmatch(posixpath.basename(name))]
        )
    return chosen


def _matches(name: str, pattern: str) -> bool:
    """A pattern names files, or a folder with all that is in it."""
    pattern = posixpath.normpath(pattern)
    return name == pattern or any(fnmatch.fnmatchcase(name, each) for each in (pattern, f"{pattern}/*"))


def _weights(source: Source) -> set[str]:
    """A tensor file in a folder of its own may be saved predictions or latents, which no loader reads."""
    names = set(filter(is_weights_or_index, source.files))
    parts = _json(source, selection.PIPELINE_CONFIG) if selection.PIPELINE_CONFIG in source.files else None
    alone = not any("/" not in name for name in names)

    def is_read(name: str) -> bool:
        folder = posixpath.dirname(name)
        if isinstance(parts, dict) and parts:
            return folder.partition("/")[0] in parts
        configured = any(f"{folder}/{config}" in source.files for config in selection.MODEL_CONFIGS)
        return not folder or configured or selection.is_standard(name) or (alone and ".safetensors" in name)

    return set(filter(is_read, names))


def _remote_code(source: Source, configs: Collection[str]) -> set[str]:
    """The modules that the configs name, those that they import, and the files that they name."""
    pending = [*_CUSTOM_GENERATE]
    for name in configs:
        folder = posixpath.dirname(name)
        pending += [posixpath.join(folder, f"{module}.py") for module in _named_modules(_json(source, name))]
    found = set()
    while pending:
        name = posixpath.normpath(pending.pop())
        if name in source.files and name not in found:
            found.add(name)
            if name.endswith(".py"):
                needed = _needed_by(source.read(name).decode(errors="replace"))
                pending += [posixpath.join(posixpath.dirname(name), each) for each in needed]
    return found


def _named_modules(config: Any) -> Iterator[str]:
    """As transformers, sentence-transformers and diffusers each name a model's own classes."""
    if isinstance(config, list):
        classes = [module.get("type") for module in config if isinstance(module, dict)]
    elif isinstance(config, dict):
        classes = [config.get("auto_map"), config.get("custom_pipelines")]
        for part, value in config.items():
            if isinstance(value, list) and len(value) == 2 and isinstance(value[0], str):
                yield value[0] if part == "_class_name" else f"{part}/{value[0]}"
            elif isinstance(value, dict):
                classes.append(value.get("auto_map"))
    else:
        return
    for dotted in re.findall(r'([\w./-]+)\.\w+"', json.dumps(classes)):
        # `org/name--module` is code from the Hub, of which saving leaves a copy here.
        yield dotted.rpartition("--")[2].replace(".", "/")


def _needed_by(code: str) -> Iterator[str]:
    for dots, module, names, other_dots, other_module in _RELATIVE_IMPORT.findall(code):
        path = "../" * (len(dots or other_dots) - 1) + (module or other_module).replace(".", "/")
        yield f"{path}.py"
        for name in ("__init__", *re.findall(r"\w+", names)):
            yield posixpath.join(path, f"{name}.py")
    # Such as a tokenizer's vocabulary. A script that the code only mentions is not part of it.
    yield from (name for name in _QUOTED_FILE.findall(code) if not name.endswith(".py"))


def _json(source: Source, name: str) -> Any:
    """A damaged config names nothing. The checks of the model say what is wrong with it."""
    try:
        return json.loads(source.read(name))
    except (ValueError, RecursionError):
        return None
