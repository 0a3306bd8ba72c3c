"""How the base model, or an adapter that brings its own tokenizer, reads prompts and ends answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ..engine.sampling import Processor
from ..engine.sequence import ImageSpan
from ..errors import BadRequest
from ..messages import Json
from .answer_grammar import AnswerGrammar
from .chat_format import ChatFormat
from .chat_template import ChatTemplate
from .generation_defaults import GenerationDefaults
from .grammar import SchemaCompiler
from .image_prompts import NO_TOWER, ImagePrompts
from .response_parser import AnswerParser

if TYPE_CHECKING:
    from ..tasks.generation_options import TextGenerationOptions

MAX_COUNTED_TOKENS = 2**18
_USUAL_CHARACTERS_PER_TOKEN = 8


class Prompt(NamedTuple):
    tokens: list[int]
    # Empty for a prompt that came as tokens.
    text: str = ""
    images: tuple[ImageSpan, ...] = ()
    position_ids: list[list[int]] | None = None


@dataclass
class Prompting:
    tokenizer: Any
    defaults: GenerationDefaults
    # The rows of the embedding and of the head.
    input_size: int
    output_size: int
    # A string is the reason why the model takes no images.
    images: ImagePrompts | str = NO_TOWER

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def format(self) -> ChatFormat:
        return ChatFormat(self.template)

    @cached_property
    def turn_ends(self) -> frozenset[int]:
        """A chat's stop tokens. A fine-tune's configs often still name only the end token of its base."""
        return self.defaults.stop_tokens | {
            token for token in self.format.end_tokens if token < self.output_size
        }

    @cached_property
    def schemas(self) -> SchemaCompiler:
        return SchemaCompiler(self.tokenizer, self.output_size, self.turn_ends)

    @cached_property
    def _grammar_tokens(self) -> dict[str, int]:
        added = self.format.added_tokens.items()
        return {text: token for text, token in added if text.strip() and self.schemas.is_special(token)}

    def encode(self, options: "TextGenerationOptions", context_length: int, salt: bytes = b"") -> Prompt:
        sources = options.image_sources
        if sources and isinstance(self.images, str):
            raise BadRequest(f"this model takes no images: {self.images}", next(iter(sources)))
        field = "messages" if options.messages else "prompt"
        limit = f"the context is {context_length} tokens, with at least one for the answer"
        if options.tokenize:
            # Clients count tokens to learn whether a text fits.
            context_length = max(context_length, MAX_COUNTED_TOKENS)
            limit = f"only fewer than {context_length} are counted"
        if isinstance(options.prompt, list):
            prompt = Prompt(list(options.prompt))
        else:
            text = self._render(options) if options.messages else options.prompt or ""
            # Tokenizing megabytes takes seconds, and the start of such a text is enough to refuse it.
            size = context_length * _USUAL_CHARACTERS_PER_TOKEN
            while size < len(text):
                if (count := len(self.tokenizer.encode(text[:size], verbose=False))) > 1.25 * context_length:
                    raise BadRequest(
                        f"it has {count} tokens in its first {size} characters, but {limit}", field
                    )
                size *= 2
            if sources and isinstance(self.images, ImagePrompts):
                self._refuse_control_tokens(text, options)
                text, images = self.images.expand(text, sources, salt, context_length)
                tokens = self._tokenize(text, options)
                prompt = Prompt(tokens, text, *self.images.place(tokens, images))
            else:
                prompt = Prompt(self._tokenize(text, options), text)
        if not (prompt.tokens or options.tokenize):
            raise BadRequest("it is empty", field)
        if len(prompt.tokens) >= context_length:
            raise BadRequest(f"it has {len(prompt.tokens)} tokens, but {limit}", field)
        if (token := max(prompt.tokens, default=0)) >= self.input_size:
            raise BadRequest(f"it holds token {token}, and the model knows only {self.input_size}", field)
        return prompt

    def _tokenize(self, text: str, options: "TextGenerationOptions") -> list[int]:
        if options.messages and self._sanitizes and not options.has_media:
            return list(self._render(options, tokenize=True))
        special = options.add_special_tokens
        if special is None:
            special = not options.messages or self._processor_adds_special_tokens(text)
        return list(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def _processor_adds_special_tokens(self, text: str) -> bool:
        """A tokenizer leaves the BOS token to the chat template. A processor adds it where that has none."""
        bos = self.tokenizer.bos_token
        return isinstance(self.images, ImagePrompts) and not (bos and text.startswith(bos))

    @property
    def _sanitizes(self) -> bool:
        """Such a tokenizer keeps markers in the users' own text as text, which takes the template's help."""
        return bool(getattr(self.tokenizer, "sanitize_control_tokens", False))

    def _refuse_control_tokens(self, text: str, options: "TextGenerationOptions") -> None:
        """A prompt with images is tokenized as text, in which the users' markers would count."""
        if self._sanitizes and list(self._render(options, tokenize=True)) != self.tokenizer.encode(
            text, add_special_tokens=False
        ):
            raise BadRequest("beside an image, their text cannot hold the model's control tokens", "messages")

    def _render(self, options: "TextGenerationOptions", tokenize: bool = False) -> Any:
        variables: Json = {}
        if effort := options.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return self.template.render(
            [message.model_dump(exclude_none=True) for message in options.messages or ()],
            self._tools(options),
            add_generation_prompt=options.add_generation_prompt and not options.continue_final_message,
            continue_final_message=options.continue_final_message,
            tokenize=tokenize,
            **variables | options.chat_template_kwargs,
        )

    def _tools(self, options: "TextGenerationOptions") -> list[Json]:
        """The tools that the model is shown."""
        if not options.tools or options.tool_choice == "none" or not self.template.prompt_with_tools:
            return []
        return [tool.for_template() for tool in options.tools]

    def parser(self, options: "TextGenerationOptions", prompt: Prompt) -> AnswerParser | None:
        if not options.messages:
            return None
        one_call = not options.parallel_tool_calls
        return self.format.parser(prompt.text, self._tools(options), one_call, options.continued_text)

    def grammar(self, options: "TextGenerationOptions", prompt: Prompt) -> Processor | None:
        """What holds the answer to its schema, to a forced call, or to the schemas of strict tools."""
        schema, forced = options.json_schema, options.forces_call
        if forced and not self.template.prompt_with_tools:
            raise BadRequest(
                "a call cannot be forced: this model's chat template takes no tools", "tool_choice"
            )
        shown = self._tools(options)
        strict = {tool.function.name for tool in options.tools if tool.function.strict} if shown else set()
        syntax = self.format.tools.syntax if shown and self.format.tools else None
        if (forced or strict) and not syntax:
            reason = "Marula has no grammar for the format in which this model's chat template writes calls"
            raise BadRequest(reason, "tool_choice" if forced else "tools")
        if schema is None and not (forced or strict):
            return None
        thinking = self.format.thinking(prompt.text, options.continued_text) if options.messages else "closed"
        if schema is not None and thinking == "closed" and not syntax:
            return self.schemas.compile(schema)

        def compiled(parameters: dict[str, Json]) -> Processor:
            grammar = AnswerGrammar(self._grammar_tokens, self.format.reasoning)
            answers = []
            if not forced:
                answers.append(grammar.text_answer() if schema is None else grammar.json_answer(schema))
            if syntax:
                many = (
                    options.parallel_tool_calls and not options.named_tool and self.template.calls_a_turn != 1
                )
                answers.append(grammar.calls(syntax, parameters, many, not forced and schema is None))
            return self.schemas.compile_lark(
                grammar.lark(thinking, answers), "tools" if syntax else "json_schema"
            )

        functions = [tool["function"] for tool in shown]
        parameters = {
            f["name"]: f["parameters"] for f in functions if options.named_tool in (None, f["name"])
        }
        try:
            return compiled(parameters)
        except BadRequest:
            if parameters.keys() <= strict:
                raise
        # Only a strict tool is promised its schema, so one that cannot be enforced is no reason to refuse.
        return compiled({name: each if name in strict else {} for name, each in parameters.items()})
