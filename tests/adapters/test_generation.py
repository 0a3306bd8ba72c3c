"""Adapters under the real text-generation task answer as PEFT does for each request alone."""

import shutil

import pytest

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
