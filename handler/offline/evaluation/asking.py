"""Puts the examples' instances to one candidate."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ...errors import BadRequest
from ...messages import Json, Request, without_lazy
from ...runtime import Runtime

# Memory does not grow with the file, and these prompts are still cached when their greedy answers start.
_WINDOW = 256
_Item = TypeVar("_Item")

# Takes an example's index and the start of its answer.
Settled = Callable[[int, str], bool]


def windows(items: list[_Item]) -> Iterator[list[_Item]]:
    return (items[at : at + _WINDOW] for at in range(0, len(items), _WINDOW))


@dataclass(frozen=True)
class Asker:
    runtime: Runtime
    # The candidate, as a request names it.
    adapter: str

    def ask(self, instances: dict[int, Json], settled: Settled | None = None) -> Iterator[tuple[int, Json]]:
        """Each example's index with its result, in order. An answer is cut short once it is `settled`.

        A BadRequest has the index of its example.
        """
        for window in windows(list(instances.items())):
            try:
                for index, instance in window:
                    self._submit(index, instance, stream=settled is not None)
                results = dict(self._results(settled))
            finally:
                for index, _ in window:
                    self.runtime.abort(str(index))
            yield from ((index, without_lazy(results[index])) for index, _ in window)

    def _submit(self, index: int, instance: Json, stream: bool) -> None:
        try:
            self.runtime.submit(Request(str(index), [instance | {"adapter": self.adapter}], stream))
        except BadRequest as error:
            raise BadRequest(error.reason, error.field, index) from None

    def _results(self, settled: Settled | None) -> Iterator[tuple[int, Json]]:
        texts: dict[int, str] = defaultdict(str)
        while self.runtime.busy:
            for event in self.runtime.step():
                index = int(event.request_id)
                if isinstance(error := event.error, BadRequest):
                    raise BadRequest(error.reason, error.field, index)
                if error:
                    raise error
                if event.result is not None:
                    yield index, event.result
                elif settled and event.delta:
                    texts[index] += event.delta["text"]
                    if settled(index, texts[index]):
                        self.runtime.abort(event.request_id)
                        yield index, {"text": texts[index]}
