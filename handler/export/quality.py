"""Measuring what an export costs a model, as perplexity on a little text."""

import copy
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ..descriptions import SEQ2SEQ, TEXT_GENERATION, TaskDescription
from ..errors import ModelError, UsageError

Batch = dict[str, torch.Tensor]

PASSAGE_TOKENS = 256
_PASSAGE_CHARACTERS = 700
_MOST_PASSAGES = 128
_MOST_MEASURED = 16
_ANSWER_TOKENS = 32


def read_passages(path: Path | None) -> tuple[list[str], list[str]]:
    """Passages to calibrate on, and others to measure on. Without a path, the text is Marula's own."""
    try:
        with (path or files(__package__) / "text.txt").open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_PASSAGES * _PASSAGE_CHARACTERS).strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read as UTF-8 text: {error}") from None
    starts = range(0, len(text) - _PASSAGE_CHARACTERS + 1, _PASSAGE_CHARACTERS)
    passages = [text[start : start + _PASSAGE_CHARACTERS] for start in starts]
    if len(passages) < 2:
        raise UsageError(f"{path} has {len(text)} characters; give at least {2 * _PASSAGE_CHARACTERS}")
    return [each for index, each in enumerate(passages) if index % 3], passages[::3][:_MOST_MEASURED]


def encode(passages: list[str], tokenizer: Any, model: Any) -> list[list[int]]:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or PASSAGE_TOKENS
    # Some encoders keep two positions for themselves.
    limit = min(PASSAGE_TOKENS, context - 2)
    # On a copy, because a tokenizer remembers its last truncation, and would be saved with it.
    encoded = copy.deepcopy(tokenizer)(passages, truncation=True, max_length=limit)["input_ids"]
    if (largest := max(map(max, encoded))) >= (known := len(model.get_input_embeddings().weight)):
        raise ModelError(
            f"the tokenizer is not this model's: it gives the token {largest}, and the model has {known}"
        )
    return list(encoded)


@torch.inference_mode()
def make_batches(model: Any, task: TaskDescription, passages: list[list[int]]) -> list[Batch]:
    """What to measure on. A model that does not continue text is held to its own answers."""
    batches = []
    for passage in passages:
        ids = torch.tensor([passage], device=model.device)
        if task is TEXT_GENERATION:
            labels = ids
        elif task is SEQ2SEQ:
            greedy = {
                "do_sample": False,
                "num_beams": 1,
                "max_new_tokens": _ANSWER_TOKENS,
                "max_length": None,
            }
            labels = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **greedy)[:, 1:]
        else:
            labels = _class_logits(model, ids).argmax(-1)
        batches.append({"input_ids": ids.cpu(), "labels": labels.cpu().contiguous()})
    return batches


@torch.inference_mode()
def perplexity(model: Any, task: TaskDescription, batches: list[Batch]) -> float:
    losses = []
    for batch in batches:
        ids, labels = batch["input_ids"].to(model.device), batch["labels"].to(model.device)
        if task is TEXT_GENERATION:
            logits, labels = model(input_ids=ids).logits[0, :-1], labels[0, 1:]
        elif task is SEQ2SEQ:
            logits, labels = model(input_ids=ids, labels=labels).logits[0], labels[0]
        else:
            logits = _class_logits(model, ids)
        losses.append(functional.cross_entropy(logits.float(), labels.to(logits.device), reduction="none"))
    return float(torch.cat(losses).mean().exp())


def _class_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """A lone score counts as the odds of one class against another."""
    output = model(input_ids=ids)
    if "start_logits" in output:
        return torch.cat((output.start_logits, output.end_logits))
    # A tagger's classes are by token. An embedder has none, so the dimensions of its states stand in.
    logits: torch.Tensor = (output.logits if "logits" in output else output.last_hidden_state).flatten(0, -2)
    return functional.pad(logits, (0, 1)) if logits.shape[-1] == 1 else logits
