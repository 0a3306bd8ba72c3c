"""Turning a job's chosen tokens into its events. The tasks that write text share this."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..engine.sampling import SampledToken
from ..errors import BadRequest, MarulaError
from ..messages import Event, Json
from ..text.detokenizer import Detokenizer, StopStrings
from .base import Job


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
    ) -> None:
        self._tokenizer = tokenizer
        self._prompt_tokens = prompt_tokens
        self._max_tokens = max_tokens
        # Special tokens are left out of the text, where a stop string could never find them.
        special = tokenizer.added_tokens_decoder.items() if stop_strings else ()
        named = (token for token, added in special if added.special and added.content in stop_strings)
        self._stop_tokens = {*stop_tokens, *named}
        self._detokenizer = Detokenizer(tokenizer, context)
        self._stops = StopStrings(stop_strings)
        self._watches_text = bool(stop_strings)
        self._undecoded: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self.completion_tokens = 0
        self.finished = False

    def extend(self, job: Job, choices: Iterable[SampledToken]) -> Event | None:
        """Take tokens until the answer is finished. Gives an event if there is anything to tell."""
        told_pieces, told_logprobs = len(self._pieces), len(self._logprobs)
        reason = None
        for choice in choices:
            if choice.token is None:
                self.finished = True
                if choice.ruled_out:
                    reason = "its schema, penalties or other rules leave no token to choose"
                    return job.event(error=BadRequest(reason, index=job.index))
                cause = (
                    "the model's logits are not finite: its weights are broken, or overflow in this precision"
                )
                return job.event(error=MarulaError(cause))
            if reason := self._take(choice, choice.token, eager=job.stream or self._watches_text):
                break
        result = self._finish(reason) if reason else None
        text, logprobs = "".join(self._pieces[told_pieces:]), self._logprobs[told_logprobs:]
        if job.stream and (text or logprobs):
            return job.event({"text": text, "logprobs": logprobs} if logprobs else {"text": text}, result)
        return job.event(result=result) if result else None

    def _take(self, choice: SampledToken, token: int, eager: bool) -> str | None:
        """The finish reason, if this token ends the answer."""
        self.completion_tokens += 1
        if choice.logprob is not None:
            top = [self._described(*each) for each in choice.top]
            self._logprobs.append(self._described(token, choice.logprob) | {"top": top})
        if token in self._stop_tokens:
            return "stop"
        if not eager:
            self._undecoded.append(token)
        elif text := self._detokenizer.push(token):
            self._pieces.append(self._stops.push(text))
            if self._stops.found:
                return "stop"
        return "length" if self.completion_tokens >= self._max_tokens else None

    def _described(self, token: int, logprob: float) -> Json:
        # Alone, a token would lose its leading space.
        alone, twice = self._tokenizer.decode([token]), self._tokenizer.decode([token, token])
        text = twice[len(alone) :] if twice == f"{alone} {alone}" else alone
        return {"token": text, "token_id": token, "logprob": logprob}

    def _finish(self, reason: str) -> Json:
        self.finished = True
        if not self._stops.found:
            self._pieces.append(self._stops.push(self._detokenizer.whole(self._undecoded)) + self._stops.held)
        result = {
            "text": "".join(self._pieces),
            "finish_reason": "stop" if self._stops.found else reason,
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self.completion_tokens,
        }
        return result | {"logprobs": self._logprobs} if self._logprobs else result
