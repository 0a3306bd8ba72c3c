"""Each family that people fine-tune runs on the paged engine, equals transformers, and can be captured."""

import pytest
import torch

from marula.engine import sizing
from marula.messages import Request
from tests import tiny
from tests.engine.support import FUSED, PARTS, assert_as_reference, parts_of, path_of, runtime_for
from tests.tiny_families import FAMILIES, family_model


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    base = family_model(root / "base", request.param)
    layers = tiny.reference_model(base).named_modules()
    targets = [name for name, each in layers if type(each) is torch.nn.Linear and name != "lm_head"]
    # PEFT would take a shared expert's layer for one of the routed experts'.
    skipped = ".mlp." if request.param in ("qwen3-next", "glm4-moe", "deepseek-v3") else "router"
    targets = "|".join(name for name in targets if skipped not in name)
    adapters = {
        "lora": str(tiny.lora(base, root / "lora", 1, target_modules=targets)),
        "dora": str(tiny.lora(base, root / "dora", 2, target_modules=targets, r=3, use_dora=True)),
    }
    references = {name: tiny.reference_model(base, adapters.get(name)) for name in ("base", *adapters)}
    return request.param, base, adapters, references


def mixed_batch(references, prompts, max_tokens):
    options = {"max_tokens": max_tokens, "logprobs": 0, "ignore_eos": True}
    return [{"prompt": prompt, "adapter": name} | options for prompt in prompts for name in references]


def assert_all_as_reference(name, references, instances, results):
    for instance, result in zip(instances, results, strict=True):
        assert_as_reference(references[instance["adapter"]], instance["prompt"], result, name == "phi4")


def test_it_equals_transformers_through_chunks_reuse_and_preemption(family, monkeypatch):
    name, base, adapters, references = family
    monkeypatch.setattr(sizing, "step_limits", lambda device: (24, 50))
    runtime = runtime_for(base, adapters=adapters)
    assert path_of(runtime) == "paged"
    assert parts_of(runtime) == PARTS.get(name, FUSED)

    first = mixed_batch(references, [tiny.TEXT[:60], tiny.TEXT[:230]], 14)
    runtime.submit(Request("first", first))
    scheduler, results, steps = runtime.task.engine._scheduler, {}, 0
    while runtime.busy:
        results |= {event.index: event.result for event in runtime.step()}
        if (steps := steps + 1) in (3, 11, 12, 25) and scheduler._running:
            scheduler.preempt(scheduler._running[steps % len(scheduler._running)])
    assert_all_as_reference(name, references, first, [results[index] for index in range(len(first))])

    before = runtime.stats()["prefix_hit_tokens_total"]
    second = mixed_batch(references, [tiny.TEXT[:230] + " and then another question"], 4)
    assert_all_as_reference(name, references, second, runtime.predict(second))
    assert runtime.stats()["prefix_hit_tokens_total"] - before >= 3 * 64
    assert runtime.stats()["kv_blocks_used"] == 0


def test_its_steps_have_fixed_shapes_and_read_nothing_on_the_host(family, replays):
    name, base, adapters, references = family
    runtime = runtime_for(base, adapters=adapters, device="cpu", max_batch=4, speculation=False)
    assert runtime.describe()["engine"] == {"path": "paged", "cuda_graphs": True, "reason": None}
    replays.clear()
    instances = mixed_batch(references, ["The marula tree"], 3)
    assert_all_as_reference(name, references, instances, runtime.predict(instances))
    assert len(replays) >= 3
