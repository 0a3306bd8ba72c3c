"""The check of `marula verify` for hooks. Answers are compared without them."""

from pathlib import Path

from ..descriptions import reference_class
from ..errors import MarulaError
from ..messages import Json
from ..runtime.hooks import HOOK_NAMES, load_hooks
from ..settings import GARDEN_TASKS, Settings
from .layout import HOOKS_FILE
from .manifest import Manifest
from .report import Check


def check_hooks(
    folder: Path, manifest: Manifest, settings: Settings, instances: list[Json]
) -> tuple[Check | None, list[Json]]:
    """Also gives what `preprocess` makes of `instances`. The hooks run only if the user vouches for them."""
    packed = folder / HOOKS_FILE if manifest.settings.hooks else None
    if settings.hooks:
        if packed is None:
            return Check("failed", "hooks", f"the archive lacks the hooks in {settings.hooks}"), instances
        if settings.fetcher().file(settings.hooks).read_bytes() != packed.read_bytes():
            return Check("failed", "hooks", f"the archive's differ from {settings.hooks}"), instances
    elif packed is None:
        return None, instances
    elif not settings.trust_remote_code:
        return Check("unchecked", "hooks", "not run; give --hooks FILE or --trust-remote-code"), instances
    try:
        hooks = load_hooks(settings.model_copy(update={"hooks": str(packed)}))
        made = [hooks.before(each, index) for index, each in enumerate(instances)]
    except MarulaError as error:
        return Check("failed", "hooks", str(error)), []
    defined = " and ".join(name for name in HOOK_NAMES if getattr(hooks, name))
    same = f", and are the same as {settings.hooks}" if settings.hooks else ""
    instances = [{"prompt": each} if isinstance(each, str) else each for each in made]
    task = manifest.settings.task
    if instances and task and (reference := reference_class(GARDEN_TASKS.get(task, task))):
        # `preprocess` may set options that verify chooses itself, such as the temperature.
        instances = [{name: each[name] for name in reference.fields if name in each} for each in instances]
    return Check("ok", "hooks", f"they load, define {defined}{same}"), instances
