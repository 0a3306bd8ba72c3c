"""A text model's loss on the answers, and whether its greedy answers equal them."""

from collections import defaultdict
from functools import cached_property
from itertools import takewhile
from typing import Any

from ...errors import BadRequest
from ...messages import Json
from ...text.chat_template import ChatTemplate
from .examples import Answer
from .scores import Ask, Scores, Shown

# A greedy answer gets this many tokens more than the right one has, to show where it was going.
_SPARE_TOKENS = 16


class AnswerEncoder:
    """Tokenizes a prompt with its answer as TRL's trainer does."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def encode(self, answer: Answer) -> tuple[list[int], int]:
        """All tokens up to the answer's end token, and where the answer starts."""
        encode, ends = self._tokenizer.encode, frozenset[int]()
        if isinstance(answer.prompt, list):
            assert isinstance(answer.expected, dict)
            options, ends = answer.template_options or {}, self._template.end_tokens
            texts = (
                self._template.render(turns, answer.tools, **options | {"add_generation_prompt": asks})
                for turns, asks in ((answer.prompt, True), ([*answer.prompt, answer.expected], False))
            )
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


def score_text(ask: Ask, answers: list[Answer], tokenizer: Any, context_length: int) -> Scores:
    encoder, encoded = AnswerEncoder(tokenizer), []
    for index, answer in enumerate(answers):
        try:
            encoded.append(encoder.encode(answer))
        except BadRequest as error:
            raise BadRequest(error.reason, index=index) from None

    nats: dict[int, float] = defaultdict(float)
    counts: dict[int, int] = defaultdict(int)
    scoring = {"echo": True, "logprobs": 0, "max_tokens": 0}
    results = ask({index: {"prompt": tokens} | scoring for index, (tokens, _) in enumerate(encoded)})
    for index, result in results:
        steps, line = list(result["prompt_logprobs"])[encoded[index][1] :], answers[index].line
        nats[line] -= sum(step["logprob"] for step in steps)
        counts[line] += len(steps)

    questions = {
        index: _question(answer, len(tokens) - start + min(_SPARE_TOKENS, context_length - len(tokens) - 1))
        for index, (answer, (tokens, start)) in enumerate(zip(answers, encoded, strict=True))
        if answer.text is not None
    }
    end = tokenizer.eos_token or ""
    shown = [
        Shown(
            _last_words(answers[index]),
            str(answers[index].text).removesuffix(end).strip(),
            each["text"].strip(),
        )
        for index, each in ask(questions)
    ]
    figures = {
        "loss": sum(nats.values()) / sum(counts.values()),
        "exact_match": sum(each.expected == each.given for each in shown) / len(shown) if shown else None,
        "tokens": sum(counts.values()),
    }
    return Scores("loss", list(nats.values()), list(counts.values()), figures, shown)


def _question(answer: Answer, max_tokens: int) -> Json:
    greedy = {"temperature": 0, "max_tokens": max(1, max_tokens)}
    if not isinstance(answer.prompt, list):
        return {"prompt": answer.prompt} | greedy
    # Datasets carry keys, such as a turn's weight, that a request may not have.
    keys = ("role", "content", "name", "tool_calls", "tool_call_id")
    turns = [{key: turn[key] for key in keys if turn.get(key) is not None} for turn in answer.prompt]
    options = {"tools": answer.tools or [], "chat_template_kwargs": answer.template_options or {}}
    return {"messages": turns} | options | greedy


def _last_words(answer: Answer) -> str:
    return str(answer.prompt[-1].get("content") if isinstance(answer.prompt, list) else answer.prompt)
