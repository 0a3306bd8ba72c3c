"""Which formats a model writes its reasoning and calls in. Its chat template says, and its type does not."""

import json
from functools import cached_property
from typing import Literal

from transformers.utils.chat_parsing import ResponseParser

from ..errors import BadRequest
from ..messages import Json
from .chat_template import SAMPLE_ARGUMENTS, SAMPLE_TOOLS, ChatTemplate
from .response_formats import (
    HERMES,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolFormat,
    response_template,
)
from .response_parser import AnswerParser, ResponseSyntax

# Where a prompt leaves the model: inside its reasoning, past it, or free to begin it.
Thinking = Literal["open", "closed", "optional"]


class ChatFormat:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._tokenizer = template, template.tokenizer

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        source = self._template.source
        in_template = [each for each in REASONING_FORMATS if each.sign in source or each.opening in source]
        # A fine-tune may have learnt to think with its base's tokens, under a template that knows none.
        in_vocabulary = [each for each in REASONING_FORMATS if each.closing in self.added_tokens]
        return next(iter(in_template + in_vocabulary), None)

    @cached_property
    def tools(self) -> ToolFormat | None:
        """The format that reads back a call which the template has written."""
        if not (prompt := self._template.prompt_with_tools):
            return None
        if not self._template.calls_a_turn:
            # Some templates only tell the model how to call, and leave earlier calls to the client.
            return HERMES if "<tool_call>" in prompt else None
        answer = self._template.sample_answer(1)
        for token in self.added_tokens.keys() | set(self._template.end_strings):
            if token in self._template.end_strings or self.added_tokens[token] in self._template.end_tokens:
                answer = answer.partition(token)[0]
        return next((each for each in TOOL_FORMATS if self._reads(each, answer)), None)

    def _reads(self, tools: ToolFormat, answer: str) -> bool:
        parser = AnswerParser(ResponseSyntax(response_template(self.reasoning, tools)), "", SAMPLE_TOOLS)
        parser.feed(answer)
        parser.finish()
        return [json.loads(call["function"]["arguments"]) for call in parser.calls] == [SAMPLE_ARGUMENTS]

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a turn."""
        names = self.tools.end_tokens if self.tools else ()
        return self._template.end_tokens | {
            self.added_tokens[name] for name in names if name in self.added_tokens
        }

    @cached_property
    def _own_syntax(self) -> ResponseSyntax | None:
        own = getattr(self._tokenizer, "response_template", None)
        if not own:
            return None
        try:
            ResponseParser(own, "")
        except ValueError as error:
            raise BadRequest(f"the model's response_template is broken: {error}", "messages") from None
        return ResponseSyntax(own, self.added_tokens)

    @cached_property
    def _syntax_with_tools(self) -> ResponseSyntax:
        return ResponseSyntax(response_template(self.reasoning, self.tools), self.added_tokens)

    @cached_property
    def _syntax_without_tools(self) -> ResponseSyntax:
        return ResponseSyntax(response_template(self.reasoning, None), self.added_tokens)

    def thinking(self, prompt: str, continued: str | None = None) -> Thinking:
        """`continued` is the text of a last message that the answer goes on with."""
        if not self.reasoning:
            return "closed"
        opening, closing = self.reasoning.opening.strip(), self.reasoning.closing
        if continued is not None:
            return "open" if continued.lstrip().startswith(opening) and closing not in continued else "closed"
        end = prompt[-200:].rstrip()
        return (
            "open" if end.endswith(opening) else "closed" if end.endswith(self.reasoning.sign) else "optional"
        )

    def parser(
        self, prompt: str, tools: list[Json], one_call: bool = False, continued: str | None = None
    ) -> AnswerParser | None:
        """None if the answer can only be plain text."""
        own = self._own_syntax
        if own and (own.reads_calls or not tools):
            return AnswerParser(own, prompt, tools, one_call)
        if not (self.reasoning or (tools and self.tools)):
            return None
        # Only the state is passed on: the prompt's own text is no part of the answer.
        prefix = "." if continued else ""
        if self.reasoning and self.thinking(prompt, continued) == "open":
            prefix = self.reasoning.opening + prefix
        syntax = self._syntax_with_tools if tools else self._syntax_without_tools
        return AnswerParser(syntax, prefix, tools, one_call)
