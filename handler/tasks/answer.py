"""Turning a job's chosen tokens into its events. The tasks that write text share this."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..engine.sampling import SampledToken
from ..errors import BadRequest, ModelError
from ..messages import Event, Json
from ..text.detokenizer import Detokenizer, StopStrings, cached_on_tokenizer, quickest_decoder, special_tokens
from ..text.logprobs import Logprobs, TokenTexts
from ..text.response_parser import AnswerParser
from .base import Job

_NOT_FINITE = "the model's logits are not finite: its weights are broken, or overflow in this precision"


@cached_on_tokenizer
def _token_texts(tokenizer: Any) -> TokenTexts:
    return TokenTexts(quickest_decoder(tokenizer))


class Answer:
    """`context` is the tokens that the text continues, if it is no text of its own."""

    def __init__(
        self,
        tokenizer: Any,
        prompt_tokens: int,
        max_tokens: int,
        stop_tokens: Collection[int],
        stop_strings: Sequence[str],
        context: Sequence[int] = (),
        parser: AnswerParser | None = None,
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
    ) -> None:
        self._tokenizer = tokenizer
        self._prompt_tokens = prompt_tokens
        self._min_tokens, self._max_tokens = min_tokens, max_tokens
        special = special_tokens(tokenizer)
        # Special tokens are left out of the text, where a stop string could never find them.
        self.stop_tokens = {*stop_tokens, *(special[stop] for stop in stop_strings if stop in special)}
        shown = (parser.markers if parser else ()) if skip_special_tokens else special
        self._detokenizer = Detokenizer(tokenizer, context, frozenset(shown))
        self._stops = StopStrings(stop_strings)
        self._parser = parser
        self._watches_text = bool(stop_strings or (parser and parser.one_call))
        self._undecoded: list[int] = []
        self._text: list[str] = parser.text if parser else []
        self._logprobs = Logprobs(_token_texts(tokenizer))
        self._prompt_logprobs: Json = {}
        # How much of each part the deltas have passed on.
        self._told = dict.fromkeys(("text", "reasoning_content", "tool_calls", "logprobs"), 0)
        self.completion_tokens = 0
        self.finished = False

    def echo(self, text: str, tokens: list[int], scores: Sequence[SampledToken] | None) -> None:
        """Begin with the prompt. `scores` are those of its tokens after the first."""
        self._text.append(text)
        if scores is not None:
            logprobs = self._prompt_logprobs["prompt_logprobs"] = Logprobs(self._logprobs.vocabulary)
            for token, scored in zip(tokens, [SampledToken(tokens[0]), *scores], strict=True):
                logprobs.append(token, math.nan if scored.logprob is None else scored.logprob, scored.top)

    def extend(self, job: Job, choices: Iterable[SampledToken]) -> Event | None:
        """Take tokens until the answer is finished. Gives an event if there is anything to tell."""
        is_first, result = not self.completion_tokens, None
        for choice in choices:
            if choice.token is None:
                self.finished = True
                reason = "its schema, penalties or other rules leave no token to choose"
                error = BadRequest(reason, index=job.index) if choice.ruled_out else ModelError(_NOT_FINITE)
                return job.event(error=error)
            if ending := self._take(choice, choice.token, eager=job.stream or self._watches_text):
                result = self._finish(ending, choice.token)
                break
        if job.stream:
            delta = self._delta() | self._prompt_logprobs if is_first else self._delta()
            if delta["text"] or len(delta) > 1:
                return job.event(delta, result)
        return job.event(result=result) if result else None

    def reasoning_tokens(self) -> int:
        """The parser sees only text, so this is the count of the reasoning when it is tokenized again."""
        if not (self._parser and self._parser.reasoning):
            return 0
        tokens = self._tokenizer.encode(
            "".join(self._parser.reasoning), add_special_tokens=False, verbose=False
        )
        return min(len(tokens), self.completion_tokens)

    def _take(self, choice: SampledToken, token: int, eager: bool) -> str | None:
        """The finish reason, if this token ends the answer."""
        if not self._max_tokens:
            return "length"
        self.completion_tokens += 1
        if choice.logprob is not None:
            self._logprobs.append(token, choice.logprob, choice.top)
        if token in self.stop_tokens:
            return "stop"
        if not eager:
            self._undecoded.append(token)
        elif text := self._detokenizer.push(token):
            self._write(self._stops.push(text) if self.completion_tokens > self._min_tokens else text)
            if self._stops.found or (self._parser and self._parser.ended):
                return "stop"
        return "length" if self.completion_tokens >= self._max_tokens else None

    def _write(self, text: str) -> None:
        if self._parser:
            self._parser.feed(text)
        else:
            self._text.append(text)

    def _delta(self) -> Json:
        told = self._told
        delta: Json = {"text": "".join(self._text[told["text"] :])}
        told["text"] = len(self._text)
        if parser := self._parser:
            if reasoning := parser.reasoning[told["reasoning_content"] :]:
                delta["reasoning_content"], told["reasoning_content"] = (
                    "".join(reasoning),
                    len(parser.reasoning),
                )
            if calls := parser.calls[told["tool_calls"] :]:
                delta["tool_calls"], told["tool_calls"] = calls, len(parser.calls)
        if self._logprobs.rows:
            delta["logprobs"], told["logprobs"] = self._logprobs.since(told["logprobs"]), len(self._logprobs)
        return delta

    def _finish(self, reason: str, last_token: int) -> Json:
        self.finished = True
        if not self._stops.found:
            self._write(self._stops.push(self._detokenizer.whole(self._undecoded)) + self._stops.held)
        reason = "stop" if self._stops.found else reason
        parts: Json = {}
        if parser := self._parser:
            parser.finish(self._tokenizer.decode([last_token]) if last_token in self.stop_tokens else "")
            parts = {"reasoning_content": "".join(parser.reasoning), "tool_calls": parser.calls}
            reason = "tool_calls" if parser.calls and reason == "stop" else reason
        parts |= self._prompt_logprobs | {"logprobs": self._logprobs}
        return {
            "text": "".join(self._text),
            "finish_reason": reason,
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self.completion_tokens,
        } | {name: part for name, part in parts.items() if part}
