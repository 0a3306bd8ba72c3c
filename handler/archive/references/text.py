"""Text is compared by making `generate` follow the served tokens, so a near-tie cannot derail the rest."""

import re
import statistics
from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from ...descriptions import SEQ2SEQ, TEXT_GENERATION
from ...errors import BadRequest
from ...messages import Json
from ...models.files import load_config, load_generation_config
from ...tasks.adapter_files import adapter_generation_config
from ...tasks.seq2seq.languages import Languages
from .base import Comparison
from .plain import SAMPLE_TEXTS, TransformersReference

_TOKENS = 16
_TOP_TOKENS = 5
_CHAT = [{"role": "user", "content": "Name three fruits."}]


class _Follower:
    """A logits processor that forces the served tokens, and notes how far each was behind the best."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.shortfalls: list[float] = []

    def __call__(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if len(self.shortfalls) == len(self.tokens):
            return scores
        token = self.tokens[len(self.shortfalls)]
        self.shortfalls.append(float(scores.max() - scores[0, token]))
        forced = torch.full_like(scores, -torch.inf)
        forced[0, token] = 0
        return forced


class _TextReference(TransformersReference):
    unit = "nats a token"

    @abstractmethod
    def encode(self, instance: Json) -> tuple[list[int], Json]:
        """The prompt's tokens, and options for `generate`."""

    def load_base(self, **options: Any) -> Any:
        model = super().load_base(**options)
        if self.adapter:
            model.generation_config = adapter_generation_config(
                self.adapter, self.tokenizer, model.generation_config, self.base_tokenizer
            )
        return model

    def complete(self, instance: Json) -> Json:
        return {"max_tokens": _TOKENS} | instance | {"temperature": 0, "logprobs": _TOP_TOKENS}

    def compare(self, instance: Json, prediction: Json) -> Comparison:
        prompt, options = self.encode(instance)
        steps = prediction["logprobs"]
        tokens = [step["token_id"] for step in steps]
        if len(prompt) != prediction["prompt_tokens"]:
            counts = f"{prediction['prompt_tokens']} tokens, and the source makes {len(prompt)}"
            return Comparison(0, 0, len(tokens), f"its tokenizer or chat template makes {counts}")
        highest = max(each["token_id"] for step in steps for each in (step, *step["top"]))
        if highest >= len(self.model.get_output_embeddings().weight):
            return Comparison(0, 0, len(tokens), "its vocabulary is larger than the source's")

        follower = _Follower(tokens)
        logits = self._generate(prompt, follower, instance["max_tokens"], options)
        drifts = []
        for step, row, shortfall in zip(steps, logits, follower.shortfalls, strict=False):
            own = row[0].float().log_softmax(0)
            apart = [abs(each["logprob"] - float(own[each["token_id"]])) for each in step["top"]]
            drifts.append(statistics.fmean(apart) + shortfall)
        fault = None
        if len(logits) != len(tokens):
            fault = "its answer does not stop where the source's does"
        elif not self._reads_the_same(tokens, prediction):
            fault = "its tokenizer turns the answer's tokens into other text"
        return Comparison(statistics.fmean(drifts), follower.shortfalls.count(0), len(tokens), fault)

    def _generate(self, prompt: list[int], follower: _Follower, most: int, options: Json) -> Any:
        config = self.model.generation_config
        ids = torch.tensor([prompt], device=self.model.device)
        ends = self.tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
        return self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=LogitsProcessorList([follower]),
            max_new_tokens=most,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            eos_token_id=ends,
            tokenizer=self.tokenizer,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        ).logits

    def _reads_the_same(self, tokens: list[int], prediction: Json) -> bool:
        """Spaces and halves of characters depend on the text around, and what stops an answer is left out."""
        own = self.tokenizer.decode(tokens, skip_special_tokens=True)
        own, served = (re.sub(r"[\s\ufffd]", "", text) for text in (own, prediction["text"]))
        return own.startswith(served) if prediction["finish_reason"] == "stop" else own == served


class TextGenerationReference(_TextReference):
    description = TEXT_GENERATION
    fields = ("prompt", "messages", "max_tokens")

    def samples(self) -> list[Json]:
        chats: list[Json] = [{"messages": _CHAT}] if self.tokenizer.chat_template else []
        return [*({"prompt": text} for text in SAMPLE_TEXTS), *chats]

    def encode(self, instance: Json) -> tuple[list[int], Json]:
        if "messages" not in instance:
            return self.tokenizer(instance["prompt"])["input_ids"], {}
        chat = self.tokenizer.apply_chat_template(instance["messages"], add_generation_prompt=True)
        return chat["input_ids"], {}


class Seq2SeqReference(_TextReference):
    description = SEQ2SEQ
    fields = ("prompt", "max_tokens", "source_lang", "target_lang")

    def samples(self) -> list[Json]:
        target = {}
        try:
            self.encode({"prompt": "a"})
        except BadRequest:
            target = {"target_lang": self._languages.names[0]}
        return [{"prompt": text} | target for text in SAMPLE_TEXTS]

    def complete(self, instance: Json) -> Json:
        return super().complete(instance) | {"num_beams": 1}

    def encode(self, instance: Json) -> tuple[list[int], Json]:
        source = self._languages.source(
            instance["prompt"], instance.get("source_lang"), instance.get("target_lang")
        )
        return source.tokens, source.generation

    @cached_property
    def _languages(self) -> Languages:
        """Read from the files, because it is needed while the server still holds the memory."""
        configs = map(load_generation_config, filter(None, (self.adapter, self.spec.folder)))
        config = next(filter(None, configs), None) or GenerationConfig.from_model_config(
            load_config(self.spec)
        )
        return Languages(self.tokenizer, config)
