"""Lets a recording's beams share one copy of Whisper's cross-attention keys and values.

`generate` would compute them for each beam, and copy them all again after each token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from ...transformers_internals import keep_encoder_outputs_unexpanded


def share_cross_attention(model: Any) -> None:
    decoder = model.get_decoder()
    for layer in decoder.layers:
        layer.encoder_attn.forward = partial(_beams_as_queries, layer.encoder_attn.forward)
    # A static cache makes `generate` compile the decoder.
    decoder.register_forward_hook(torch.compiler.disable(_pin_cross_attention))
    keep_encoder_outputs_unexpanded(model)


def _beams_as_queries(
    attend: Callable[..., Any], states: Tensor, key_value_states: Tensor, **options: Any
) -> tuple[Tensor, Any]:
    """Queries do not see each other here, so a recording's beams can lie in one row."""
    rows = states.reshape(len(key_value_states), -1, states.shape[-1])
    output, weights = attend(rows, key_value_states=key_value_states, **options)
    if weights is not None:
        # Word timestamps read these beam by beam.
        weights = weights.unflatten(2, (-1, states.shape[1])).transpose(1, 2).flatten(0, 1)
    return output.reshape(states.shape), weights


def _pin_cross_attention(decoder: Any, inputs: Any, output: Any) -> None:
    """A beam only ever takes the place of one of the same recording."""
    if isinstance(cache := output.cache, EncoderDecoderCache):
        cache.cross_attention_cache.reorder_cache = lambda _: None
