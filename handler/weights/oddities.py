"""Signs in the headers that a checkpoint may not fit its config, or an adapter its base.

Only the model's own layers can prove that, and building them takes seconds. So a sign is never a refusal.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from .configs import Config
from .header import Tensor
from .kind import architecture_of

_Shapes = dict[str, tuple[int, ...]]

_IN_LAYER = re.compile(r"(?P<stack>.+?)\.(?P<index>\d+)\.(?P<rest>.+)")
_LAYER_COUNT = re.compile("layers?$|depth|blocks")
_NORM = re.compile(r"norm|\bln_", re.IGNORECASE)
_TOKEN_TABLE = re.compile(r"\b(embed_(tokens|in)|word_embeddings|wte|shared)\.weight$")
_HEAD = re.compile(r"\b(lm_head|embed_out)\.weight$")
# What quantizers and PEFT leave beside a layer's weight.
_LEFTOVER = re.compile(r"\.(weight_\w+|input_scale|scales|q?zeros|lora_\w+|base_layer)\b")
# T5 has it in its first layer only.
_SHARED_BY_LAYERS = "relative_attention_bias"
_LORA = re.compile(r"(.+)\.lora_([AB])\.weight")


def is_odd_checkpoint(tensors: list[Tensor], config: Config) -> bool:
    """For weights that are not quantized."""
    inner = config.get("text_config")
    text = config | inner if isinstance(inner, dict) else config
    # A config that leaves its sizes to the defaults gives nothing to compare with.
    if not (tensors and (counts := set(_layer_counts(config)))):
        return False
    has_leftovers = any(_LEFTOVER.search(each.name) for each in tensors)
    return has_leftovers or _has_odd_layers(tensors, counts, text) or _has_odd_ends(tensors, text)


def _has_odd_layers(tensors: list[Tensor], counts: set[int], config: Config) -> bool:
    """Whether a layer is missing or extra, or differs from its like by a tensor or a shape."""
    stacks: dict[str, dict[int, _Shapes]] = defaultdict(lambda: defaultdict(dict))
    for tensor in tensors:
        if (place := _IN_LAYER.fullmatch(tensor.name)) and _SHARED_BY_LAYERS not in tensor.name:
            stacks[place["stack"]][int(place["index"])][place["rest"]] = tensor.shape
    if not stacks:
        return False
    # Smaller stacks, such as a projector's, follow no rule.
    layers = max(stacks.values(), key=lambda stack: sum(map(len, stack.values())))
    if len(layers) != max(layers) + 1 or len(layers) not in counts:
        return True
    types, sharing = config.get("layer_types"), config.get("num_kv_shared_layers")
    alike: dict[tuple[str, bool], list[_Shapes]] = defaultdict(list)
    for index, layer in layers.items():
        layer_type = str(types[index : index + 1]) if isinstance(types, list) else ""
        alike[layer_type, type(sharing) is int and index >= len(layers) - sharing].append(layer)
    return any(map(_differ, alike.values()))


def _differ(layers: list[_Shapes]) -> bool:
    """A dense layer and one with experts each have names of their own, which is no fault."""
    kinds = set(map(frozenset, layers))
    shapes = {each for layer in layers for each in layer.items()}
    return any(one < other for one in kinds for other in kinds) or len(shapes) > len(dict(shapes))


def _layer_counts(config: Config) -> Iterator[int]:
    """DeepSeek and GLM save their multi-token prediction heads as further layers."""
    further = config.get("num_nextn_predict_layers")
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _layer_counts(value)
        elif type(value) is int and _LAYER_COUNT.search(key):
            yield from (value, value + further) if type(further) is int else (value,)


def _has_odd_ends(tensors: list[Tensor], config: Config) -> bool:
    """Whether the embedding, the last norm or the head is missing or has another size."""
    outer = [each for each in tensors if not _IN_LAYER.fullmatch(each.name)]
    tables, heads, norms = (
        [each for each in outer if pattern.search(each.name)] for pattern in (_TOKEN_TABLE, _HEAD, _NORM)
    )
    if any(config.get("vocab_size") not in (None, *each.shape) for each in (*tables, *heads)):
        return True
    if not (architecture_of(config) or "").endswith(("ForCausalLM", "LMHeadModel")):
        return False
    layers_have_biases = any(
        each.name.endswith(".bias") and _IN_LAYER.fullmatch(each.name) and _NORM.search(each.name)
        for each in tensors
    )
    return (
        not (tables and norms)
        or config.get("hidden_size") not in (None, *tables[0].shape)
        or (config.get("tie_word_embeddings") is False and not heads)
        or layers_have_biases != any(each.name.endswith(".bias") for each in norms)
    )


def is_odd_adapter(adapter: list[Tensor], config: Config, base: list[Tensor], quantized: bool) -> bool:
    """Whether a LoRA pair is incomplete, has another rank, or finds no layer of its size in the base."""
    # Classes differ in what they call a stack, so only the layer's number and the rest are compared.
    sizes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for tensor in base:
        if module := _in_layer(tensor.name.rpartition(".")[0]):
            sizes[module].add(tuple(sorted(tensor.shape)))
    pairs: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for tensor in adapter:
        if part := _LORA.fullmatch(tensor.name):
            pairs[part[1]][part[2]] = tensor.shape
    if not pairs and any("lora_" in tensor.name for tensor in adapter):
        return True
    for name, pair in pairs.items():
        match pair:
            case {"A": (rank, inputs), "B": (outputs, same)} if rank == same:
                if rank != config.get("r") and not config.get("rank_pattern"):
                    return True
            case _:
                return True
        if base and (module := _in_layer(name)):
            found = sizes[module]
            if not found or not (quantized or tuple(sorted((inputs, outputs))) in found):
                return True
    return False


def _in_layer(name: str) -> str | None:
    place = _IN_LAYER.fullmatch(name)
    return place and f"{place['index']}.{place['rest']}"
