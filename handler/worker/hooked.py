"""Hooks around the wire formats that have `instances` and `predictions`."""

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
            # The hook gets plain JSON, just as a client would.
            predictions.append(
                self._hooks.after(json.loads(write_body(prediction)), self._given[index], index)
            )
            try:
                size += len(write_body(predictions[-1]))
            except (TypeError, ValueError):
                raise MarulaError("the hook postprocess gave a value that is not JSON") from None
            check_reply_size(size)
        return {"predictions": predictions}

    def last_chunks(self, results: list[Json]) -> Iterator[Json | str]:
        for index, prediction in enumerate(self.reply(results)["predictions"]):
            yield {"index": index, "prediction": prediction}
        yield DONE

    def explain(self, error: MarulaError) -> MarulaError:
        return self._codec.explain(error)
