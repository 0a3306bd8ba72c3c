"""Tiny random encoder-decoder models, and the answers of transformers' `generate`."""

import json
import tempfile
from pathlib import Path

import sentencepiece
import torch
import transformers
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from tests import tiny

POSITIONS = 320
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
_BART = {"d_model": 32, "init_std": 0.5, "decoder_start_token_id": 2} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
}
_PLACED = _BART | {"max_position_embeddings": POSITIONS}
_GATED = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
# By the name that tests use: the model type and its shape.
KINDS = {
    "t5": ("t5", _T5),
    "madlad": ("t5", _GATED),
    "mt5": ("mt5", _GATED),
    "umt5": ("umt5", _GATED),
    "bart": ("bart", _PLACED),
    "mbart": ("mbart", _PLACED | {"scale_embedding": True}),
    "mbart25": ("mbart", _PLACED),
    "marian": ("marian", _PLACED | {"scale_embedding": True}),
    "pegasus": ("pegasus", _PLACED),
    "nllb": ("m2m_100", _PLACED | {"scale_embedding": False}),
    "m2m100": ("m2m_100", _PLACED | {"scale_embedding": False}),
    "blenderbot": ("blenderbot", _PLACED),
}


def _pieces():
    words = sorted({f"▁{word}" for word in tiny.TEXT.split()})
    return ["▁", *sorted(set(tiny.TEXT) - {" "}), *words]


def _m2m100_tokenizer(scratch):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.TEXT.split(". ")),
        model_prefix=scratch / "pieces",
        vocab_size=80,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(str(scratch / "pieces.model"))
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *map(model.id_to_piece, range(3, len(model)))]
    (scratch / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    files = str(scratch / "vocab.json"), str(scratch / "pieces.model")
    # Published checkpoints list their languages as special tokens.
    languages = list(transformers.M2M100Tokenizer(*files).lang_token_to_id)
    return transformers.M2M100Tokenizer(*files, additional_special_tokens=languages)


def _tokenizer(kind, scratch):
    if kind == "m2m100":
        return _m2m100_tokenizer(scratch)
    if kind == "nllb":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *_pieces()]
        return transformers.NllbTokenizer(
            vocab={piece: index for index, piece in enumerate(pieces)},
            extra_special_tokens=["eng_Latn", "fra_Latn", "deu_Latn"],
        )
    if kind in ("mbart", "mbart25"):
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *_pieces()]
        tokenizer_class = transformers.MBart50Tokenizer if kind == "mbart" else transformers.MBartTokenizer
        return tokenizer_class(vocab=[(piece, -1.0) for piece in pieces])
    if "d_kv" in KINDS[kind][1]:
        tags = ["<2de>", "<2fr>", "<2zh_Hant>"] if kind == "madlad" else []
        pieces = ["<pad>", "</s>", "<unk>", *tags, *_pieces()]
        return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    return tiny.tokenizer()


def seq2seq_lm(folder, kind="t5", seed=0, **generation):
    """Save a model of one of the KINDS, with `generation` in its generation_config.json."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = _tokenizer(kind, Path(scratch))
        tokenizer.save_pretrained(folder)
    model_type, shape = KINDS[kind]
    size = max([*tokenizer.get_vocab().values(), *getattr(tokenizer, "lang_code_to_id", {}).values()]) + 1
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "eos")}
    torch.manual_seed(seed)
    model = AutoModelForSeq2SeqLM.from_config(
        AutoConfig.for_model(model_type, vocab_size=size, **shape | special)
    )
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.ndim == 1 or name == "final_logits_bias":
            tensor.data += 0.03 * torch.randn_like(tensor)
        # Sharp, strong layers make each token depend on the source and on all tokens before it.
        elif name.endswith((".o.weight", ".wo.weight", "relative_attention_bias.weight")):
            tensor.data *= 12
        elif name.endswith(".q.weight"):
            tensor.data *= 3
    # So that answers end, after different numbers of tokens.
    model.get_output_embeddings().weight.data[tokenizer.eos_token_id] *= 1.5
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    return folder


def lora(base, folder, seed=0, **options):
    return tiny.lora(base, folder, seed, AutoModelForSeq2SeqLM, task_type="SEQ_2_SEQ_LM", **options)


def reference_answers(base, prompts, adapter=None, src_lang=None, dtype=torch.float32, **options):
    """The text and the token count that `generate` gives for each prompt alone."""
    model = tiny.reference_model(base, adapter, AutoModelForSeq2SeqLM, dtype)
    tokenizer = AutoTokenizer.from_pretrained(base, **{"src_lang": src_lang} if src_lang else {})
    answers = []
    for prompt in prompts:
        [output] = model.generate(**tokenizer(prompt, return_tensors="pt"), **options)
        answers.append((tokenizer.decode(output[1:], skip_special_tokens=True), len(output) - 1))
    return answers
