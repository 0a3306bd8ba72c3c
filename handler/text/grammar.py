"""Holding an answer to a JSON schema, with llguidance."""

import json
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..engine.sampling import Processor
from ..errors import BadRequest, UsageError, import_extra

MAX_SCHEMA_BYTES = 256 * 1024


class SchemaCompiler:
    """Reading the vocabulary takes about a second, so it is done once, for the first schema."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_tokens: Collection[int]) -> None:
        try:
            self._llguidance = import_extra("llguidance", "llguidance", "json_schema")
            read = import_extra("llguidance.hf", "llguidance", "json_schema").from_tokenizer
            self._vocabulary = read(tokenizer, max(vocabulary, len(tokenizer)), sorted(stop_tokens))
        except (UsageError, ValueError) as error:
            raise BadRequest(str(error), "json_schema") from None

    def compile(self, schema: dict[str, Any]) -> Processor:
        text = json.dumps(json.loads(json.dumps(schema), parse_float=_whole_if_possible))
        if len(text) > MAX_SCHEMA_BYTES:
            raise BadRequest(
                f"it has {len(text):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}", "json_schema"
            )
        matchers = self._llguidance.LLMatcher
        # With free white space, a model may write nothing else until its tokens run out.
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        try:
            matcher = matchers(
                self._vocabulary, matchers.grammar_from_json_schema(text, spacing), log_level=0
            )
        except ValueError as error:
            raise BadRequest(str(error), "json_schema") from None
        if matcher.is_error():
            raise BadRequest(matcher.get_error().partition("\n")[0], "json_schema")
        return _SchemaMask(matcher)


def _whole_if_possible(number: str) -> float:
    """Vertex's SDK sends every number as a float, and llguidance wants `minItems` to be an integer."""
    return int(number[:-2]) if number.endswith(".0") else float(number)


class _SchemaMask:
    """A processor that is called once for each token, in order."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._started = False

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if self._started:
            self._matcher.consume_token(int(tokens[0, -1]))
        self._started = True
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        # A matcher that has given up allows only a stop, which would pass off half an answer as whole.
        width = 0 if self._matcher.is_error() else min(len(allowed), scores.shape[1])
        masked = torch.full_like(scores, -torch.inf)
        masked[:, :width] = scores[:, :width].masked_fill(allowed[:width].to(scores.device) == 0, -torch.inf)
        return masked
