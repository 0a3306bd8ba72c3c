"""Images in chat, through the runtime, against transformers' processors and models, and PEFT."""

import base64
import functools
import io
import json
import shutil
import threading

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, ProcessorMixin
from transformers.image_utils import load_image

from marula.engine import image_encoder, sizing, time_slices
from marula.errors import BadRequest, Overloaded
from marula.messages import Request, without_lazy
from marula.models.check import Unsupported
from marula.models.paged_model import PagedModel
from marula.models.processors import load_processor
from marula.storage import Fetcher
from marula.text import image_store
from tests import tiny
from tests.engine.support import path_of, runtime_for
from tests.folders import marula
from tests.tiny_multimodal import SEEING_TYPES, chat, image_text_model, picture, seeing_model

CAT, DOG, TALL = picture(0), picture(1), picture(2, 24, 64)
CHATS = [
    chat("Name three fruits."),
    chat(CAT, "What is this?"),
    chat(DOG, "What is this?"),
    chat(tiny.TEXT[:70], TALL, " and ", CAT, "Compare them."),
]
OPTIONS = {"max_tokens": 5, "temperature": 0, "logprobs": 0, "ignore_eos": True, "usage_details": True}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda model_type: seeing_model(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="module")
def qwen(folder_of):
    return runtime_for(folder_of("qwen3_vl"))


def ask(runtime, chats, **options):
    return runtime.predict([{"messages": each} | OPTIONS | options for each in chats])


def encoded(runtime):
    return runtime.stats()["image_tiles_encoded_total"]


class Reference:
    def __init__(self, folder, adapter=None, processor_folder=None):
        self.model = tiny.reference_model(folder, adapter, AutoModelForImageTextToText)
        self.processor = load_processor(processor_folder or folder, self.model.config.model_type)

    def check(self, chats, results, tolerance=2e-3):
        for messages, result in zip(chats, results, strict=True):
            parts = [
                {"type": "image", "image": load_image(part["image_url"]["url"])}
                if "image_url" in part
                else part
                for part in messages[0]["content"]
            ]
            # SmolVLM's own adds only settings for video.
            inputs = ProcessorMixin.apply_chat_template(
                self.processor,
                [{"role": "user", "content": parts}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
            served, length = [each["token_id"] for each in result["logprobs"]], inputs["input_ids"].shape[1]
            logits = self.model.generate(
                **inputs,
                max_new_tokens=len(served),
                do_sample=False,
                eos_token_id=None,
                output_logits=True,
                return_dict_in_generate=True,
                prefix_allowed_tokens_fn=lambda _, ids, served=served, at=length: [served[len(ids) - at]],
            ).logits
            logprobs = torch.cat(logits).log_softmax(-1)
            assert result["prompt_tokens"] == length
            own = logprobs[range(len(served)), served].tolist()
            assert [each["logprob"] for each in result["logprobs"]] == pytest.approx(own, abs=tolerance)
            assert own == pytest.approx(logprobs.max(-1).values.tolist(), abs=tolerance)


@pytest.mark.parametrize("model_type", SEEING_TYPES)
def test_a_mixed_batch_in_chunks_and_from_the_cache_is_as_transformers(model_type, folder_of, monkeypatch):
    monkeypatch.setattr(sizing, "step_limits", lambda device: (24, 50))
    runtime, reference = runtime_for(folder_of(model_type)), Reference(folder_of(model_type))
    assert runtime.task.engine.runner.model.vision.workspace_bytes(512) > 0
    assert path_of(runtime) == "paged" and runtime.describe()["image_input"]
    results = ask(runtime, CHATS)
    reference.check(CHATS, results)
    assert abs(results[1]["logprobs"][0]["logprob"] - results[2]["logprobs"][0]["logprob"]) > 4e-3
    before, again = encoded(runtime), [chat(CAT, "Who?"), CHATS[3]]
    results = ask(runtime, again)
    reference.check(again, results)
    assert results[1]["cached_tokens"] >= 96 and encoded(runtime) == before


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl", "smolvlm"])
def test_with_no_room_for_anything_the_answers_are_the_same(model_type, folder_of, monkeypatch):
    monkeypatch.setattr(image_encoder, "CACHE_BYTES", 0)
    monkeypatch.setattr(image_store, "PIXEL_BYTES", 0)
    runtime = runtime_for(folder_of(model_type), speculation=False)
    scheduler, results = runtime.task.engine._scheduler, {}
    runtime.submit(Request("all", [{"messages": each} | OPTIONS for each in CHATS], False))
    preempted = set()
    while runtime.busy:
        results |= {event.index: event.result for event in runtime.step()}
        for sequence in [each for each in scheduler._running if each.computed and each not in preempted]:
            preempted.add(sequence)
            scheduler.preempt(sequence)
    assert len(preempted) == 4
    Reference(folder_of(model_type)).check(CHATS, [without_lazy(results[index]) for index in range(4)])


@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_vl", "smolvlm"])
def test_adapters_that_also_change_the_tower_share_a_batch(model_type, folder_of, tmp_path):
    base = folder_of(model_type)
    adapter = tiny.lora(base, tmp_path / "all", auto_class=AutoModelForImageTextToText)
    runtime = runtime_for(base, adapters={"all": str(adapter)})
    results = runtime.predict(
        [{"messages": each, "adapter": name} | OPTIONS for each in CHATS[2:] for name in ("all", "base")]
    )
    Reference(base, adapter).check(CHATS[2:], results[::2])
    Reference(base).check(CHATS[2:], results[1::2])


def test_an_adapters_own_processor_is_used(folder_of, tmp_path):
    base = folder_of("qwen3_vl")
    adapter = tiny.lora(base, tmp_path / "small", auto_class=AutoModelForImageTextToText)
    shutil.copytree(base, adapter, ignore=shutil.ignore_patterns("model.*", "config.*"), dirs_exist_ok=True)
    config = json.loads((base / "processor_config.json").read_text())
    config["image_processor"]["size"]["longest_edge"] = 512
    (adapter / "processor_config.json").write_text(json.dumps(config))
    runtime = runtime_for(base, adapters={"small": str(adapter)})
    whole, small = (ask(runtime, CHATS[1:2], adapter=name) for name in ("base", "small"))
    assert small[0]["prompt_tokens"] < whole[0]["prompt_tokens"]
    Reference(base, adapter, adapter).check(CHATS[1:2], small)
    assert marula("export", base, "--adapter", adapter, "--merge", "-o", tmp_path / "merged") == 0
    Reference(tmp_path / "merged").check(CHATS[1:2], small)


@pytest.mark.parametrize("model_type", ["gemma4", "mistral3", "qwen2_5_vl"])
def test_bfloat16_stays_near(model_type, folder_of):
    runtime = runtime_for(folder_of(model_type), precision="bfloat16")
    Reference(folder_of(model_type)).check(CHATS[1:2], ask(runtime, CHATS[1:2], max_tokens=2), tolerance=0.3)


def test_steps_without_an_image_replay_graphs(folder_of, replays):
    results = ask(runtime_for(folder_of("qwen3_vl")), CHATS)
    Reference(folder_of("qwen3_vl")).check(CHATS, results)
    assert len(replays) >= 4


def test_nothing_is_shared_between_images_or_between_end_users(qwen):
    ask(qwen, [chat(picture(5), tiny.TEXT)], user="one")
    for image, user, shared in [(6, "one", False), (5, "other", False), (5, "one", True)]:
        before = encoded(qwen)
        [result] = ask(qwen, [chat(picture(image), tiny.TEXT)], user=user)
        assert (result["cached_tokens"] > 0, encoded(qwen) == before) == (shared, shared)


def test_a_step_encodes_only_the_images_that_it_reaches(folder_of, monkeypatch):
    monkeypatch.setattr(sizing, "step_limits", lambda device: (40, 40))
    runtime, counts = runtime_for(folder_of("llava")), [0]
    runtime.submit(Request("many", [{"messages": chat(*map(picture, range(10)), "?")} | OPTIONS], False))
    while runtime.busy:
        runtime.step()
        counts.append(encoded(runtime))
    assert counts[-1] == 10 and torch.tensor(counts).diff().max() <= 2


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_vl"])
def test_others_are_answered_while_a_large_image_is_encoded(model_type, folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "step_limits", lambda device: (24, 50))
    monkeypatch.setattr(time_slices, "SLICE_SECONDS", 0)
    base = folder_of(model_type)
    adapter = tiny.lora(base, tmp_path / "all", auto_class=AutoModelForImageTextToText)
    runtime, results = runtime_for(base, adapters={"all": str(adapter)}), {}
    text = {"messages": CHATS[0], "adapter": "base"} | OPTIONS | {"max_tokens": 1}
    runtime.submit(Request("both", [text, {"messages": CHATS[1], "adapter": "all"} | OPTIONS], False))
    while runtime.busy:
        for event in runtime.step():
            results[event.index] = without_lazy(event.result)
            assert encoded(runtime) == event.index
    Reference(base).check(CHATS[:1], [results[0]])
    Reference(base, adapter).check(CHATS[1:2], [results[1]])

    runtime.submit(Request("dropped", [{"messages": CHATS[2]} | OPTIONS], False))
    others = set(threading.enumerate())
    runtime.step()
    [paused] = [each for each in set(threading.enumerate()) - others if each.name == "marula-sliced-call"]
    runtime.abort("dropped")
    paused.join(30)
    assert not paused.is_alive() and encoded(runtime) == 1


def test_a_real_towers_workspace_is_estimated(qwen, monkeypatch):
    tower = qwen.task.engine.runner.model.vision
    real = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    for name, value in real.items():
        monkeypatch.setattr(tower._model.config.vision_config, name, value)
    # At 16,384 tokens, the MLP's input and output of its activation alone take this much.
    least = 2 * 65536 * 4304 * 4
    assert least < tower.workspace_bytes(2**18) == 8 * tower.workspace_bytes(2048) < 3 * least


def test_open_requests_hold_bounded_memory(qwen, monkeypatch):
    store = qwen.task._promptings[None].images.store
    monkeypatch.setattr(image_store, "PIXEL_BYTES", 120_000)
    instances = [{"messages": chat(picture(seed), "?")} | OPTIONS for seed in range(10, 16)]
    qwen.submit(Request("waiting", instances, False))
    assert 0 < store.pixels.used <= 120_000
    monkeypatch.setattr(image_store, "MAX_FILE_BYTES", store.files.used)
    with pytest.raises(Overloaded, match="images of open requests"):
        ask(qwen, [chat(picture(16), "?")])
    while qwen.busy:
        assert not [event for event in qwen.step() if event.error]
    assert store.pixels.used == store.files.used == 0


@pytest.mark.parametrize("step_tokens", [8, 128])
def test_a_tower_that_fails_spares_the_other_requests(step_tokens, folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "step_limits", lambda device: (step_tokens, 512))
    folder = shutil.copytree(folder_of("llava"), tmp_path / "unfit")
    config = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps(config | {"patch_size": 8}))
    runtime, events = runtime_for(folder), {}
    for name, messages in zip(("text", "image"), CHATS, strict=False):
        runtime.submit(Request(name, [{"messages": messages} | OPTIONS], False))
    while runtime.busy:
        events |= {event.request_id: event for event in runtime.step()}
    assert "9 tokens, and the vision tower 36" in str(events["image"].error)
    assert (events["text"].result["completion_tokens"], runtime.stats()["kv_blocks_used"]) == (5, 0)


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (chat("?", "data:image/png;base64,AAAA"), "messages.0.content.1.image_url: it is no image"),
        (chat("http://127.0.0.1:9/cat.png"), "MARULA_MEDIA_PREFIXES"),
        (chat(CAT, "What is <image>?"), "1 images, but their prompt has 2 of <image>"),
        (chat(*[CAT] * 65), "the limit is 64"),
        (chat(*[CAT] * 20), "content.14.image_url: the images up to here take 525 tokens"),
    ],
)
def test_a_fault_is_named(qwen, messages, reason):
    with pytest.raises(BadRequest, match=reason):
        ask(qwen, [messages])


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("llama", "no vision tower"), ("llava", "no image processor"), ("llama4", "llama4")],
)
def test_a_model_that_takes_no_images_says_why(model_type, reason, tiny_llama, tmp_path):
    runtime = runtime_for(tiny_llama if model_type == "llama" else image_text_model(tmp_path, model_type))
    assert not runtime.describe()["image_input"]
    with pytest.raises(BadRequest, match=f"takes no images: .*{reason}"):
        ask(runtime, CHATS[1:2])


def test_the_generate_path_refuses_an_image(folder_of, monkeypatch):
    def refuse(model):
        raise Unsupported("it is odd")

    monkeypatch.setattr(PagedModel, "trace", refuse)
    with pytest.raises(
        BadRequest, match="no images: it runs through transformers' generate, because it is odd"
    ):
        ask(runtime_for(folder_of("llava")), CHATS[1:2])


@pytest.mark.hub
def test_smolvlm_is_as_transformers(tmp_path):
    source = Fetcher().model("HuggingFaceTB/SmolVLM-256M-Instruct")
    # One tile of half the side for an image, where the model's own 17 would take a CPU minutes.
    changes = {
        "preprocessor_config.json": {key: {"longest_edge": 256} for key in ("size", "max_image_size")},
        "processor_config.json": {"image_seq_len": 16},
    }
    for path in source.iterdir():
        if path.name in changes:
            (tmp_path / path.name).write_text(json.dumps(json.loads(path.read_text()) | changes[path.name]))
        else:
            (tmp_path / path.name).symlink_to(path)
    Image.new("RGB", (64, 48), "red").save(file := io.BytesIO(), "PNG")
    red = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    chats = [CHATS[0], chat(red, "What colour is this?"), chat(red, CAT, "Which is brighter?")]
    results = ask(runtime_for(tmp_path), chats)
    Reference(tmp_path).check(chats, results)
    assert "red" in results[1]["text"].lower()
