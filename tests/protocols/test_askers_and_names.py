"""Who asks and which model is named, on every route, through the service in this process."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from marula.protocols.garden import GARDEN_ROUTE
from marula.runtime import Runtime
from marula.settings import Settings
from marula.worker.service import Service
from tests import tiny, tiny_classifiers, tiny_encoders
from tests.servers import ask

SHORT = {"max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": tiny.TEXT}]} | SHORT
BODIES = {
    "instance": ("/predict", lambda who: {"instances": [{"prompt": tiny.TEXT} | SHORT | who]}),
    "envelope": ("/predict", lambda who: {"instances": [tiny.TEXT], "parameters": SHORT} | who),
    "garden": (GARDEN_ROUTE, lambda who: {"instances": [{"prompt": tiny.TEXT} | SHORT]} | who),
    "tgi": ("/predict", lambda who: {"instances": [{"inputs": tiny.TEXT, "parameters": SHORT | who}]}),
    "completions": ("/v1/completions", lambda who: {"prompt": tiny.TEXT} | SHORT | who),
    "chat": ("/v1/chat/completions", lambda who: CHAT | who),
    "marked": ("/predict", lambda who: {"instances": [{"@requestFormat": "chatCompletions"} | CHAT | who]}),
}


@pytest.fixture(scope="module")
def runtime(tiny_llama, tiny_adapters):
    return Runtime(Settings(model=str(tiny_llama), adapter=str(tiny_adapters["one"]), precision="float32"))


def reuses(runtime, body, route):
    before = runtime.stats()["prefix_hit_tokens_total"]
    status, reply = ask(Service(runtime), body, route)
    assert status == 200, reply
    return runtime.stats()["prefix_hit_tokens_total"] > before


@pytest.mark.parametrize("form", BODIES)
def test_only_the_same_asker_reuses_a_prefix(runtime, form):
    route, body = BODIES[form]
    reuses(runtime, body({}), route)
    assert reuses(runtime, body({}), route)
    for field in ("user", "safety_identifier", "cache_salt"):
        turns = [body({field: f"{form} {name}"}) for name in ("ann", "bob", "ann")]
        assert [reuses(runtime, each, route) for each in turns] == [False, False, True]


def test_a_setting_turns_reuse_off(tiny_llama):
    runtime = Runtime(Settings(model=str(tiny_llama), precision="float32", prefix_caching=False))
    assert [reuses(runtime, CHAT, "/v1/chat/completions") for _ in range(2)] == [False, False]


def test_the_bases_own_name_means_the_base(runtime, tiny_llama):
    service = Service(runtime)
    names = [each["id"] for each in ask(service, b"", "/v1/models")[1]["data"]]
    assert names == ["default", "base", str(tiny_llama)]
    body = {"prompt": "Elephants walk", "max_tokens": 6, "temperature": 0}
    replies = [ask(service, body | {"model": name}, "/v1/completions")[1] for name in ("", *names)]
    unnamed, default, base, by_its_name = (reply["choices"][0]["text"] for reply in replies)
    assert (
        unnamed
        == default
        != base
        == by_its_name
        == tiny.reference_texts(tiny_llama, ["Elephants walk"], 6)[0]
    )


def test_a_base_with_an_adapter_merged_into_it_is_not_listed(tiny_llama, tmp_path):
    adapter = tiny.lora(tiny_llama, tmp_path, init_lora_weights="pissa")
    service = Service(tiny_encoders.start(tiny_llama, adapter=str(adapter)))
    assert [each["id"] for each in ask(service, b"", "/v1/models")[1]["data"]] == ["default"]
    assert [ask(service, b"", f"/v1/models/{name}")[0] for name in ("default", "base")] == [200, 404]
    for name, status in {"": 200, "default": 200, "base": 400, str(tiny_llama): 400}.items():
        assert ask(service, CHAT | {"model": name}, "/v1/chat/completions")[0] == status


def test_a_base_without_a_head_is_not_listed_and_no_adapter_takes_its_place(tmp_path):
    base = tiny_classifiers.classifier(tmp_path / "base", head=False)
    tiny_classifiers.classifier_lora(base, tmp_path / "lora", num_labels=1)
    adapters = {"ranker": str(tmp_path / "lora")}
    service = Service(tiny_encoders.start(base, task="text-classification", adapters=adapters))
    assert [each["id"] for each in ask(service, b"", "/v1/models")[1]["data"]] == ["ranker"]
    body = {"query": "a", "documents": ["b"]}
    assert [ask(service, body | {"model": name}, "/rerank")[0] for name in ("ranker", "")] == [200, 400]


def test_a_tokenizer_of_single_bytes_starts(tmp_path):
    folder = tiny.causal_lm(tmp_path)
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    runtime = Runtime(Settings(model=str(folder), precision="float32"))
    assert runtime.predict([{"prompt": "Hello"} | SHORT])[0]["prompt_tokens"] == 6
