"""Adapters under the real text-generation task answer as PEFT does for each request alone."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config

from marula.adapters.merging import merge_adapter
from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def start(model, **settings):
    return Runtime(Settings(model=str(model), device="cpu", precision="float32", **settings))


def texts(runtime, prompts, adapters):
    asked = zip(prompts, adapters, strict=True)
    instances = [{"prompt": p, "adapter": a, "max_tokens": 6, "temperature": 0} for p, a in asked]
    return [result["text"] for result in runtime.predict(instances)]


def test_adapters_of_every_kind_share_a_batch(tmp_path):
    base = tiny.causal_lm(tmp_path / "base", "qwen3", head_dim=16, tie_word_embeddings=True)
    kinds = {
        "plain": {"use_rslora": True},
        "head": {"target_modules": ["lm_head"]},
        "dora": {"use_dora": True},
        "embedding": {"target_modules": ["embed_tokens", "o_proj"], "lora_alpha": 64},
        "saved": {"modules_to_save": ["embed_tokens", "lm_head", "q_norm", "norm"]},
        "tokens": {"trainable_token_indices": list(range(200))},
    }
    folders = {name: str(tiny.lora(base, tmp_path / name, **options)) for name, options in kinds.items()}
    names, prompts = [*folders, "base"], tiny.prompts(7)
    expected = [
        tiny.reference_texts(base, [p], 6, folders.get(n))[0] for p, n in zip(prompts, names, strict=True)
    ]
    assert texts(start(base, adapters=folders), prompts, names) == expected


def chat_answers(model, tokenizer, chats, ends=(2,)):
    """The token that ends an answer is counted, but is no part of its text."""
    answers = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"].shape[1]
        written = model.generate(**inputs, max_new_tokens=12, eos_token_id=list(ends))[0, prompt:].tolist()
        text = tokenizer.decode([token for token in written if token not in ends], skip_special_tokens=True)
        answers.append((prompt, text, len(written)))
    return answers


def served_chats(runtime, chats, adapters):
    instances = [{"messages": chat, "adapter": name, "max_tokens": 12} for name in adapters for chat in chats]
    return [(r["prompt_tokens"], r["text"], r["completion_tokens"]) for r in runtime.predict(instances)]


CHATS = [[{"role": "user", "content": prompt}] for prompt in tiny.prompts(4)]


def test_an_adapter_brings_its_tokenizer_template_vocabulary_and_end_token(tiny_llama, tmp_path):
    folder = tmp_path / "chat"
    grown, own = tiny.chat_lora(tiny_llama, folder), AutoTokenizer.from_pretrained(folder)
    tuned = chat_answers(tiny.reference_model(grown, folder), own, CHATS, ends=[2, own.eos_token_id])
    assert tuned != chat_answers(tiny.reference_model(grown, folder), own, CHATS)
    plain = chat_answers(tiny.reference_model(tiny_llama), tiny.tokenizer(), CHATS)
    runtime = start(tiny_llama, adapters={"chat": str(folder)})
    assert served_chats(runtime, CHATS, ["chat", "base"]) == tuned + plain


def test_an_adapter_takes_from_its_base_only_the_files_that_it_lacks(tiny_llama, tiny_adapters, tmp_path):
    names = ("template", "tokenizer", "config")
    folders = {name: shutil.copytree(tiny_adapters["one"], tmp_path / name) for name in names}
    retold, bare = tiny.tokenizer(), tiny.tokenizer()
    retold.chat_template, bare.chat_template = "Q: {{ messages[0].content }}", None
    (folders["template"] / "chat_template.jinja").write_text(retold.chat_template, encoding="utf-8-sig")
    bare.save_pretrained(folders["tokenizer"])
    (folders["config"] / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(99)]}))
    model = tiny.reference_model(tiny_llama, tiny_adapters["one"])
    expected = chat_answers(model, retold, CHATS) + chat_answers(model, tiny.tokenizer(), CHATS)
    expected += chat_answers(model, tiny.tokenizer(), CHATS, ends=range(99))
    runtime = start(tiny_llama, adapters={name: str(folder) for name, folder in folders.items()})
    assert served_chats(runtime, CHATS, names) == expected


def multimodal_gemma(folder):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    text = shape | {"vocab_size": tiny.VOCABULARY, "head_dim": 16}
    config = Gemma3Config(
        text_config=text,
        vision_config=shape | {"image_size": 32},
        mm_tokens_per_image=4,
        initializer_range=0.2,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_an_adapter_saved_by_transformers_4_is_served_and_merged(tmp_path):
    base, prompts = multimodal_gemma(tmp_path / "base"), tiny.prompts(2)
    new = tiny.lora(base, tmp_path / "new", target_modules=["v_proj"], modules_to_save=["k_norm"])
    old = shutil.copytree(new, tmp_path / "old")
    tensors = load_file(new / "adapter_model.safetensors")
    for now, then in (
        ("language_model", "language_model.model"),
        ("vision_tower", "vision_tower.vision_model"),
    ):
        tensors = {
            key.replace(f".model.model.{now}.", f".model.{then}."): each for key, each in tensors.items()
        }
    assert not any(".model.model." in key for key in tensors)
    save_file(tensors, old / "adapter_model.safetensors")
    runtime = start(base, adapter=str(old))
    assert tiny.logprob_drift(runtime, base, prompts, new) < 1e-5 < tiny.logprob_drift(runtime, base, prompts)
    ids = torch.arange(3, 20)[None]
    merged = tiny.reference_model(base)
    merge_adapter(merged, old)
    torch.testing.assert_close(merged(ids).logits, tiny.reference_model(base, new)(ids).logits)


def test_a_replaced_adapter_uses_no_cached_prefix_of_the_old_one(tiny_llama, tiny_adapters, tmp_path):
    runtime = start(tiny_llama, adapter_root=str(tmp_path))
    for folder in tiny_adapters.values():
        shutil.copytree(folder, tmp_path / "it", dirs_exist_ok=True)
        expected = tiny.reference_texts(tiny_llama, [tiny.TEXT], 6, folder)
        hits = runtime.stats()["prefix_hit_tokens_total"]
        assert texts(runtime, [tiny.TEXT], ["it"]) == expected
        assert runtime.stats()["prefix_hit_tokens_total"] == hits
        assert texts(runtime, [tiny.TEXT], ["it"]) == expected
        assert runtime.stats()["prefix_hit_tokens_total"] > hits


@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "pissa"}, {"layer_replication": [[0, 2], [1, 2]]}], ids=str
)
def test_an_adapter_that_must_be_merged_is_served_alone(options, tiny_llama, tmp_path):
    folder, prompts = tiny.lora(tiny_llama, tmp_path, **options), tiny.prompts(2)
    expected = tiny.reference_texts(tiny_llama, prompts, 6, folder, use_cache=False)
    assert texts(start(folder), prompts, [None, "default"]) == expected
