"""Tiny random classifiers, and the answers of transformers' pipeline for them."""

import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from tests import tiny

_SHAPES = {
    "distilbert": {"hidden_dim": 64},
    "gpt2": {},
    "bloom": {"max_position_embeddings": None},
    "bart": {
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "decoder_layers": 1,
        "decoder_attention_heads": 4,
        "init_std": 0.2,
    },
}


def classifier(folder, model_type="bert", labels=("bad", "fair", "good"), head=True, **overrides):
    """Save a two-layer classifier, or with `head=False` a pretrained base for one."""
    shape = {
        "vocab_size": tiny.VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 160,
        "initializer_range": 0.2,
        "id2label": dict(enumerate(labels)) if head else None,
    } | _SHAPES.get(model_type, {"intermediate_size": 64})
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(model_type, **{k: v for k, v in shape.items() if v} | ids | overrides)
    torch.manual_seed(0)
    model = (AutoModelForSequenceClassification if head else AutoModel).from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    _tokenizer(model_type).save_pretrained(folder)
    return folder


def _tokenizer(model_type):
    from tokenizers import processors

    tokenizer = tiny.tokenizer()
    if model_type in ("bert", "bart"):
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
        )
    if model_type == "bert":
        tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"]
    return tokenizer


def classifier_lora(base, folder, seed=0, num_labels=None, **options):
    """Save an adapter with its head, and return the trained model."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    resized = {"num_labels": num_labels, "ignore_mismatched_sizes": True} if num_labels else {}
    config = LoraConfig(**{"task_type": "SEQ_CLS", "r": 4, "target_modules": "all-linear"} | options)
    model = get_peft_model(AutoModelForSequenceClassification.from_pretrained(base, **resized), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def reference_scores(base, instances, model=None, **options):
    """The pipeline's scores by label, for each instance alone."""
    model = model or AutoModelForSequenceClassification.from_pretrained(base)
    classify = pipeline(
        "text-classification", model, tokenizer=AutoTokenizer.from_pretrained(base), device="cpu"
    )
    inputs = [{"text": each["prompt"], "text_pair": each.get("text_pair")} for each in instances]
    return [{s["label"]: s["score"] for s in classify(each, top_k=None, **options)} for each in inputs]
