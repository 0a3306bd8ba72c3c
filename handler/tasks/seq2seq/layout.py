"""Where the parts of a decoder are, in the two families of encoder-decoder models that share steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .fusion import joined

Function = Callable[[Tensor], Tensor]

_T5_FAMILY = ("t5", "mt5", "umt5")
# By model type: whether a norm comes before its sublayer, rather than after the residual sum.
_BART_FAMILY = {"bart": False, "marian": False, "mbart": True, "m2m_100": True, "pegasus": True}


@dataclass(frozen=True)
class Attention:
    norm: Function
    # The query. In self-attention, the key and the value come beside it.
    project: Function
    output: Function
    scale: float
    # T5's score for each head and distance.
    bias: Tensor | None = None


@dataclass(frozen=True)
class Layer:
    own: Attention
    cross: Attention
    # The keys and values of the encoder's output, side by side.
    project_source: Function
    norm: Function
    feed_forward: Function


@dataclass(frozen=True)
class Layout:
    """All of it calls the model's own modules, so quantized layers and adapters work as they are."""

    # From each row's token and position.
    embed: Callable[[Tensor, Tensor], Tensor]
    layers: list[Layer]
    logits: Function
    norms_first: bool
    heads: int
    head_size: int


def layout_of(model: Any) -> Layout | None:
    if not type(model).__module__.startswith("transformers.models."):
        return None
    if model.config.model_type in _T5_FAMILY:
        return _t5_layout(model)
    return _bart_layout(model) if model.config.model_type in _BART_FAMILY else None


def _t5_layout(model: Any) -> Layout:
    decoder, config = model.get_decoder(), model.config
    layers, bias = [], None
    for block in decoder.block:
        own, cross, last = block.layer
        first, second = own.SelfAttention, cross.EncDecAttention
        if first.has_relative_attention_bias:
            farthest = config.relative_attention_max_distance
            bias = first.compute_bias(1, farthest + 1, past_seen_tokens=farthest)[0, :, 0]
            bias = bias.flip(1).float().contiguous()
        layers.append(
            Layer(
                Attention(own.layer_norm, joined(first.q, first.k, first.v), first.o, 1, bias),
                Attention(cross.layer_norm, second.q, second.o, 1),
                joined(second.k, second.v),
                last.layer_norm,
                last.DenseReluDense,
            )
        )
    scaled = (
        getattr(config, "scale_decoder_outputs", config.tie_word_embeddings) and config.model_type != "mt5"
    )
    scale = config.d_model**-0.5 if scaled else 1
    return Layout(
        lambda tokens, _: decoder.embed_tokens(tokens),
        layers,
        lambda hidden: model.lm_head(decoder.final_layer_norm(hidden) * scale),
        True,
        config.num_heads,
        config.d_kv,
    )


def _bart_layout(model: Any) -> Layout:
    decoder = model.get_decoder()

    def feed_forward(layer: Any, hidden: Tensor) -> Tensor:
        return layer.fc2(layer.activation_fn(layer.fc1(hidden)))

    def logits(hidden: Tensor) -> Tensor:
        scores = model.lm_head(decoder.layer_norm(hidden) if hasattr(decoder, "layer_norm") else hidden)
        return scores.add_(model.final_logits_bias) if hasattr(model, "final_logits_bias") else scores

    layers = []
    for layer in decoder.layers:
        own, cross = layer.self_attn, layer.encoder_attn
        project = joined(own.q_proj, own.k_proj, own.v_proj)
        layers.append(
            Layer(
                Attention(layer.self_attn_layer_norm, project, own.out_proj, own.scaling),
                Attention(layer.encoder_attn_layer_norm, cross.q_proj, cross.out_proj, cross.scaling),
                joined(cross.k_proj, cross.v_proj),
                layer.final_layer_norm,
                partial(feed_forward, layer),
            )
        )
    norms_first = _BART_FAMILY[model.config.model_type]
    return Layout(partial(_bart_embed, decoder), layers, logits, norms_first, own.num_heads, own.head_dim)


def _bart_embed(decoder: Any, tokens: Tensor, positions: Tensor) -> Tensor:
    table = decoder.embed_positions
    if decoder.config.model_type == "m2m_100":
        # As in fairseq: places count on from the padding token's id, and that token has none.
        placed = table.weights[
            torch.where(tokens == table.padding_idx, -1, positions) + table.padding_idx + 1
        ]
    else:
        placed = table.weight[positions + getattr(table, "offset", 0)]
    hidden = decoder.embed_tokens(tokens) * getattr(decoder, "embed_scale", 1) + placed
    return decoder.layernorm_embedding(hidden) if hasattr(decoder, "layernorm_embedding") else hidden
