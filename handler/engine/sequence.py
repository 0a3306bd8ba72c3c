"""One answer in the making, and what an engine does with it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from ..adapters.bank import Adapter
    from .sampling import SampledToken, SamplingParams


@dataclass(eq=False)
class Sequence:
    # The prompt, then the tokens chosen so far.
    tokens: list[int]
    max_tokens: int
    sampling: "SamplingParams"
    adapter: "Adapter | None" = None
    # Only sequences with the same salt share cached prefixes.
    cache_salt: bytes = b""
    prompt_length: int = field(init=False)

    # The first `computed` tokens have their keys and values in `blocks`.
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    # For each full block, a digest of the adapter and of all tokens up to the block's end.
    digests: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def tokens_left(self) -> int:
        return self.prompt_length + self.max_tokens - len(self.tokens)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed


@dataclass
class Chunk:
    """The rows of one sequence in a step: its next uncomputed tokens, then guesses at those that follow."""

    sequence: Sequence
    count: int
    draft: list[int] = field(default_factory=list)
    # Whether it reaches the sequence's end, so that a token is chosen.
    chooses: bool = field(init=False)

    def __post_init__(self) -> None:
        self.chooses = self.count == self.sequence.uncomputed

    @property
    def rows(self) -> int:
        return self.count + len(self.draft)

    @property
    def logit_rows(self) -> int:
        return 1 + len(self.draft) if self.chooses else 0


class Engine(Protocol):
    """It knows nothing of text: whoever reads a step's choices removes the sequences that they finish."""

    # The most tokens that one sequence may have.
    context_length: int

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self) -> list[tuple[Sequence, list["SampledToken"]]]: ...

    def update_adapters(self) -> None:
        """Called after the adapter bank has changed."""

    def stats(self) -> dict[str, float]: ...
