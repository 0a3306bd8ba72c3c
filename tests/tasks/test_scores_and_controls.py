"""Prompt scores and the options that steer an answer, through the wire formats, in this process."""

import json
import shutil
import threading
import tracemalloc

import pytest
import torch

from marula.runtime import Runtime
from marula.settings import Settings
from marula.worker.frames import WorkerRequest
from marula.worker.reply import Reply
from marula.worker.service import Service
from tests import tiny
from tests.servers import ask

IDS = tiny.tokenizer()(tiny.TEXT).input_ids[:70]
CHAT = [{"role": "user", "content": "What is ripe?"}]
LONG = {"max_tokens": 64, "ignore_eos": True}


@pytest.fixture(scope="module")
def runtime(tiny_llama, tiny_adapters):
    adapters = {"one": str(tiny_adapters["one"])}
    return Runtime(Settings(model=str(tiny_llama), precision="float32", device="cpu", adapters=adapters))


def answered(runtime, route, **body):
    status, reply = ask(Service(runtime), body, route)
    assert status == 200, reply
    return reply


def predicted(runtime, **options):
    return runtime.predict([{"max_tokens": 6} | options])[0]


@pytest.mark.parametrize("model", ["base", "one"])
def test_echo_scores_the_prompt_as_the_model_does(runtime, tiny_llama, tiny_adapters, model):
    with torch.no_grad():
        reference = tiny.reference_model(tiny_llama, tiny_adapters.get(model))
        expected = reference(input_ids=torch.tensor([IDS])).logits[0].log_softmax(-1)
    own = [*expected[range(69), IDS[1:]].tolist(), float(expected[-1].max())]
    body = {"model": model, "prompt": [IDS], "echo": True, "logprobs": 1, "max_tokens": 1}
    # The second finds the prefix cached.
    for _ in range(2):
        [choice] = answered(runtime, "/v1/completions", **body)["choices"]
        scores = choice["logprobs"]
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert scores["token_logprobs"][1:] == pytest.approx(own, abs=1e-3)
        best = [max(top.values()) for top in scores["top_logprobs"][1:]]
        assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)
        assert choice["text"].startswith(tiny.tokenizer().decode(IDS))
    *chunks, _ = answered(runtime, "/v1/completions", **body | {"max_tokens": 3, "stream": True})
    streamed = [each["choices"][0]["logprobs"] for each in chunks]
    assert [offset for each in streamed for offset in each["text_offset"]][:71] == scores["text_offset"]

    alone = predicted(runtime, prompt=IDS, adapter=model, echo=True, logprobs=0, max_tokens=0)
    assert (alone["text"], alone["completion_tokens"]) == (tiny.tokenizer().decode(IDS), 0)
    assert [each["logprob"] for each in alone["prompt_logprobs"][1:]] == pytest.approx(own[:-1], abs=1e-3)
    for start in (1, 2, 40, 69, 99):
        late = {"logprobs_from": start, "max_tokens": 0, "usage_details": True}
        part = predicted(runtime, prompt=IDS, adapter=model, echo=True, logprobs=0, **late)
        scores = [each["logprob"] for each in part["prompt_logprobs"]]
        assert scores == pytest.approx([None] * min(start, 70) + own[start - 1 : -1], abs=1e-3)
    assert part["cached_tokens"] == 64


def test_usage_counts_cached_tokens(runtime):
    body = {"prompt": IDS[::-1], "max_tokens": 1}
    usages = [answered(runtime, "/v1/completions", **body)["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 64]


def test_biases_stops_and_a_least_length(runtime):
    x, y = tiny.tokenizer().convert_tokens_to_ids(["x", "y"])
    ending = {"prompt": "A", "logit_bias": {"2": 100, str(x): 60}}
    assert predicted(runtime, **ending)["text"] == ""
    assert predicted(runtime, **ending, min_tokens=3)["text"] == "xxx"
    assert predicted(runtime, prompt="A", logit_bias={x: 100}, min_tokens=3, stop="x")["text"] == "xxx"
    stopped = predicted(runtime, prompt="A", logit_bias={x: 100, y: 60}, stop_token_ids=[x], min_tokens=2)
    assert (stopped["text"], stopped["finish_reason"]) == ("yy", "stop")
    special = {"prompt": "A", "logit_bias": {1: 100}, "max_tokens": 2}
    assert predicted(runtime, **special)["text"] == ""
    assert predicted(runtime, **special, skip_special_tokens=False)["text"] == "<s><s>"


@pytest.mark.parametrize(
    "options", [{}, {"add_generation_prompt": False}, {"continue_final_message": True}], ids=str
)
def test_a_chat_has_the_tokens_that_transformers_gives_it(runtime, options):
    messages = [*CHAT, {"role": "assistant", "content": "The fruit"}]
    tokens = (
        tiny.tokenizer().apply_chat_template(messages, **options or {"add_generation_prompt": True}).input_ids
    )
    counted = answered(runtime, "/tokenize", messages=messages, **options)
    assert counted == {"count": len(tokens), "max_model_len": 512, "tokens": tokens}
    assert predicted(runtime, messages=messages, **options) == predicted(runtime, prompt=tokens)


def test_a_responses_instructions_join_its_system_message(runtime):
    given = [{"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]}, *CHAT]
    response = answered(runtime, "/v1/responses", instructions="Be brief.", input=given, max_output_tokens=6)
    expected = predicted(runtime, messages=[{"role": "system", "content": "Be brief.\nBe kind."}, *CHAT])
    assert response["output"][0]["content"][0]["text"] == expected["text"]


def test_a_text_longer_than_the_context_can_be_counted(runtime):
    text = tiny.TEXT * 20
    tokens = answered(runtime, "/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    assert tokens == tiny.tokenizer().encode(text, add_special_tokens=False)


@pytest.mark.parametrize("named_by", ["tokenizer", "template"])
def test_a_chat_stops_at_an_end_token_that_the_configs_do_not_name(tiny_llama, tmp_path, named_by):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tokenizer = tiny.tokenizer()
    if named_by == "template":
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<pad>{% endfor %}"
    else:
        tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(folder)
    # The model is made to write it at once.
    config = json.loads((folder / "generation_config.json").read_text()) | {"sequence_bias": [[[0], 100.0]]}
    (folder / "generation_config.json").write_text(json.dumps(config | {"_from_model_config": False}))
    runtime = Runtime(Settings(model=str(folder), precision="float32", device="cpu"))
    assert predicted(runtime, messages=CHAT)["completion_tokens"] == 1
    assert predicted(runtime, prompt="As generate does")["completion_tokens"] == 6


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/predict", {"instances": ["A"] * 16, "parameters": LONG | {"logprobs": 20}}),
        ("/v1/completions", LONG | {"prompt": "A", "n": 16, "logprobs": 20}),
        ("/v1/chat/completions", LONG | {"messages": CHAT, "n": 16, "logprobs": True, "top_logprobs": 20}),
    ],
)
def test_many_scores_take_about_the_memory_of_their_reply_and_hold_up_no_step(
    runtime, monkeypatch, route, body
):
    service, writers, write = Service(runtime), [], Reply.chunk
    monkeypatch.setattr(Reply, "chunk", lambda reply: writers.append(threading.get_ident()) or write(reply))
    tracemalloc.start()
    try:
        chunks = service.take(WorkerRequest("id", route, json.dumps(body).encode()))
        while service.busy:
            chunks += service.step()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    [chunk] = chunks
    assert chunk.status == 200
    assert len(writers) == 1 and writers != [threading.get_ident()]
    assert peak < 4 * len(chunk.data)
