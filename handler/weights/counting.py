"""Counts parameters from tensor names and shapes, as the loaded model would."""

import re
from collections import Counter
from dataclasses import dataclass

from .configs import Config
from .header import DTYPE_BITS, Tensor

# Buffers, and what quantizers store beside the weights.
_NO_PARAMETER = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias|final_logits_bias|num_batches_tracked"
    r"|running_mean|running_var|qzeros|scales|g_idx|SCB|weight_format|\w+_proj_scales|[kv]_scale"
    r"|(weight|input|activation)_(scale|scale_inv|shape|zero_point|g_idx))$|\.weight\.\w"
)
_PACKED = re.compile(r"\.(qweight|weight_packed|\w+_proj_blocks)$")
_TOKEN_TABLE = re.compile(
    r"(^|\.)(lm_head|embed_out|shared|wte|embed_tokens|embed_in|word_embeddings|embeddings"
    r"|predictions\.decoder|lm_head\.decoder|vocab_projector)\.weight$"
)
_NOT_QUANTIZED_ON_LOAD = re.compile(r"embed|wpe|classifier|score")


@dataclass
class Count:
    parameters: int
    # Those in the linear layers that 8-bit and 4-bit modes shrink.
    quantizable: int
    # How many parameters are stored in each dtype.
    dtypes: Counter[str]
    # Those of a mixture's experts, which bitsandbytes leaves as they are.
    experts: int = 0


def count_parameters(tensors: list[Tensor], config: Config) -> Count:
    """Tied weights count once, and packed ones at the number that they unpack to."""
    stored = config.get("quantization_config")
    bits = _packed_bits(stored) if isinstance(stored, dict) else None
    bits = bits if isinstance(bits, int) and bits > 0 else 4
    nibbles = {
        tensor.name.partition(".quant_state.")[0] for tensor in tensors if ".quant_state." in tensor.name
    }
    count, tables = Count(0, 0, Counter()), set()
    for tensor in tensors:
        # GPT-2's causal mask is named like a bias.
        if _NO_PARAMETER.search(tensor.name) or (tensor.name.endswith(".bias") and len(tensor.shape) == 4):
            continue
        is_table = _TOKEN_TABLE.search(tensor.name)
        if is_table:
            own_head = config.get("tie_word_embeddings") is False and re.search("lm_head|_out", is_table[0])
            if (tensor.shape, bool(own_head)) in tables:
                continue
            tables.add((tensor.shape, bool(own_head)))
        parameters = tensor.elements
        if tensor.name in nibbles or _PACKED.search(tensor.name):
            parameters = parameters * DTYPE_BITS[tensor.dtype] // bits
        else:
            count.dtypes[tensor.dtype] += parameters
        count.parameters += parameters
        if ".experts." in tensor.name and not tensor.name.endswith("bias"):
            count.experts += parameters
        elif len(tensor.shape) == 2 and not is_table and not _NOT_QUANTIZED_ON_LOAD.search(tensor.name):
            count.quantizable += parameters
    return count


def _packed_bits(stored: Config) -> object:
    """compressed-tensors states the bits for each group of layers."""
    groups = stored.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(weights := group.get("weights"), dict):
            return weights.get("num_bits")
    return stored.get("bits")
