"""Each task that generates no text and no image goes through the commands, quantized and with an adapter."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import transformers

from marula.bench.traffic import Traffic
from marula.descriptions import describe
from marula.settings import load_settings
from marula.vertex.bundle import read_bundle
from marula.worker.service import Service
from tests import tiny, tiny_encoders, tiny_media
from tests.archive.conftest import verify  # noqa: F401
from tests.archive.support import having, pack
from tests.folders import marula
from tests.servers import ask
from tests.tiny_classifiers import classifier

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SPEECH = "automatic-speech-recognition"


class Use(NamedTuple):
    task: str
    make: Callable
    # One for each use, since every task loads through the same code.
    quantization: str
    # A field of its prediction.
    field: str
    parameters: dict | None = None


NLI = partial(classifier, labels=("contradiction", "neutral", "entailment"))
RERANKER = partial(classifier, labels=("relevant",))
USES = {
    "embedding": Use("embedding", tiny_encoders.embedder, "fp8", "embedding"),
    "rerank": Use("text-classification", RERANKER, "int8", "relevance_score", {"query": "Why?"}),
    "zero-shot": Use("text-classification", NLI, "4bit", "scores", {"candidate_labels": ["fruit", "rain"]}),
    "tagging": Use("token-classification", tiny_encoders.tagger, "8bit", "entities"),
    "answering": Use("question-answering", tiny_encoders.reader, "4bit", "answer"),
    "images": Use("image-classification", tiny_media.vit, "8bit", "label"),
    "whisper": Use(SPEECH, tiny_media.whisper, "int8", "text"),
    "ctc": Use(SPEECH, tiny_media.wav2vec2, "fp8", "text"),
}


@pytest.fixture(scope="module", params=USES)
def trained(request, tmp_path_factory):
    use = USES[request.param]
    task, base = describe(use.task), use.make(tmp_path_factory.mktemp("base"))
    adapter = tmp_path_factory.mktemp("lora")
    auto_class = getattr(transformers, task.encoder_class if request.param == "ctc" else task.auto_class)
    if task.media:
        heads = {"images": ["classifier"], "ctc": ["lm_head"]}.get(request.param)
        targets = "all-linear" if task.media == "image" else ["q_proj", "v_proj"]
        tiny.lora(base, adapter, 1, auto_class, lora_alpha=64, target_modules=targets, modules_to_save=heads)
    else:
        tiny_encoders.lora(base, adapter, auto_class, task.adapter_type)
    return use, base, adapter


def test_an_archive_is_inspected_and_verified(trained, tmp_path, verify, capsys):  # noqa: F811
    use, base, adapter = trained
    mar = pack(
        tmp_path, base, "--adapter", adapter, "--precision", "float32", "--quantization", use.quantization
    )
    for model in (mar, base):
        capsys.readouterr()
        assert marula("inspect", model) == 0
        assert use.task in capsys.readouterr().out
    code, checks = verify(mar)
    assert (code, set(checks) - having(checks, "ok")) == (0, {"TorchServe"}), checks


def test_deploy_and_bench_send_what_the_task_reads(trained):
    use, base, adapter = trained
    settings = {"adapter": str(adapter), "quantization": use.quantization}
    bundle = read_bundle(load_settings({"model": str(base)} | settings))
    assert bundle.task == use.task
    # A service refuses to start if its test instance fails.
    service = Service(tiny_encoders.start(base, test_instance=bundle.test_instance, **settings))
    traffic = Traffic(use.task, 4, words=2, parameters=use.parameters or {})
    status, reply = ask(service, next(traffic.bodies()))
    assert status == 200 and use.field in reply["predictions"][0], reply
