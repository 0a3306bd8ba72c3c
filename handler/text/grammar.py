"""Holding an answer to a JSON schema or a Lark grammar, with llguidance. Any thread may compile."""

import json
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.sampling import Processor
from ..errors import BadRequest, Overloaded, UsageError, import_extra
from .answer_grammar import AnswerGrammar
from .schemas import MAX_PROPERTIES, MAX_SCHEMA_BYTES, InexactConstant, enforceable

# A compiled grammar takes 100 to 300 times the memory of its text. This is the text of all that are in use.
MAX_LIVE_BYTES = 4 * 2**20
_LEAST_BYTES = 2048
# Each optional property that may come next is four items of the parser.
_MOST_ITEMS = 4 * MAX_PROPERTIES + 100
# A mask may take 2 ms with this many subschemas, and 60 ms with ten times as many.
_FEW_SUBSCHEMAS = 500
# How many stay compiled after their last request.
_KEPT = 8
# llguidance's recursion overflows a usual stack, which kills the process. Unused stack costs no memory.
_STACK_BYTES = 128 * 2**20
_stack_size_lock = threading.Lock()


class _Grammar:
    """Compiled once, by the first thread that needs it. Each answer gets a copy of `matcher`."""

    def __init__(self, source: str) -> None:
        self.size = min(max(len(source), _LEAST_BYTES), MAX_SCHEMA_BYTES)
        self.subschemas = source.count("{")
        self.lock = threading.Lock()
        self.matcher: Any = None


class SchemaCompiler:
    """Reading the vocabulary takes about a second, so it is done once, for the first schema."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_tokens: Collection[int]) -> None:
        try:
            self._llguidance = llguidance = import_extra("llguidance", "llguidance", "json_schema")
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise ValueError("it needs a model whose tokenizer has a tokenizer.json")
            size, stops = max(vocabulary, len(tokenizer)), sorted(stop_tokens)
            started = time.thread_time()
            own = llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), size, stops, slices=[])
            # Each reading holds the GIL throughout, so the model's steps get a turn between the two.
            time.sleep((time.thread_time() - started) / 2)
            plain = llguidance.TokenizerWrapper(_PlainText(own))
            self._vocabulary = llguidance.LLTokenizer(plain, size, stops)
        except (UsageError, ValueError) as error:
            raise BadRequest(str(error), "json_schema") from None
        self._lock = threading.Lock()
        self._live: weakref.WeakValueDictionary[str, _Grammar] = weakref.WeakValueDictionary()
        self._recent: deque[_Grammar] = deque(maxlen=_KEPT)

    def compile(self, schema: dict[str, Any], field: str = "json_schema") -> Processor:
        def convert() -> Any:
            try:
                return self._llguidance.LLMatcher.grammar_from_json_schema(enforceable(schema, field))
            except InexactConstant:
                spelled = AnswerGrammar({}, None)
                lark = spelled.lark("closed", [spelled.json_answer(schema)])
                return self._llguidance.LLMatcher.grammar_from_lark(lark)

        return self._mask(json.dumps(schema), convert, field)

    def compile_lark(self, lark: str, field: str) -> Processor:
        """Each schema in it must be `%json` and what `enforceable` gives. `<[7]>` is the special token 7."""
        return self._mask(lark, partial(self._llguidance.LLMatcher.grammar_from_lark, lark), field)

    def is_special(self, token: int) -> bool:
        """Whether a grammar must name this token by its id, because no text matches it."""
        return bool(self._vocabulary.is_special_token(token))

    def _mask(self, source: str, convert: Callable[[], str], field: str) -> Processor:
        with self._lock:
            if (grammar := self._live.get(source)) is None:
                if sum(each.size for each in self._live.values()) > MAX_LIVE_BYTES:
                    raise Overloaded("too many different schemas are in use; try again, with fewer at once")
                grammar = self._live[source] = _Grammar(source)
        with grammar.lock:
            if grammar.matcher is None:
                try:
                    matcher = _on_deep_stack(partial(self._matcher, convert()))
                except ValueError as error:
                    raise BadRequest(str(error), field) from None
                if matcher.is_error():
                    raise BadRequest(matcher.get_error().partition("\n")[0][:300], field)
                grammar.matcher = matcher
                self._recent.append(grammar)
        return GrammarMask(grammar)

    def _matcher(self, grammar: str) -> Any:
        limits = self._llguidance.LLParserLimits(max_items_in_row=_MOST_ITEMS)
        matcher = self._llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        # The first mask is the slowest, and copies inherit its work.
        matcher.compute_bitmask()
        return matcher


def _on_deep_stack(work: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1, "marula-grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()


class _PlainText:
    """A vocabulary as llguidance's `TokenizerWrapper` takes it, in which text stays text.

    llguidance tokenizes the text that a grammar forces. The model's tokenizer would read `</s>` in it as the
    end token, and may normalize, pad or cut it, or add a space.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Any) -> None:
        self._vocabulary = vocabulary
        every = range(vocabulary.vocab_size)
        self.eos_token_id = vocabulary.eos_token
        self.tokens = [vocabulary.decode_bytes([token]) for token in every]
        self._special = {*filter(vocabulary.is_special_token, every), *vocabulary.eos_tokens}
        self.special_token_ids = sorted(self._special)

    def __call__(self, text: bytes) -> list[int]:
        tokens: list[int] = self._vocabulary.tokenize_bytes(text)
        if not self._special.isdisjoint(tokens) or self._vocabulary.decode_bytes(tokens) != text:
            tokens = self._vocabulary.greedy_tokenize(text.decode())
        return tokens


class GrammarMask:
    """A processor that is called once for each token, in order."""

    def __init__(self, grammar: _Grammar) -> None:
        self._grammar = grammar
        self._matcher: Any = None

    @property
    def batch_share(self) -> float:
        """The part of a batch that its answer counts as, since its masks are made within the step."""
        subschemas = self._grammar.subschemas
        return subschemas / (2 * MAX_PROPERTIES) if subschemas > _FEW_SUBSCHEMAS else 0

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if self._matcher is None:
            # Only now, so that a job which waits holds no copy.
            self._matcher = self._grammar.matcher.deep_copy()
        else:
            self._matcher.consume_token(int(tokens[0, -1]))
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        # A matcher that has given up allows only a stop, which would pass off half an answer as whole.
        width = 0 if self._matcher.is_error() else min(len(allowed), scores.shape[1])
        masked = torch.full_like(scores, -torch.inf)
        masked[:, :width] = scores[:, :width].masked_fill(allowed[:width].to(scores.device) == 0, -torch.inf)
        return masked
