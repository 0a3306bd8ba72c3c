"""One answer in the making, and what an engine does with it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

from ..errors import MarulaError
from ..messages import Json

if TYPE_CHECKING:
    from torch import Tensor

    from ..adapters.bank import Adapter
    from ..models.vision import TileInputs
    from .beam_search import BeamSearch
    from .sampling import SampledToken, SamplingParams


class Status(Enum):
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


class Image(Protocol):
    # The same only for the same image, so that a cached prefix is reused only then.
    digest: bytes

    def tiles(self) -> "list[TileInputs] | None":
        """What the vision tower takes, or None while that is being made on another thread."""

    def release(self) -> None:
        """Free the tiles, until they are asked for again."""


@dataclass(eq=False)
class ImageSpan:
    """The tokens of a prompt whose embeddings are the features of one tile of an image."""

    # Rising. There may be others between them, such as the ends of an image's rows.
    positions: list[int]
    image: Image
    tile: int
    is_last_tile: bool
    # Its tokens also attend to its later ones, so no chunk may end inside it.
    bidirectional: bool
    # Held while its tokens are being computed.
    features: "Tensor | None" = None

    @property
    def start(self) -> int:
        return self.positions[0]

    @property
    def stop(self) -> int:
        return self.positions[-1] + 1


@dataclass(eq=False)
class Sequence:
    # The prompt, then the tokens sampled so far.
    tokens: list[int]
    max_tokens: int
    sampling: "SamplingParams"
    adapter: "Adapter | None" = None
    # Only sequences with the same salt share cached prefixes.
    cache_salt: bytes = b""
    # If it is a list, the engine fills it up, until it has an entry for each prompt token but the first.
    prompt_logprobs: "list[SampledToken] | None" = None
    images: tuple[ImageSpan, ...] = ()
    # [axis, prompt token], where RoPE's positions are not 0, 1, 2... The answer goes on from the highest.
    position_ids: list[list[int]] | None = None
    # The encoder's input, in an encoder-decoder. `tokens` are then the decoder's.
    source: list[int] = field(default_factory=list)
    # With one, the engine runs a copy for each beam, and gives the best one's tokens at the end.
    beam_search: "BeamSearch | None" = None
    prompt_length: int = field(init=False)
    status: Status = Status.WAITING
    # Why the engine has dropped it, if a step gives it back with no tokens.
    failure: MarulaError | None = None
    # The first `computed` tokens are in the cache.
    computed: int = 0
    # When it was first scheduled, by time.monotonic(), and how much of its prompt was found cached.
    started_at: float | None = None
    cached_tokens: int = 0
    # The length for which RoPE is scaled, if that depends on a length and the sequence is long enough.
    rope_length: int = 0
    # For each full block, a digest of all that its keys and values depend on.
    digests: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.position_shift = (
            max(map(max, self.position_ids)) + 1 - len(self.tokens) if self.position_ids else 0
        )

    def images_within(self, start: int, stop: int) -> list[ImageSpan]:
        return [span for span in self.images if span.start < stop and span.stop > start]

    @property
    def tokens_left(self) -> int:
        return self.prompt_length + self.max_tokens - len(self.tokens)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def needs_scores(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def rows_before_scoring(self) -> int:
        """How many of its uncomputed tokens come before the first whose logits score a prompt token."""
        return len(self.prompt_logprobs or ()) - self.computed if self.needs_scores else self.uncomputed


@dataclass
class Chunk:
    """The rows of one sequence in a step: its next uncomputed tokens, then draft tokens."""

    sequence: Sequence
    count: int
    draft: list[int] = field(default_factory=list)
    # Whether it reaches the sequence's end, so that a token is sampled.
    samples: bool = field(init=False)
    # How many rows before the sampled one score the prompt token that follows them.
    scored_rows: int = field(init=False)

    def __post_init__(self) -> None:
        self.samples = self.count == self.sequence.uncomputed
        self.scored_rows = max(0, self.count - self.samples - self.sequence.rows_before_scoring)

    @property
    def images(self) -> list[ImageSpan]:
        sequence = self.sequence
        if not sequence.images or sequence.computed >= sequence.prompt_length:
            return []
        return sequence.images_within(sequence.computed, sequence.computed + self.count)

    @property
    def rows(self) -> int:
        return self.count + len(self.draft)

    @property
    def sampled_rows(self) -> int:
        return 1 + len(self.draft) if self.samples else 0

    @property
    def logit_rows(self) -> int:
        """They are always its last rows."""
        return self.scored_rows + self.sampled_rows


class Engine(Protocol):
    """It knows nothing of text: whoever reads a step's tokens removes the sequences that they finish."""

    # The most tokens that one sequence may have.
    context_length: int

    def check_room(self, sequence: Sequence) -> None:
        """Raise BadRequest if the cache could never hold it. Any thread may ask."""

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self) -> list[tuple[Sequence, list["SampledToken"]]]: ...

    def update_adapters(self) -> None:
        """Called after the adapter bank has changed."""

    def describe(self) -> Json:
        """Its `path`, whether it has `cuda_graphs`, and the `reason` if it is not the fastest."""

    def stats(self) -> dict[str, float]: ...
