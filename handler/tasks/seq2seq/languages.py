"""How each kind of translation model is told which languages to read and write."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...errors import BadRequest

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
# MADLAD's <2de> and Marian's >>deu<<, which go before the text.
_TARGET_TAG = re.compile(r"<2([\w-]+)>|>>([\w-]+)<<")


@dataclass(frozen=True)
class EncoderInput:
    tokens: list[int]
    # What the target language changes in the generation config.
    generation: dict[str, int] = field(default_factory=dict)


class Languages:
    """Tokenizes prompts. NLLB, M2M-100 and mBART mark both languages; MADLAD and Marian only the target."""

    def __init__(self, tokenizer: Any, generation_config: Any) -> None:
        self.tokenizer = tokenizer
        self._codes: dict[str, int] = {}
        self._tags: dict[str, str] = {}
        self._default_source: str | None = getattr(tokenizer, "src_lang", None)
        if self._default_source:
            self._codes = getattr(tokenizer, "lang_code_to_id", None) or {
                code: token for code, token in tokenizer.get_vocab().items() if _NLLB_CODE.fullmatch(code)
            }
        else:
            tags = filter(None, map(_TARGET_TAG.fullmatch, tokenizer.get_vocab()))
            self._tags = {tag[1] or tag[2]: tag[0] for tag in tags}
        # The first mBART starts its answer with the language. The others write it after the start token.
        starts_with_it = type(tokenizer).__name__ == "MBartTokenizer"
        self._setting = "decoder_start_token_id" if starts_with_it else "forced_bos_token_id"
        self._config_has_target = getattr(generation_config, self._setting) in self._codes.values()
        self._default_target = None if self._config_has_target else getattr(tokenizer, "tgt_lang", None)

    @property
    def names(self) -> list[str]:
        return sorted(self._codes or self._tags)

    @property
    def takes_source(self) -> bool:
        return bool(self._codes)

    def source(
        self, prompt: str, source_lang: str | None, target_lang: str | None, limit: int | None = None
    ) -> EncoderInput:
        """With `limit`, the text is cut to leave so many tokens, the tokenizer's own marks included."""
        if self._codes:
            return self._coded(prompt, source_lang, target_lang or self._default_target, limit)
        if source_lang:
            raise BadRequest("this model takes no source language; leave it out", "source_lang")
        if target_lang and not self._tags:
            raise BadRequest("this model has no language codes; ask for it in the prompt", "target_lang")
        if target_lang:
            prompt = f"{self._tags[_known(target_lang, self._tags, 'target_lang')]} {prompt}"
        return EncoderInput(self._tokenize(prompt, limit))

    def _coded(
        self, prompt: str, source_lang: str | None, target_lang: str | None, limit: int | None
    ) -> EncoderInput:
        generation = {}
        if target_lang:
            generation[self._setting] = self._codes[_known(target_lang, self._codes, "target_lang")]
        elif not self._config_has_target:
            raise BadRequest(f"this model needs one, such as {self.names[0]}", "target_lang")
        code = _known(source_lang, self._codes, "source_lang") if source_lang else self._default_source
        if code == self._default_source:
            return EncoderInput(self._tokenize(prompt, limit), generation)
        # Put back, because an adapter that is loaded later reads its default from the same tokenizer.
        self.tokenizer.src_lang = code
        try:
            return EncoderInput(self._tokenize(prompt, limit), generation)
        finally:
            self.tokenizer.src_lang = self._default_source

    def _tokenize(self, prompt: str, limit: int | None) -> list[int]:
        encoded = self.tokenizer(prompt, truncation=False, return_special_tokens_mask=True, verbose=False)
        tokens = list(encoded["input_ids"])
        if limit is None or len(tokens) <= limit:
            return tokens
        # The tokenizer's own truncation is a setting of it, and the step loop uses it at the same time.
        text = [place for place, added in enumerate(encoded["special_tokens_mask"]) if not added]
        excess = len(tokens) - limit
        cut = set(text[:excess] if self.tokenizer.truncation_side == "left" else text[-excess:])
        return [token for place, token in enumerate(tokens) if place not in cut]


def _known(name: str, codes: Iterable[str], option: str) -> str:
    """The model's own spelling of a code. Left to the tokenizer, an unknown one would become <unk>."""
    spellings = {code.lower().replace("-", "_"): code for code in codes}
    given = name.strip().lower().replace("-", "_")
    if given in spellings:
        return spellings[given]
    near = [each for each in spellings if each.startswith(given[:3])]
    near = near[:4] or difflib.get_close_matches(given, spellings, 4, cutoff=0)
    raise BadRequest(
        f"unknown language {name!r}; the nearest are {', '.join(spellings[each] for each in near)}", option
    )
