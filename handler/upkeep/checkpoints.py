"""Finds training checkpoints and says what each one holds. It changes nothing, and follows no link."""

import functools
import json
import os
import posixpath
import re
import zipfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from ..errors import MarulaError, ModelError, UsageError
from ..storage import FolderSource, locks, selection
from ..weights.configs import ADAPTER_CONFIG
from ..weights.header import MAX_HEADER_BYTES, read_header
from ..weights.sets import weight_sets
from .references import adapter_bases, folders_being_written, link_targets

SAMPLES, STEPS = "samples_", "checkpoint-"
TRAINER_STATE = "trainer_state.json"
# A checkpoint takes this name for as long as deleting it lasts.
TRASH_PREFIX = ".marula-pruned-"

_NAME = re.compile(rf"({SAMPLES}|{STEPS})([0-9]+)")
_SAMPLES_STATE = re.compile(r"(.*/)?training_state[^/]*\.pt")
_DEEPSPEED_STATE = re.compile(r"global_step\d+/[^/]*_states\.pt|latest|zero_to_fp32\.py")
_FSDP_STATE = re.compile(
    r"(optimizer|pytorch_model_fsdp)_\d+/([^/]*\.distcp|\.metadata)|pytorch_model_fsdp\.bin"
)
_SAVED_WITH_WEIGHTS = re.compile(
    r"((adapter|generation|tokenizer|processor|preprocessor|video_preprocessor)_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|chat_template|normalizer)\.json|chat_template\.jinja"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|(vocab|merges)\.txt|README\.md"
    r"|(modeling|configuration|tokenization)_\w+\.py|training_args\.bin|trainer_state\.json"
)
_TEMPORARY = re.compile(r"(.*/)?\.tmp[^/]*|.*\.(tmp|temp|part|partial|incomplete)")
_OWN_WEIGHTS = ("model.pt", "model.pth", "pytorch_model.pt")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    kind: str
    number: int
    # Sizes by relative name. The rest of `size` is in what Marula does not recognise.
    model: dict[str, int] = field(default_factory=dict)
    state: dict[str, int] = field(default_factory=dict)
    size: int = 0
    has_strangers: bool = False
    # Why it is not complete, and why it must stay whole.
    flaw: str | None = None
    protection: str | None = None
    # Where the trainer's best checkpoint may be, as of this one.
    best: frozenset[Path] = frozenset()
    # When its weights were written.
    saved: float = 0


@dataclass
class Survey:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    # What a killed prune left, with its size.
    trash: dict[Path, int] = field(default_factory=dict)


class _Listed(FolderSource):
    """A folder whose plain files are already known."""

    def __init__(self, root: Path, sizes: dict[str, int]) -> None:
        self.root, self.uri = root, root.name
        self.files = {name: sizes[name] for name in self._select(sizes, everything=False)}


def survey(root: Path) -> Survey:
    """Every checkpoint under `root`, at any depth."""
    if not root.is_dir():
        raise UsageError(f"{root} is no folder")
    # The links and the adapters' configs, which may point to a checkpoint.
    found, pointers = Survey(), list[str]()
    pending = [(str(root.resolve()), False)]
    while pending:
        folder, hidden = pending.pop()
        for entry in _entries(folder):
            if _may_point(entry):
                pointers.append(entry.path)
            elif not entry.is_dir():
                continue
            elif entry.name.startswith(TRASH_PREFIX) and _NAME.fullmatch(entry.name[len(TRASH_PREFIX) :]):
                found.trash[Path(entry.path)] = sum(_contents(entry.path, [])[0].values())
            elif not hidden and (match := _NAME.fullmatch(entry.name)):
                found.checkpoints.append(_examine(Path(entry.path), match[1], int(match[2]), pointers))
            else:
                # A hidden folder, such as a backup, holds no run, but it may hold a link into one.
                pending.append((entry.path, hidden or entry.name.startswith(".")))
    if found.checkpoints:
        found.checkpoints = _protect(found.checkpoints, pointers)
    return found


def _may_point(entry: os.DirEntry) -> bool:
    return entry.is_symlink() or (entry.name == ADAPTER_CONFIG and entry.is_file())


def _entries(folder: str) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as listing:
            return list(listing)
    except (PermissionError, FileNotFoundError):
        return []


def _contents(folder: str, pointers: list[str]) -> tuple[dict[str, int], bool]:
    """The size of each plain file, and whether there is anything else. It adds to `pointers`."""
    sizes, odd, pending = {}, False, [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(os.path.join(folder, prefix)) as listing:
            for entry in listing:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")
                elif entry.is_file(follow_symlinks=False):
                    sizes[prefix + entry.name] = entry.stat().st_size
                else:
                    odd = True
                pointers += [entry.path] if _may_point(entry) else []
    return sizes, odd


def _examine(path: Path, kind: str, number: int, pointers: list[str]) -> Checkpoint:
    sizes: dict[str, int] = {}
    best: frozenset[Path] = frozenset()
    try:
        sizes, odd = _contents(str(path), pointers)
        if kind == STEPS:
            if TRAINER_STATE not in sizes:
                raise ModelError(f"it has no {TRAINER_STATE}")
            best = _best_of(path / TRAINER_STATE, path.parent)
        state = {name: size for name, size in sizes.items() if _is_state(name, kind)}
        _check_written(path, sizes, state)
        model = {name: sizes[name] for name in _model_files(path, sizes, state) if name not in state}
        saved = max(os.stat(f"{path}/{name}").st_mtime for name in model if selection.is_weights(name))
    except (MarulaError, OSError, ValueError, RecursionError, zipfile.BadZipFile) as error:
        flaw = str(error).removesuffix(". Copy it again.").removesuffix(". Copy the model again.")
        return Checkpoint(path, kind, number, size=sum(sizes.values()), flaw=flaw, best=best)
    strangers = odd or len(model) + len(state) < len(sizes)
    return Checkpoint(
        path, kind, number, model, state, sum(sizes.values()), strangers, best=best, saved=saved
    )


@functools.lru_cache(maxsize=256)
def _is_state(name: str, kind: str) -> bool:
    if kind == SAMPLES:
        return bool(_SAMPLES_STATE.fullmatch(name))
    at_top = "/" not in name and selection.TRAINING_STATE.fullmatch(name)
    return bool(at_top or _DEEPSPEED_STATE.fullmatch(name) or _FSDP_STATE.fullmatch(name))


def _best_of(trainer_state: Path, run: Path) -> frozenset[Path]:
    try:
        state = json.loads(trainer_state.read_bytes())
        step, recorded = state.get("best_global_step"), state.get("best_model_checkpoint")
    except (ValueError, AttributeError):
        raise ModelError(f"its {TRAINER_STATE} is cut short or damaged") from None
    best = {run / f"{STEPS}{step}"} if step else set()
    if recorded:
        # The run may have moved since, or have been resumed from a run beside it.
        place = PureWindowsPath(str(recorded))
        best |= {run / place.name, run.parent / place.parent.name / place.name, Path(place.as_posix())}
    return frozenset(best)


def _check_written(path: Path, sizes: Collection[str], state: Collection[str]) -> None:
    if temporary := next(filter(_TEMPORARY.fullmatch, sizes), None):
        raise ModelError(f"{temporary} is still being written")
    for name in state:
        with open(f"{path}/{name}", "rb", buffering=0) as file:
            # torch.save writes a zip file, whose closing record comes last.
            if file.read(4) == b"PK\x03\x04" and not zipfile.is_zipfile(file):
                raise ModelError(f"{name} is cut short")


def _model_files(path: Path, sizes: dict[str, int], state: Collection[str]) -> set[str]:
    """The weights and what is saved with them. Raises ModelError unless the weights are all there."""
    sets = [each for each in weight_sets(_Listed(path, sizes)) if _is_model(each.name)]
    if not sets:
        raise ModelError("its training state may be the only copy of the weights" if state else "no weights")
    weights = {name for each in sets for name in each.files}
    lengths = [_shortest_tensor(path, name, sizes[name]) for name in weights]
    # Under ZeRO-3, a save that did not gather the weights writes empty tensors in their place.
    if None in lengths or (0 in lengths and any(map(_DEEPSPEED_STATE.fullmatch, state))):
        raise ModelError("its weight files are hollow, so its training state may be the only copy")
    folders = {"", *(each.folder for each in sets)}
    return weights | {name for name in sizes if _folder_of_model_file(name) in folders}


@functools.lru_cache(maxsize=256)
def _folder_of_model_file(name: str) -> str | None:
    folder, base = posixpath.split(name)
    return folder if _is_model(name) or _SAVED_WITH_WEIGHTS.fullmatch(base) else None


def _is_model(name: str) -> bool:
    return selection.is_standard(name) or posixpath.basename(name) in _OWN_WEIGHTS


def _shortest_tensor(path: Path, name: str, size: int) -> int | None:
    """In bytes, or None if the file has no tensor. Raises ModelError if it is not at full length."""
    with open(f"{path}/{name}", "rb") as file:
        if name.endswith(".safetensors"):
            start = file.read(8)
            length = int.from_bytes(start, "little")
            head = start + file.read(min(length, size) if length <= MAX_HEADER_BYTES else 0)
            return _shortest_in_header(head, name, size)
        if not zipfile.is_zipfile(file):
            raise ModelError(f"{name} is cut short, or in a format whose length cannot be checked")
        with zipfile.ZipFile(file) as archive:
            return min(
                (each.file_size for each in archive.infolist() if "/data/" in each.filename), default=None
            )


# The checkpoints of a run have the same headers, and parsing one takes far longer than reading it.
@functools.lru_cache(maxsize=256)
def _shortest_in_header(head: bytes, name: str, size: int) -> int | None:
    header = read_header(lambda start, end: head[start:end], name, size)
    return min((tensor.size for tensor in header.tensors), default=None)


def _protect(checkpoints: list[Checkpoint], pointers: list[str]) -> list[Checkpoint]:
    reasons: dict[Path, str] = {}
    for run in {each.path.parent for each in checkpoints}:
        # The Trainer leaves its final state beside the checkpoints.
        if not (run / TRAINER_STATE).is_symlink():
            with suppress(OSError, ModelError, RecursionError):
                reasons |= dict.fromkeys(_best_of(run / TRAINER_STATE, run), "the trainer's best")
    reasons |= link_targets(path for path in pointers if os.path.islink(path))
    configs = [path for path in pointers if os.path.basename(path) == ADAPTER_CONFIG]
    reasons |= adapter_bases(configs, [each.path for each in checkpoints])
    writing = folders_being_written()

    def protect(checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.path in writing:
            return replace(checkpoint, flaw="a process is writing to it")
        reason = reasons.get(checkpoint.path)
        if not (reason or checkpoint.flaw) and locks.in_use(checkpoint.path):
            reason = "Marula is using it"
        return replace(checkpoint, protection=reason) if reason else checkpoint

    return [protect(each) for each in checkpoints]
