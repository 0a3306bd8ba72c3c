"""A user's own code before and after the model: `preprocess` and `postprocess`."""

import copy
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ..errors import MarulaError, UsageError
from ..failures import explain
from ..settings import Settings

HOOK_NAMES = ("preprocess", "postprocess")
_MODULE = "marula_hooks"


@dataclass(frozen=True)
class Hooks:
    preprocess: Callable[[Any], Any] | None = None
    postprocess: Callable[[Any, Any], Any] | None = None

    def __bool__(self) -> bool:
        return bool(self.preprocess or self.postprocess)

    def before(self, given: Any, index: int) -> Any:
        """The task's instance for what a client sent, which stays as it is for `after`."""
        if self.preprocess is None:
            return given
        instance = _call(self.preprocess, "preprocess", index, copy.deepcopy(given))
        if not isinstance(instance, str | dict):
            raise MarulaError(f"the hook preprocess gave a {type(instance).__name__}, not a dict or a string")
        return instance

    def after(self, prediction: Any, given: Any, index: int) -> Any:
        if self.postprocess is None:
            return prediction
        return _call(self.postprocess, "postprocess", index, prediction, given)


def _call(hook: Callable[..., Any], name: str, index: int, *arguments: Any) -> Any:
    try:
        return hook(*arguments)
    except SystemExit:
        raise MarulaError(f"the hook {name} tried to exit") from None
    except Exception as error:
        raise explain(error, f"running the hook {name}", index) from None


def load_hooks(settings: Settings) -> Hooks:
    """Run the file that `settings` name, if any."""
    if settings.hooks is None:
        return Hooks()
    path = settings.fetcher().file(settings.hooks)
    # Not by import, which would write a cache into an unpacked archive.
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error!s:.400}"
        raise UsageError(f"the hooks in {settings.hooks} cannot be loaded: {cause}") from error
    hooks = checked_hooks({name: getattr(module, name, None) for name in HOOK_NAMES}, settings.hooks)
    if not hooks:
        raise UsageError(f"{settings.hooks} defines neither preprocess nor postprocess")
    return hooks


def checked_hooks(found: dict[str, Any], place: str) -> Hooks:
    """A `postprocess` with one parameter, as TorchServe's has, gets the prediction alone."""
    preprocess, postprocess = found.get("preprocess"), found.get("postprocess")
    if preprocess is not None and not _takes(preprocess, 1):
        raise UsageError(f"the hook in {place} must be a plain function: def preprocess(instance)")
    if postprocess is None or _takes(postprocess, 2):
        return Hooks(preprocess, postprocess)
    if _takes(postprocess, 1):
        return Hooks(preprocess, lambda prediction, _: postprocess(prediction))
    raise UsageError(f"the hook in {place} must be a plain function: def postprocess(prediction, instance)")


def _takes(hook: Any, count: int) -> bool:
    try:
        inspect.signature(hook).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return not inspect.iscoroutinefunction(hook)
