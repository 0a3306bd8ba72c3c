"""Text is compared by making `generate` follow the served tokens, so a near-tie cannot derail the rest."""

import copy
import re
import statistics
from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch
from transformers import LogitsProcessorList

from ...descriptions import SEQ2SEQ, TEXT_GENERATION
from ...messages import Json
from ...models.classes import model_class
from ...models.processors import MODEL_TYPES, has_processor
from ...storage import FolderSource
from ...weights.formats import stored_tensor_names
from .base import Comparison
from .generation import Predict, generation_defaults, probe_sampling, probe_stop_tokens
from .image_chat import model_inputs, sample_chat, source_processor, without_images
from .plain import SAMPLE_TEXTS, TransformersReference

_TOKENS = 16
_TOP_TOKENS = 5
_SYSTEM, _ASKED = (
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name three fruits."},
)
_EARLIER = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Good day."}]
_CHATS = {
    "a user's turn": [_ASKED],
    "a chat with a system turn": [_SYSTEM, _ASKED],
    "a chat with earlier turns": [*_EARLIER, _ASKED],
}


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
        model.generation_config = copy.copy(self.files.generation_config)
        model.generation_config.eos_token_id = model.generation_config.eos_token_id or None
        return model

    def conventions(self) -> Json:
        config = self.files.generation_config
        return super().conventions() | {"stop tokens": config.eos_token_id} | generation_defaults(config)

    def probe(self, predict: Predict) -> str | None:
        return probe_sampling(predict, self.complete(self.samples()[0]), self.files.generation_config)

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
        ids = torch.tensor([prompt], device=self.model.device)
        return self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=LogitsProcessorList([follower]),
            max_new_tokens=most,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            tokenizer=self.tokenizer,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        ).logits

    def _reads_the_same(self, tokens: list[int], prediction: Json) -> bool:
        """Spaces and halves of characters depend on the text around, and what stops an answer is left out."""
        own = self.tokenizer.decode(tokens, skip_special_tokens=True)
        own, served = (re.sub(r"[\s\ufffd]", "", text) for text in (own, prediction["text"]))
        if "reasoning_content" in prediction:
            return served in own
        return own.startswith(served) if prediction["finish_reason"] == "stop" else own == served


class TextGenerationReference(_TextReference):
    description = TEXT_GENERATION
    fields = ("prompt", "messages", "max_tokens")

    @cached_property
    def _processor(self) -> Any:
        """None unless the source takes images."""
        folder, config = self.spec.folder, self.files.config
        if config.model_type not in MODEL_TYPES or not has_processor(folder):
            return None
        kind = model_class(self.description, config, stored_tensor_names(FolderSource(folder)))
        if kind.__name__ != self.description.image_text_class or self.served["engine"]["path"] != "paged":
            return None
        return source_processor(self.spec, self.adapter, self.files)

    def samples(self) -> list[Json]:
        chats: list[Json] = [{"messages": chat} for chat in _CHATS.values() if self.files.render(chat)]
        if self._processor:
            chat = sample_chat()
            if self._processor.image_token in (self.files.render(without_images(chat)[0]) or ""):
                chats.append({"messages": chat})
        return [*({"prompt": text} for text in SAMPLE_TEXTS), *chats]

    def conventions(self) -> Json:
        found = super().conventions() | {"stop tokens of a chat": self.files.chat_stop_tokens}
        for name, chat in _CHATS.items():
            text = self.files.render(chat)
            found[f"prompt for {name}"] = text
            found[f"tokens for {name}"] = text and self.tokenizer.encode(text, add_special_tokens=False)
        return found

    def encode(self, instance: Json) -> tuple[list[int], Json]:
        if "messages" not in instance:
            return self.tokenizer(instance["prompt"])["input_ids"], {}
        files, (messages, urls) = self.files, without_images(instance["messages"])
        if (text := files.render(messages)) is None:
            raise ValueError("its chat template refuses these messages")
        stops: Json = {"eos_token_id": files.chat_stop_tokens or None}
        if files.turn_end and files.turn_end not in self.tokenizer.get_added_vocab():
            listed = files.generation_config.stop_strings or []
            stops["stop_strings"] = [files.turn_end, *([listed] if isinstance(listed, str) else listed)]
        if not self._processor:
            return self.tokenizer.encode(text, add_special_tokens=False), stops
        inputs = model_inputs(self._processor, text, urls).to(self.model.device, self.spec.dtype)
        rest = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
        return inputs["input_ids"][0].tolist(), stops | rest

    def probe(self, predict: Predict) -> str | None:
        if (fault := super().probe(predict)) or "logit_bias" not in self.served["options"]:
            return fault
        files, vocabulary = self.files, self.files.config.get_text_config().vocab_size
        vocabulary = max(vocabulary, len(self.tokenizer)) if self.adapter else vocabulary
        stops = [({"prompt": SAMPLE_TEXTS[0]}, files.generation_config.eos_token_id)]
        stops += [(sample, files.chat_stop_tokens) for sample in self.samples() if "messages" in sample][:1]
        forced = [(asked, token) for asked, tokens in stops for token in tokens[:16] if token < vocabulary]
        return probe_stop_tokens(predict, forced)


class Seq2SeqReference(_TextReference):
    description = SEQ2SEQ
    fields = ("prompt", "max_tokens", "source_lang", "target_lang")

    def samples(self) -> list[Json]:
        lacks_target = self._own_language and not self._config_has_target and not self.tokenizer.tgt_lang
        target = {"target_lang": self._own_language} if lacks_target else {}
        return [{"prompt": text} | target for text in SAMPLE_TEXTS]

    def complete(self, instance: Json) -> Json:
        return super().complete(instance) | {"num_beams": 1}

    def encode(self, instance: Json) -> tuple[list[int], Json]:
        """Languages are set as each family's model card shows."""
        tokenizer, prompt, target = self.tokenizer, instance["prompt"], instance.get("target_lang")
        if not self._own_language:
            tags = [self._known(f"<2{target}>", f">>{target}<<")] if target else []
            return tokenizer(" ".join([*tags, prompt]))["input_ids"], {}
        source = instance.get("source_lang") or self._own_language
        self._known(source, f"__{source}__")
        tokenizer.src_lang = source
        if not (target := target or (None if self._config_has_target else tokenizer.tgt_lang)):
            return tokenizer(prompt)["input_ids"], {}
        token = tokenizer.convert_tokens_to_ids(self._known(target, f"__{target}__"))
        return tokenizer(prompt)["input_ids"], {self._target_setting: token}

    def _known(self, *spellings: str) -> str:
        for each in spellings:
            if self.tokenizer.convert_tokens_to_ids(each) not in (None, self.tokenizer.unk_token_id):
                return each
        raise ValueError(f"its tokenizer has no language {spellings[0]}; spell it as the model does")

    @cached_property
    def _own_language(self) -> str | None:
        """The default source language, in the families that mark one."""
        return getattr(self.tokenizer, "src_lang", None)

    @property
    def _target_setting(self) -> str:
        first_mbart = type(self.tokenizer).__name__ == "MBartTokenizer"
        return "decoder_start_token_id" if first_mbart else "forced_bos_token_id"

    @property
    def _config_has_target(self) -> bool:
        usual = (None, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.pad_token_id)
        return getattr(self.files.generation_config, self._target_setting) not in usual
