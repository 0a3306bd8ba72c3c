"""The checks of `marula verify` for hooks. Answers are compared before `postprocess`."""

from dataclasses import dataclass, field
from pathlib import Path

from ..descriptions import reference_class
from ..errors import MarulaError
from ..messages import Json
from ..runtime.hooks import HOOK_NAMES, Hooks, load_hooks
from ..settings import GARDEN_TASKS, Settings
from ..worker.hooked import postprocessed
from .layout import HOOKS_FILE
from .manifest import Manifest
from .report import Check
from .trial import TrialServer


@dataclass
class HookCheck:
    # The user's own instances, and what `preprocess` makes of them.
    given: list[Json]
    _made: list[Json] = field(default_factory=list)
    _hooks: Hooks = field(default_factory=Hooks)
    _task: str | None = None

    def before(self, folder: Path, manifest: Manifest, settings: Settings) -> Check | None:
        """Load the hooks, if the user vouches for them, and run `preprocess`."""
        self._made, self._task = self.given, manifest.settings.task
        packed = folder / HOOKS_FILE if manifest.settings.hooks else None
        if settings.hooks:
            if packed is None:
                return Check("failed", "hooks", f"the archive lacks the hooks in {settings.hooks}")
            if settings.fetcher().file(settings.hooks).read_bytes() != packed.read_bytes():
                return Check("failed", "hooks", f"the archive's differ from {settings.hooks}")
        elif packed is None:
            return None
        elif not settings.trust_remote_code:
            return Check("unchecked", "hooks", "not run; give --hooks FILE or --trust-remote-code")
        try:
            hooks = load_hooks(settings.model_copy(update={"hooks": str(packed)}))
            made = [hooks.before(each, index) for index, each in enumerate(self.given)]
        except MarulaError as error:
            self._made = []
            return Check("failed", "hooks", str(error))
        self._hooks, self._made = (
            hooks,
            [{"prompt": each} if isinstance(each, str) else each for each in made],
        )
        defined = " and ".join(name for name in HOOK_NAMES if getattr(hooks, name))
        same = f", and are the same as {settings.hooks}" if settings.hooks else ""
        return Check("ok", "hooks", f"they load, define {defined}{same}")

    @property
    def comparable(self) -> list[Json]:
        """`preprocess` may set options that the comparison chooses itself, such as the temperature."""
        task = self._task
        reference = self._hooks and self._made and task and reference_class(GARDEN_TASKS.get(task, task))
        if not reference:
            return self._made
        return [{name: each[name] for name in reference.fields if name in each} for each in self._made]

    def round_trip(self, trial: TrialServer) -> Check | None:
        """Take the user's instances the whole way that a client's go."""
        subject = "hooks on your prompts"
        if not self._hooks:
            return None
        if not self.given:
            return Check(
                "unchecked", subject, "give --prompts FILE.jsonl, with instances as clients send them"
            )
        try:
            predictions = trial.predict(self._made)
            # Model Garden's dialect gives the hook another form of prediction than a trial gets.
            if self._hooks.postprocess and self._task in GARDEN_TASKS:
                return Check("unchecked", subject, f"postprocess is not run for the task {self._task}")
            for index, (prediction, given) in enumerate(zip(predictions, self.given, strict=True)):
                postprocessed(self._hooks, prediction, given, index)
        except MarulaError as error:
            return Check("failed", subject, str(error))
        return Check("ok", subject, f"{len(self.given)} went through the hooks and the model")
