"""How many tokens a model can read."""

from typing import Any

from ..errors import ModelError

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")
# For models that state no limit, such as BLOOM and Mamba.
_USUAL_CONTEXT = 8192
# For T5's relative positions, which state no limit. The encoder's memory grows with its square.
USUAL_SEQ2SEQ_CONTEXT = 2048


def context_length(config: Any, wanted: int | None) -> int:
    stated: int | None = next((size for key in _CONTEXT_KEYS if (size := getattr(config, key, None))), None)
    rope = getattr(config, "rope_parameters", None) or {}
    # The other kinds of RoPE scaling state the stretched length themselves.
    if stated and rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        stated = max(stated, int(rope["factor"] * (rope.get("original_max_position_embeddings") or stated)))
    if stated and wanted and wanted > stated:
        raise ModelError(f"max_model_len is {wanted}, but the model's context is {stated} tokens")
    return wanted or stated or _USUAL_CONTEXT


def seq2seq_length(config: Any, side: str, wanted: int | None) -> int:
    """The most tokens that the "encoder" or the "decoder" takes."""
    own = getattr(config, side, config)
    keys = (f"max_{side}_position_embeddings", "max_position_embeddings")
    positions = next((size for key in keys if (size := getattr(own, key, None))), None)
    return min(filter(None, (positions, wanted)), default=USUAL_SEQ2SEQ_CONTEXT)
