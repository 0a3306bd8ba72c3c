"""python peer_eval.py RUN DATA PRECISION: what a user would write in place of `marula eval`."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

# As many as `marula eval` allows a greedy answer beyond the right one's length.
SPARE_TOKENS = 16


@torch.inference_mode()
def score(model: Any, tokenizer: Any, chats: list[list[dict[str, str]]]) -> dict[str, float]:
    nats, tokens, matches = 0.0, 0, 0
    for *turns, last in chats:
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(last["content"] + tokenizer.eos_token, add_special_tokens=False)
        ids = torch.tensor([prompt + answer], device=model.device)
        labels = torch.tensor([[-100] * len(prompt) + answer], device=model.device)
        nats += float(model(input_ids=ids, labels=labels).loss) * len(answer)
        tokens += len(answer)
        given = model.generate(
            input_ids=ids[:, : len(prompt)], max_new_tokens=len(answer) + SPARE_TOKENS, do_sample=False
        )
        text = tokenizer.decode(given[0, len(prompt) :], skip_special_tokens=True)
        matches += text.strip() == last["content"].strip()
    return {"loss": nats / tokens, "exact_match": matches / len(chats)}


def main(run: str, data: str, precision: str) -> None:
    folders = sorted(Path(run).glob("checkpoint-*"))
    base = PeftConfig.from_pretrained(str(folders[0])).base_model_name_or_path
    chats = [json.loads(line)["messages"] for line in Path(data).read_text().splitlines()]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(base)
    model: Any = AutoModelForCausalLM.from_pretrained(base, dtype=precision, device_map=device)
    candidates: list[dict[str, Any]] = [{"name": "base", **score(model, tokenizer, chats)}]
    for folder in folders:
        tuned = PeftModel.from_pretrained(model, folder).eval()
        candidates.append({"name": folder.name, **score(tuned, tokenizer, chats)})
        model = tuned.unload()
    print(json.dumps({"candidates": candidates}))


if __name__ == "__main__":
    main(*sys.argv[1:])
