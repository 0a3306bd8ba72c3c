"""The text-classification task: encoders and decoders, with a head from the base or from each adapter."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from ...adapters.bank import Adapter
from ...descriptions import CANNOT_RERANK, TEXT_CLASSIFICATION
from ...engine.single_pass.inputs import Readout, Text
from ...errors import BadRequest
from ...messages import Json
from ...text.truncation import encode_truncated, enough_of
from ..base import Options
from ..single_pass import MAX_CHARACTERS, SinglePassTask, Variant, Work, refuse_far_too_long
from .labels import Labels
from .reranking import Reranking
from .zero_shot import MAX_CANDIDATES, entailment_index, hypotheses, split_at_commas, zero_shot_result

_Candidates = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1000)]],
    Field(min_length=1, max_length=MAX_CANDIDATES),
    BeforeValidator(split_at_commas),
]


class ClassificationOptions(Options):
    prompt: str = Field(max_length=MAX_CHARACTERS)
    text_pair: str | None = Field(None, max_length=MAX_CHARACTERS)
    truncate: bool | None = None
    # With this, `prompt` is a document, and the result is its relevance.
    query: str | None = Field(None, max_length=MAX_CHARACTERS)
    candidate_labels: _Candidates | None = None
    hypothesis_template: str | None = Field(None, max_length=1000)
    multi_label: bool = False


@dataclass(frozen=True)
class _Head:
    labels: Labels
    reranking: Reranking


class TextClassification(SinglePassTask[_Head]):
    description = TEXT_CLASSIFICATION
    readout = Readout(lambda output: output.logits)
    options = ClassificationOptions
    warm_up_instance: ClassVar[Json] = {"prompt": "Hello", "truncate": True}

    def read_variant(self, folder: Path, adapter: Adapter | None, tokenizer: Any) -> Variant[_Head]:
        model_type = self.model.config.model_type
        if adapter is None:
            labels = Labels.of(self.model.config.id2label, self.model.config.problem_type)
            head = _Head(labels, Reranking().updated_by(folder, tokenizer, model_type))
            return Variant(None, tokenizer, self.context_of(tokenizer), head)
        labels = self.base.head.labels.for_adapter(folder, adapter.output_size)
        head = _Head(labels, self.base.head.reranking.updated_by(folder, tokenizer, model_type))
        return Variant(adapter, tokenizer, self.base.context, head)

    def describe(self) -> Json:
        usable = [*self.variants.values(), *([] if self.heads.lacking else [self.base])]
        labels = [each.head.labels for each in usable]
        able = {
            # Any adapter under the root may turn out to have one output.
            "rerank": self.spec.settings.adapter_root or any(len(each.names) == 1 for each in labels),
            "zero-shot": any(entailment_index(each) is not None for each in labels),
        }
        features = [name for name, is_able in able.items() if is_able]
        return super().describe() | {"features": features, "labels": self.default_variant.head.labels.names}

    def prepare(self, options: ClassificationOptions) -> Work:
        variant, truncate = self.variant_for(options), self.truncates(options.truncate)
        ways = ("text_pair", "query", "candidate_labels")
        if len(given := [name for name in ways if getattr(options, name) is not None]) > 1:
            raise BadRequest(f"give either this or {given[0]}", given[1])
        if options.candidate_labels:
            return self._zero_shot(variant, options, options.candidate_labels, truncate)
        for name in ("hypothesis_template", "multi_label"):
            if getattr(options, name):
                raise BadRequest("it applies only with candidate_labels", name)
        if options.query is not None:
            return self._rerank(variant, options.query, options.prompt, truncate)
        text = self.checked(variant, self.encode(variant, options.prompt, options.text_pair, truncate))
        return Work([text], lambda outputs: variant.head.labels.result(outputs[0]))

    def _rerank(self, variant: Variant[_Head], query: str, document: str, truncate: bool) -> Work:
        reranking, count = variant.head.reranking, len(variant.head.labels.names)
        if count != 1 or reranking.refusal:
            reason = reranking.refusal or f"it has {count} outputs, and a reranker has one"
            raise BadRequest(f"{CANNOT_RERANK}: {reason}", "query")
        variant = replace(variant, context=min(variant.context, reranking.max_length or variant.context))
        if not truncate:
            refuse_far_too_long(variant, query, "query")
            refuse_far_too_long(variant, document, "prompt")
        if reranking.chat:
            texts = {"query": query, "document": document}
            ids = reranking.chat.encode(reranking.prompt, texts, variant.context if truncate else None)
            text = self.text_of(variant, ids, None)
        else:
            text = self._plain_pair(variant, reranking.prompt + query, document, truncate)
        return Work([self.checked(variant, text)], lambda outputs: reranking.result(outputs[0]))

    def _plain_pair(self, variant: Variant[_Head], query: str, document: str, truncate: bool) -> Text:
        text = self.encode(variant, query, document, truncate)
        if not document and len(text) < variant.context - 1:
            # transformers takes an empty second text for none, except in a batch, which CrossEncoder sends.
            rows = variant.tokenizer([query], [""], verbose=False)
            text = self.text_of(variant, rows["input_ids"][0], rows.get("token_type_ids", [None])[0])
        return text

    def _zero_shot(
        self, variant: Variant[_Head], options: ClassificationOptions, candidates: list[str], truncate: bool
    ) -> Work:
        tokenizer, labels = variant.tokenizer, variant.head.labels
        sentences = hypotheses(labels, candidates, options.hypothesis_template)
        if not truncate:
            refuse_far_too_long(variant, options.prompt, "prompt")
        premise = enough_of(tokenizer, options.prompt, variant.context) if truncate else options.prompt

        def pair(hypothesis: str) -> Text:
            if not truncate:
                return self.encode(variant, premise, hypothesis, False)
            encoded = encode_truncated(tokenizer, premise, hypothesis, variant.context, only_first=True)
            return self.text_of(variant, encoded["input_ids"], encoded.get("token_type_ids"))

        rows = tokenizer(sentences, verbose=False)["input_ids"]
        for ids in rows:
            self.check_tokens(variant, ids, "candidate_labels")
        longest, hypothesis = max(zip(map(len, rows), sentences, strict=True))
        if longest + tokenizer.num_special_tokens_to_add(pair=True) >= variant.context:
            reason = (
                f"one makes a hypothesis of {longest} tokens, and the model reads {variant.context} in all"
            )
            raise BadRequest(reason, "candidate_labels")
        self.checked(variant, pair(hypothesis))
        # Each pair is made when its turn comes, since all of them hold the whole text.
        return Work(map(pair, sentences), partial(zero_shot_result, labels, candidates, options.multi_label))
