"""How the base model, or an adapter that brings its own tokenizer, reads prompts and ends answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jinja2

from ..errors import BadRequest
from .generation_defaults import GenerationDefaults
from .grammar import SchemaCompiler

if TYPE_CHECKING:
    from ..tasks.generation_options import Message, TextGenerationOptions

_USUAL_CHARACTERS_PER_TOKEN = 8


@dataclass
class Prompting:
    tokenizer: Any
    defaults: GenerationDefaults
    # The rows of the embedding and of the head.
    input_size: int
    output_size: int

    @cached_property
    def schemas(self) -> SchemaCompiler:
        return SchemaCompiler(self.tokenizer, self.output_size, self.defaults.stop_tokens)

    def encode(self, options: "TextGenerationOptions", context_length: int) -> list[int]:
        field = "messages" if options.messages else "prompt"
        text = self._render(options.messages) if options.messages else options.prompt or ""
        limit = f"the context is {context_length} tokens, with at least one for the answer"
        # Tokenizing megabytes takes seconds, and the start of such a text is enough to refuse it.
        size = context_length * _USUAL_CHARACTERS_PER_TOKEN
        while size < len(text):
            if (count := len(self.tokenizer.encode(text[:size], verbose=False))) > 1.25 * context_length:
                raise BadRequest(f"it has {count} tokens in its first {size} characters, but {limit}", field)
            size *= 2
        # A chat template writes its own BOS token.
        tokens: list[int] = self.tokenizer.encode(
            text, add_special_tokens=not options.messages, verbose=False
        )
        if not tokens:
            raise BadRequest("it is empty", field)
        if len(tokens) >= context_length:
            raise BadRequest(f"it has {len(tokens)} tokens, but {limit}", field)
        if (token := max(tokens)) >= self.input_size:
            raise BadRequest(f"it holds token {token}, and the model knows only {self.input_size}", field)
        return tokens

    def _render(self, messages: "list[Message]") -> str:
        template = self.tokenizer.chat_template
        if not template:
            raise BadRequest("this model has no chat template; send a prompt", "messages")
        turns = [message.model_dump(exclude_none=True) for message in messages]
        # "developer" is OpenAI's newer name for "system", and few templates know it.
        if "developer" not in str(template):
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        try:
            text: str = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise BadRequest(f"the model's chat template refuses them: {error}", "messages") from None
        return text
