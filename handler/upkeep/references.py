"""What else depends on a checkpoint: a link, an adapter that names it as its base, or a writing process."""

import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import psutil


def link_targets(links: Iterable[str]) -> dict[Path, str]:
    """Each folder that a link points to or into, with the reason to keep it."""
    reasons: dict[Path, str] = {}
    for link in links:
        with suppress(OSError):
            target = Path(link).parent / os.readlink(link)
            # The target may be a link in turn, which lies in a checkpoint and leads out of it.
            for place in (Path(os.path.realpath(target)), Path(os.path.realpath(target.parent), target.name)):
                reasons |= dict.fromkeys((place, *place.parents), f"the link {Path(link).name} points to it")
    return reasons


def adapter_bases(configs: Iterable[str], checkpoints: Collection[Path]) -> dict[Path, str]:
    """The checkpoints that an adapter_config.json names as its base, with the reason to keep each."""
    adapters = {}
    for config in sorted(configs):
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            if base := json.loads(Path(config).read_bytes()).get("base_model_name_or_path"):
                adapters[str(base)] = Path(config).parent.name
    reasons = {}
    for base, adapter in adapters.items():
        written = [part for part in PureWindowsPath(base).parts if part != ".."]
        real = Path(os.path.realpath(os.path.expanduser(base.replace("\0", ""))))
        for path in checkpoints:
            # The path may be relative to any folder, and the runs may have moved: its end must do.
            ends = [written[max(at - 1, 0) : at + 1] for at, part in enumerate(written) if part == path.name]
            if real.is_relative_to(path) or any(list(path.parts[-len(end) :]) == end for end in ends):
                reasons[path] = f"the base of the adapter {adapter}"
    return reasons


def folders_being_written() -> set[Path]:
    """Those in which this machine's processes have a file open for writing, as far as they can be seen."""
    processes = psutil.process_iter(["open_files"])
    files = (file for process in processes for file in process.info["open_files"] or ())
    # Only Linux tells the mode.
    return {
        folder for file in files if getattr(file, "mode", "w") != "r" for folder in Path(file.path).parents
    }
