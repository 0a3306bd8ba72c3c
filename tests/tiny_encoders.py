"""Tiny random embedders, taggers and readers."""

import json

import torch
import transformers
from safetensors.torch import save_file

from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny, tiny_classifiers

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def start(model, **settings):
    given = {"model": str(model), "device": "cpu", "precision": "float32"} | settings
    return Runtime(Settings(**given), owns_process=False)


def write(path, value):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(json.dumps(value))


def embedder(folder, model_type="bert", **options):
    tiny_classifiers.classifier(folder, model_type, head=False, num_key_value_heads=2, head_dim=8)
    return add_modules(folder, **options)


def add_modules(folder, pooling=None, after=("Normalize",), transformer=None, **settings):
    """The files of sentence-transformers, as its earlier releases wrote them."""
    kinds = ("Transformer", "Pooling", *after)
    paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(zip(paths, kinds, strict=True))
    ]
    write(folder / "modules.json", entries)
    pooling = pooling or {"pooling_mode_mean_tokens": True}
    write(folder / "1_Pooling/config.json", {"word_embedding_dimension": 32} | pooling)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 64} | (transformer or {}))
    write(folder / "config_sentence_transformers.json", {"__version__": {}} | settings)
    torch.manual_seed(1)
    for path, kind in zip(paths, kinds, strict=True):
        if kind == "Dense":
            write(
                folder / path / "config.json", {"in_features": 32, "out_features": 20, "use_residual": True}
            )
            shapes = {"linear.weight": (20, 32), "linear.bias": (20,), "residual.weight": (20, 32)}
        elif kind == "LayerNorm":
            write(folder / path / "config.json", {"dimension": 20})
            shapes = {"norm.weight": (20,), "norm.bias": (20,)}
        else:
            continue
        tensors = {name: 0.2 * torch.randn(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / path / "model.safetensors")
    return folder


def _with_head(folder, auto_class, model_type, word_pieces, labels):
    tiny_classifiers.classifier(folder, model_type, labels=labels)
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)
    if word_pieces:
        letters = "abcdefghijklmnopqrstuvwxy"
        tokens = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "the", "tree", "fruit", *letters, *".,?"]
        tokens += [f"##{each}" for each in letters]
        transformers.BertTokenizer({each: index for index, each in enumerate(tokens)}).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=64)
    tokenizer.save_pretrained(folder)
    return folder


def tagger(folder, model_type="bert", word_pieces=True, labels=TAGS):
    return _with_head(folder, transformers.AutoModelForTokenClassification, model_type, word_pieces, labels)


def reader(folder, model_type="bert", word_pieces=True):
    return _with_head(folder, transformers.AutoModelForQuestionAnswering, model_type, word_pieces, ("a", "b"))


def lora(base, folder, auto_class, task_type, **loading):
    """Save an adapter, with its head if the task has one, and return the trained model."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(2)
    model = auto_class.from_pretrained(base, ignore_mismatched_sizes=True, **loading)
    model = get_peft_model(model, LoraConfig(task_type=task_type, r=4, target_modules=["query", "value"]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.merge_and_unload().eval()


def short_texts(count=5):
    return [each[: 20 + 11 * index] for index, each in enumerate(tiny.prompts(count))]
