"""A source's tokenizer, chat template and generation config, read with transformers alone.

Serving reads the same files with code of its own. That is on purpose: a mistake in one then shows.
"""

import itertools
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ...messages import Json
from ...weights.configs import GENERATION_CONFIG, read_config

_ANSWER = "The answer"


class SourceFiles:
    """An adapter's files win over its base's."""

    def __init__(self, base: Path, adapter: Path | None, trust_remote_code: bool) -> None:
        self._base, self._adapter, self._trust = base, adapter, trust_remote_code

    @cached_property
    def config(self) -> Any:
        return AutoConfig.from_pretrained(self._base, trust_remote_code=self._trust)

    @cached_property
    def _tokenizers(self) -> dict[Path, Any]:
        return {
            folder: AutoTokenizer.from_pretrained(folder, trust_remote_code=self._trust)
            for folder in filter(None, (self._adapter, self._base))
            if folder == self._base or any(folder.glob("tokenizer*.json"))
        }

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = next(iter(self._tokenizers.values()))
        template = next(filter(None, self._templates()), None)
        tokenizer.chat_template = template.removeprefix("\ufeff") if isinstance(template, str) else template
        return tokenizer

    def _templates(self) -> Iterator[Any]:
        for folder in filter(None, (self._adapter, self._base)):
            if (folder / "chat_template.jinja").is_file():
                yield (folder / "chat_template.jinja").read_text(encoding="utf-8")
            yield read_config(folder / "chat_template.json").get("chat_template")
            if folder in self._tokenizers:
                yield self._tokenizers[folder].chat_template

    @cached_property
    def generation_config(self) -> Any:
        """Its `eos_token_id` lists every token that ends an answer to a prompt."""
        folders = filter(None, (self._adapter, self._base))
        folder = next((each for each in folders if (each / GENERATION_CONFIG).is_file()), None)
        if folder:
            config = GenerationConfig.from_pretrained(folder)
        else:
            # As `from_pretrained` does: older checkpoints keep these settings in config.json.
            config = GenerationConfig.from_model_config(read_config(self._base / "config.json"))
        own, of_base = self.tokenizer.eos_token_id, self._tokenizers[self._base].eos_token_id
        adapters_own = folder is not None and folder == self._adapter
        listed = (own if adapters_own else of_base) if config.eos_token_id is None else config.eos_token_id
        ends = set(listed) if isinstance(listed, list) else {listed}
        if own != of_base and not adapters_own:
            ends.add(own)
        config.eos_token_id = sorted(ends - {None})
        return config

    @cached_property
    def turn_end(self) -> str | None:
        """The marker that follows an answer in the template, and so in the training data."""
        chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": _ANSWER}]
        after = (self.render(chat, add_generation_prompt=False) or "").partition(_ANSWER)[2].lstrip()
        markers = [token for token in self.tokenizer.get_added_vocab() if after.startswith(token)]
        return max(markers or re.findall(r"^<\|\w+\|>", after), key=len, default=None)

    @cached_property
    def chat_stop_tokens(self) -> list[int]:
        ends = {self.tokenizer.eos_token_id, self.tokenizer.get_added_vocab().get(self.turn_end)} - {None}
        return sorted({*self.generation_config.eos_token_id, *ends})

    def render(self, messages: list[Json], add_generation_prompt: bool = True) -> str | None:
        """None if the template refuses them. Some show a role's text only if it comes as a list of parts."""
        roles = sorted({turn["role"] for turn in messages})
        said = [turn["content"].strip() for turn in messages if isinstance(turn["content"], str)]
        texts = []
        for count in range(len(roles) + 1 if self.tokenizer.chat_template else 0):
            for in_parts in itertools.combinations(roles, count):
                turns = [_in_parts(turn) if turn["role"] in in_parts else turn for turn in messages]
                try:
                    text = self.tokenizer.apply_chat_template(
                        turns, add_generation_prompt=add_generation_prompt, tokenize=False
                    )
                except Exception:  # A template is a program, and can fail in any way.
                    continue
                texts.append(text)
        return max(texts, key=lambda text: sum(each in text for each in said), default=None)


def _in_parts(turn: Json) -> Json:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn
