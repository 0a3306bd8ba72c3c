"""Requests that suit the task which a server has."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..descriptions import describe
from ..messages import Json, without_nulls
from ..storage.media_samples import usual_input
from .prose import passage

_USUAL_WORDS: dict[str | None, int] = {"label": 40, "embedding": 40, "entities": 40, "image": 12}


@dataclass
class Traffic:
    task: str
    max_tokens: int = 64
    # Without `prompts`, every request gets new text, so that no cache helps by accident.
    prompts: Sequence[str] = ()
    words: int | None = None
    adapters: Sequence[str] = ()
    parameters: Json = field(default_factory=dict)
    # Set, the bodies are for OpenAI's completions route, and name this model unless they name an adapter.
    openai_model: str | None = None

    def bodies(self) -> Iterator[Json]:
        output = describe(self.task).output
        draw, words = random.Random(), self.words or _USUAL_WORDS.get(output, 100)
        prompts = itertools.cycle(self.prompts)
        if not self.prompts and (media := describe(self.task).media):
            prompts = itertools.cycle(usual_input(media, seed)[media] for seed in range(16))
        for adapter in itertools.cycle([*self.adapters] or [""]):
            fields: Json = {"prompt": next(prompts, None) or passage(draw, words)}
            if output == "transcript":
                fields["max_tokens"] = self.max_tokens
            if output == "span":
                fields = {"context": fields["prompt"], "question": passage(draw, min(8, words))}
            if output == "text":
                fields |= {"max_tokens": self.max_tokens, "ignore_eos": True, "stream": True}
            fields = without_nulls(fields | self.parameters)
            if self.openai_model is None:
                yield {"instances": [fields | ({"adapter": adapter} if adapter else {})]}
            else:
                usage = {"stream_options": {"include_usage": True}} if fields.get("stream") else {}
                yield fields | usage | {"model": adapter or self.openai_model}
