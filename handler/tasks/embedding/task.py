"""The embedding task. It gives what sentence-transformers gives for the same folder."""

import base64
import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from tokenizers import normalizers
from torch import Tensor

from ...adapters.bank import Adapter
from ...descriptions import EMBEDDING
from ...engine.single_pass.inputs import Readout, Text
from ...errors import BadRequest, ModelError
from ...messages import Json
from ...storage import FolderSource
from ...storage.progress import abridge
from ...text.sentence_chat import SentenceChat
from ...weights.sentence_modules import SentenceModules, TransformerSettings, read_embedder
from ..base import Options
from ..single_pass import MAX_CHARACTERS, SinglePassTask, Variant, Work, refuse_far_too_long, require_finite
from .floats import Floats
from .pooling import Pooler, unit_length


class EmbeddingOptions(Options):
    prompt: str | None = Field(None, max_length=MAX_CHARACTERS)
    token_ids: list[Annotated[int, Field(ge=0)]] | None = None
    prompt_name: str | None = None
    truncate: bool | None = None
    dimensions: int | None = Field(None, ge=1)
    normalize: bool | None = None
    encoding_format: Literal["float", "base64"] = "float"


class Embedding(SinglePassTask[Pooler]):
    description = EMBEDDING
    readout = Readout(lambda output: output.last_hidden_state, per_token=True)
    has_head = False
    options = EmbeddingOptions
    warm_up_instance: ClassVar[Json] = {"prompt": "Hello", "truncate": True}

    def read_variant(self, folder: Path, adapter: Adapter | None, tokenizer: Any) -> Variant[Pooler]:
        if hasattr(self.model, "decoder") and self.model.config.is_encoder_decoder:
            raise ModelError(f"{folder} is an encoder-decoder. Of those, only T5's family gives embeddings.")
        modules = read_embedder(FolderSource(folder))
        if adapter and not modules:
            pooler = self.base.head
        else:
            hidden_size = self.model.config.get_text_config().hidden_size
            pooler = Pooler(modules or self._default_modules(tokenizer), folder, hidden_size)
        settings = pooler.modules.transformer
        context = self.context_of(tokenizer, settings.max_seq_length)
        return Variant(
            adapter, _lowering(tokenizer) if settings.do_lower_case else tokenizer, context, pooler
        )

    def _default_modules(self, tokenizer: Any) -> SentenceModules:
        """What the library makes of a plain transformers folder."""
        config = self.model.config
        architecture = (config.architectures or [""])[0]
        causal = architecture.endswith("ForCausalLM") and getattr(config, "is_causal", True)
        chat = {"modality_config": {"message": {"method": "forward"}}} if tokenizer.chat_template else {}
        transformer = TransformerSettings.model_validate(chat)
        return SentenceModules(transformer, pooling=("lasttoken" if causal else "mean",))

    def describe(self) -> Json:
        pooler = self.default_variant.head
        return super().describe() | {
            "dimensions": pooler.dimensions,
            "pooling": list(pooler.modules.pooling),
            "normalized": pooler.normalizes,
            "prompt_names": [name for name, text in pooler.modules.prompts.items() if text],
        }

    def prepare(self, options: EmbeddingOptions) -> Work:
        variant, truncate = self.variant_for(options), self.truncates(options.truncate)
        pooler, skipped = variant.head, 0
        if (options.dimensions or 0) > pooler.dimensions:
            raise BadRequest(f"the model's vectors have only {pooler.dimensions}", "dimensions")
        if options.token_ids is not None:
            for name in ("prompt", "prompt_name"):
                if getattr(options, name) is not None:
                    raise BadRequest("give either this or token ids", name)
            ids = options.token_ids[: variant.context if truncate else None]
            text = self.checked(variant, self.text_of(variant, ids, None), "token_ids")
        elif options.prompt is None:
            raise BadRequest("give this or token_ids", "prompt")
        else:
            text, skipped = self._prompted(variant, options.prompt, options.prompt_name, truncate)
        pooled = replace(text, pool=partial(pooler.pool, skipped))
        return Work([pooled], partial(_result, pooler, options, len(text)))

    def _prompted(
        self, variant: Variant[Pooler], given: str, name: str | None, truncate: bool
    ) -> tuple[Text, int]:
        """The text after its named prompt, and how many of its first tokens pooling leaves out."""
        modules, tokenizer = variant.head.modules, variant.tokenizer
        if name is not None and name not in modules.prompts:
            raise BadRequest(
                f"unknown name; choose from: {abridge(list(modules.prompts), 20)}", "prompt_name"
            )
        prefix = modules.prompt(name)
        if chat := SentenceChat.of(modules.transformer, tokenizer, self.model.config.model_type):
            if not truncate:
                refuse_far_too_long(variant, given, "prompt")
            ids = chat.encode(prefix, {"user": given}, variant.context if truncate else None)
            return self.checked(variant, self.text_of(variant, ids, None)), 0
        text = self.checked(variant, self.encode(variant, prefix + given, None, truncate))
        if modules.include_prompt or not prefix:
            return text, 0
        ids = tokenizer(prefix, verbose=False)["input_ids"]
        skipped = len(ids) - (ids[-1] in tokenizer.all_special_ids)
        if skipped >= len(text):
            raise BadRequest("it holds no tokens after the model's own prompt", "prompt")
        return text, skipped


def _result(pooler: Pooler, options: EmbeddingOptions, tokens: int, outputs: list[Tensor]) -> Json:
    vector = pooler.project(outputs[0])[: options.dimensions]
    if options.normalize or (options.normalize is None and options.dimensions and pooler.normalizes):
        vector = unit_length(vector)
    values = require_finite(vector).numpy()
    if options.encoding_format == "base64":
        return {
            "embedding": base64.b64encode(values.astype("<f4").tobytes()).decode(),
            "prompt_tokens": tokens,
        }
    return {"embedding": Floats(values), "prompt_tokens": tokens}


def _lowering(tokenizer: Any) -> Any:
    """Lowering the text itself would also lower the special tokens in it."""
    if not tokenizer.is_fast:
        raise ModelError("do_lower_case needs a fast tokenizer; add a tokenizer.json to the model")
    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return tokenizer
