"""Models of real shapes with random weights, named `random:SHAPE`. Their words are w0, w1 and so on."""

import random
from pathlib import Path
from typing import Any

PREFIX = "random:"
_END_OF_TEXT = 2


def _shape(model_type: str, hidden: int, layers: int, heads: tuple[int, int], **rest: Any) -> dict[str, Any]:
    """`heads` is those of queries, and those of keys and values."""
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "max_position_embeddings": 32768}
    sizes |= {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    return {"model_type": model_type, "eos_token_id": _END_OF_TEXT} | sizes | rest


_SMALL = {"vocab_size": 49152, "tie_word_embeddings": True}
_LARGE = {"vocab_size": 128256}
_TIED = _LARGE | {"tie_word_embeddings": True}
# All that sets Granite apart from Llama.
_MULTIPLIERS = {"embedding_multiplier": 12.0, "attention_multiplier": 1 / 64}
_MULTIPLIERS |= {"residual_multiplier": 0.22, "logits_scaling": 8.0}
_EIGHT_EXPERTS = {"num_experts_per_tok": 8, "norm_topk_prob": True}

SHAPES = {
    "tiny": _shape("llama", 128, 1, (2, 1), intermediate_size=128, vocab_size=1024),
    "llama-135m": _shape("llama", 576, 30, (9, 3), intermediate_size=1536, **_SMALL),
    "granite-135m": _shape("granite", 576, 30, (9, 3), intermediate_size=1536, **_SMALL, **_MULTIPLIERS),
    # Qwen3.5-0.8B at half its width, with 16 of its 24 layers.
    "qwen3.5-110m": _shape("qwen3_5_text", 512, 16, (4, 1), intermediate_size=1792, head_dim=256, **_SMALL)
    | {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "qwen3-moe-330m": _shape("qwen3_moe", 512, 12, (8, 2), **_SMALL, **_EIGHT_EXPERTS)
    | {"num_experts": 64, "moe_intermediate_size": 256},
    "llama-1b": _shape("llama", 2048, 16, (32, 8), intermediate_size=8192, **_TIED),
    "llama-8b": _shape("llama", 4096, 32, (32, 8), intermediate_size=14336, **_LARGE),
    "granite-3b": _shape("granite", 2048, 40, (32, 8), intermediate_size=8192, **_TIED, **_MULTIPLIERS),
    # These two have fewer layers than Qwen3-30B-A3B and Qwen3-Next, so that two servers fit on one GPU.
    "qwen3-moe-8b": _shape("qwen3_moe", 2048, 12, (32, 4), head_dim=128, **_LARGE, **_EIGHT_EXPERTS)
    | {"num_experts": 128, "moe_intermediate_size": 768},
    "qwen3-next-2b": _shape("qwen3_next", 2048, 8, (16, 2), num_experts=64, **_LARGE, **_EIGHT_EXPERTS),
}


def is_random(model: str) -> bool:
    return model.startswith(PREFIX)


def words(model: str, draw: random.Random, count: int) -> str:
    """Each word is one token."""
    vocabulary = SHAPES[model.removeprefix(PREFIX)]["vocab_size"]
    return " ".join(f"w{draw.randrange(_END_OF_TEXT + 1, vocabulary)}" for _ in range(count))


def write(model: str, target: Path) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    config = transformers.AutoConfig.for_model(**SHAPES[model.removeprefix(PREFIX)])
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(target)
    torch.cuda.empty_cache()
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=f"w{_END_OF_TEXT}")
    wrapped.save_pretrained(target)
