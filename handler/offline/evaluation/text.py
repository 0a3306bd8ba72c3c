"""A text model's loss on the answers, and whether its greedy answers equal them."""

from collections import defaultdict
from functools import cached_property
from itertools import takewhile
from typing import Any

from ...errors import BadRequest
from ...messages import Json
from ...text.chat_template import ChatTemplate
from .asking import Asker, windows
from .examples import ExpectedAnswer, text_of
from .scores import Scores, Shown

# A greedy answer gets this many tokens more than the right one has, to show where it was going.
_SPARE_TOKENS = 16
_MARK = "marula answer mark"


class AnswerEncoder:
    """Tokenizes a prompt with its answer as TRL's trainer does."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def encode(self, answer: ExpectedAnswer) -> tuple[list[int], int]:
        """All tokens up to the answer's end token, and where the answer starts."""
        encode, ends = self._tokenizer.encode, frozenset[int]()
        if isinstance(answer.prompt, list):
            texts, ends = self._chat_texts(answer.prompt, answer), self._template.end_tokens
            prompt, whole = (encode(text, add_special_tokens=False, verbose=False) for text in texts)
        else:
            text, end = (answer.prompt or "") + str(answer.expected), self._tokenizer.eos_token or ""
            prompt, whole = (
                encode(each, verbose=False) for each in (answer.prompt or "", text.removesuffix(end) + end)
            )
        # A token that spans the border holds some of the answer. Nothing predicts the very first.
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))
        start = max(1, len(list(shared)))
        stop = next((at + 1 for at in range(start, len(whole)) if whole[at] in ends), len(whole))
        if stop <= start:
            raise BadRequest("its answer has no tokens")
        return whole[:stop], start

    def _chat_texts(self, turns: list[Json], answer: ExpectedAnswer) -> tuple[str, str]:
        """What comes before the answer, and the whole chat."""

        def render(*last: Any) -> str:
            options = (answer.template_options or {}) | {"add_generation_prompt": not last}
            return str(self._template.render([*turns, *last], answer.tools, **options))

        prompt, whole = render(), render(answer.expected)
        if not whole.startswith(prompt):
            # Mistral's template moves the system turn, so the two part early, within the user's own text.
            prompt = render({"role": "assistant", "content": _MARK}).rpartition(_MARK)[0] or prompt
        return prompt, whole


def score_text(
    asker: Asker, answers: list[ExpectedAnswer], tokenizer: Any, context_length: int, whole_answers: bool
) -> Scores:
    """Without `whole_answers`, a greedy answer is stopped where it departs from the right one."""
    encoder, encoded = AnswerEncoder(tokenizer), []
    for index, answer in enumerate(answers):
        try:
            encoded.append(encoder.encode(answer))
        except BadRequest as error:
            raise BadRequest(error.reason, index=index) from None

    def expected(index: int) -> str:
        return str(answers[index].text).removesuffix(tokenizer.eos_token or "").strip()

    def has_departed(index: int, text: str) -> bool:
        return not expected(index).startswith(text.strip())

    nats: dict[int, float] = defaultdict(float)
    counts: dict[int, int] = defaultdict(int)
    shown = []
    for window in windows(list(enumerate(encoded))):
        scoring = {index: _scoring(tokens, start) for index, (tokens, start) in window}
        for index, result in asker.ask(scoring):
            steps, line = result["prompt_logprobs"][encoded[index][1] :], answers[index].line
            nats[line] -= sum(step["logprob"] for step in steps)
            counts[line] += len(steps)
        questions = {
            index: _question(answers[index], min(len(tokens) + _SPARE_TOKENS, context_length - 1) - start)
            for index, (tokens, start) in window
            if answers[index].text is not None
        }
        shown += [
            Shown(_last_words(answers[index]), expected(index), result["text"].strip())
            for index, result in asker.ask(questions, None if whole_answers else has_departed)
        ]
    figures = {
        "loss": sum(nats.values()) / sum(counts.values()),
        "exact_match": sum(each.expected == each.given for each in shown) / len(shown) if shown else None,
        "tokens": sum(counts.values()),
    }
    return Scores("loss", list(nats.values()), list(counts.values()), figures, shown if whole_answers else [])


def _scoring(tokens: list[int], start: int) -> Json:
    return {"prompt": tokens, "echo": True, "logprobs": 0, "logprobs_from": start, "max_tokens": 0}


def _question(answer: ExpectedAnswer, max_tokens: int) -> Json:
    greedy = {"temperature": 0, "max_tokens": max(1, max_tokens)}
    if not isinstance(answer.prompt, list):
        return {"prompt": answer.prompt} | greedy
    options = {"tools": answer.tools or [], "chat_template_kwargs": answer.template_options or {}}
    return {"messages": answer.prompt} | options | greedy


def _last_words(answer: ExpectedAnswer) -> str:
    return text_of(answer.prompt[-1]) if isinstance(answer.prompt, list) else str(answer.prompt)
