"""When graphs are captured and replayed. The fixture `replays` stands in for a GPU."""

import dataclasses
import shutil

from tests import tiny, tiny_seq2seq
from tests.engine.support import runtime_for, texts_of
from tests.tiny_families import family_model

PROMPTS = tiny.prompts(3)


def test_a_new_adapter_or_rank_finds_its_graphs_ready(tiny_llama, tiny_adapters, tmp_path, replays):
    runtime = runtime_for(tiny_llama, device="cpu", adapter_root=str(tmp_path), max_batch=4)
    captured = dict(runtime.task.engine.runner.graphs.replays)
    shutil.copytree(tiny_adapters["two"], tmp_path / "narrow")
    tiny.lora(tiny_llama, tmp_path / "wide", r=40, use_dora=True)
    for name in ("narrow", "wide"):
        replays.clear()
        expected = tiny.reference_texts(tiny_llama, PROMPTS[:1], 6, tmp_path / name)
        assert texts_of(runtime, PROMPTS[:1], max_tokens=6, adapter=name) == expected
        assert len(replays) >= 4
    assert runtime.task.engine.runner.graphs.replays == captured


def test_an_adapters_own_modules_run_between_replays_of_a_recurrent_model(tmp_path, replays):
    base = family_model(tmp_path / "base", "qwen3.5")
    saved = tiny.lora(base, tmp_path / "saved", modules_to_save=["linear_attn.norm", "q_norm", "lm_head"])
    runtime = runtime_for(base, device="cpu", adapters={"saved": str(saved)}, max_batch=4)
    engine = runtime.task.engine
    engine._sizes = dataclasses.replace(engine._sizes, overlap_scheduling=True)
    replays.clear()
    lengths = {"base": 12, "saved": 4}
    instances = [
        {"prompt": p, "adapter": name, "max_tokens": n} for name, n in lengths.items() for p in PROMPTS[:2]
    ]
    expected = tiny.reference_texts(base, PROMPTS[:2], 12) + tiny.reference_texts(base, PROMPTS[:2], 4, saved)
    assert [each["text"] for each in runtime.predict(instances)] == expected
    assert len(replays) >= 6


def test_an_encoder_decoder_replays_its_decoder_with_beams_and_an_adapter(tmp_path, replays):
    base = tiny_seq2seq.seq2seq_lm(tmp_path / "base", "madlad")
    adapter = tiny_seq2seq.lora(base, tmp_path / "adapter")
    runtime = runtime_for(base, device="cpu", adapter=str(adapter))
    engine = runtime.task.engine
    engine._sizes = dataclasses.replace(engine._sizes, overlap_scheduling=True)
    replays.clear()
    expected = tiny_seq2seq.reference_answers(base, PROMPTS, adapter, max_new_tokens=5, num_beams=2)
    assert texts_of(runtime, PROMPTS, max_tokens=5, num_beams=2) == [text for text, _ in expected]
    assert len(replays) >= 4
