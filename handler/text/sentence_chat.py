"""Texts as sentence-transformers puts them through a chat template: one message for each role."""

from dataclasses import dataclass
from typing import Any, Self

from ..errors import BadRequest
from ..messages import Json
from ..weights.sentence_modules import TransformerSettings
from .truncation import enough_of

# The library sends content as a list of parts if the template holds one of these, except to these models.
_SIGNS_OF_PARTS = ("content[0]", "message.content[", ".type", "'type'", '"type"')
_NEVER_IN_PARTS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


@dataclass(frozen=True)
class SentenceChat:
    tokenizer: Any
    in_parts: bool
    # For `apply_chat_template`.
    options: Json
    # Whether a cut input keeps the template's ending, where a decoder reads its result.
    keeps_ending: bool

    @classmethod
    def of(cls, saved: TransformerSettings | None, tokenizer: Any, model_type: str) -> Self | None:
        """None if texts go plain. A folder with no saved settings uses any template that it has."""
        template = tokenizer.chat_template
        message = saved.modality_config.get("message") if saved else None
        if not (message if saved else template):
            return None
        if message and message.format != "auto":
            in_parts = message.format == "structured"
        else:
            suggested = not isinstance(template, str) or any(each in template for each in _SIGNS_OF_PARTS)
            in_parts = suggested and model_type not in _NEVER_IN_PARTS
        options = dict(saved.processing_kwargs.get("chat_template", {})) if saved else {}
        keeps_ending = bool(options.pop("restore_suffix", True))
        return cls(tokenizer, in_parts, options | {"return_dict": False}, keeps_ending)

    def encode(self, system: str, texts: dict[str, str], cut_to: int | None = None) -> list[int]:
        """`texts` are by role."""
        if cut_to is None:
            return self._tokens(system, texts)
        tokenizer = self.tokenizer
        ids = self._tokens(system, {role: enough_of(tokenizer, text, cut_to) for role, text in texts.items()})
        if len(ids) <= cut_to:
            return ids
        if tokenizer.truncation_side == "left":
            return ids[-cut_to:]
        ending = self._ending(system, list(texts))[-cut_to:] if self.keeps_ending else []
        return ids[: cut_to - len(ending)] + ending

    def fault_with(self, *roles: str) -> str | None:
        """Why the template cannot carry these roles, if it cannot. Many drop an unknown one in silence."""
        texts = dict.fromkeys(roles, "one")
        try:
            usual = self._render("", texts, tokenize=False)
            lost = [
                role for role in roles if self._render("", texts | {role: "two"}, tokenize=False) == usual
            ]
        except BadRequest as error:
            return error.reason
        return f"the model's chat template leaves out the role {' and '.join(lost)}" if lost else None

    def _ending(self, system: str, roles: list[str]) -> list[int]:
        one, other = (self._tokens(system, dict.fromkeys(roles, text)) for text in ("0", "1 2 3 4"))
        pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
        return one[len(one) - next((count for count, (left, right) in pairs if left != right), 0) :]

    def _tokens(self, system: str, texts: dict[str, str]) -> list[int]:
        return list(self._render(system, texts, tokenize=True))

    def _render(self, system: str, texts: dict[str, str], tokenize: bool) -> Any:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.in_parts else text}
            for role, text in (({"system": system} if system else {}) | texts).items()
        ]
        try:
            return self.tokenizer.apply_chat_template(messages, **self.options | {"tokenize": tokenize})
        except Exception as error:
            # A template is a program, and can fail in any way.
            reason = f"the model's chat template fails: {str(error) or repr(error):.300}"
            raise BadRequest(reason, "prompt") from None
