"""Hooks around the wire formats that have `instances` and `predictions`."""

import copy
import json
import threading
from collections.abc import Iterator
from typing import Any

from ..errors import BadRequest, MarulaError
from ..messages import Json
from ..protocols.base import DONE, Codec
from ..protocols.body import check_reply_size, write_body
from ..protocols.openai_instances import ChatInstances
from ..runtime.hooks import Hooks


def preprocessed(hooks: Hooks, given: list[Any], dropped: threading.Event) -> list[Any]:
    return [hooks.before(each, index) for index, each in enumerate(given) if not dropped.is_set()]


def postprocessed(hooks: Hooks, prediction: Any, given: Any, index: int) -> bytes:
    """The hook's value as JSON. It gets plain JSON, just as a client would, and its own copy of `given`."""
    made = hooks.after(json.loads(write_body(prediction)), copy.deepcopy(given), index)
    try:
        return write_body(made)
    except (TypeError, ValueError, RecursionError):
        raise MarulaError("the hook postprocess gave a value that is not JSON") from None


class Postprocessed(Codec):
    """A stream has no deltas, which would pass by the hook. Its predictions come at its end."""

    def __init__(self, codec: Codec, hooks: Hooks, given: list[Any], dropped: threading.Event) -> None:
        if codec.stream and isinstance(codec, ChatInstances):
            raise BadRequest("this server has a postprocess hook, so it cannot stream a chat here", "stream")
        self.instances, self.stream = codec.instances, codec.stream
        self._codec, self._hooks, self._given, self._dropped = codec, hooks, given, dropped

    def reply(self, results: list[Json]) -> Json:
        predictions, size = [], 0
        for index, prediction in enumerate(self._codec.reply(results)["predictions"]):
            if self._dropped.is_set():
                break
            written = postprocessed(self._hooks, prediction, self._given[index], index)
            check_reply_size(size := size + len(written))
            predictions.append(json.loads(written))
        return {"predictions": predictions}

    def last_chunks(self, results: list[Json]) -> Iterator[Json | str]:
        for index, prediction in enumerate(self.reply(results)["predictions"]):
            yield {"index": index, "prediction": prediction}
        yield DONE

    def explain(self, error: MarulaError) -> MarulaError:
        return self._codec.explain(error)
