"""An embedder, a tagger and a reader go through the commands with an adapter."""

import json

import pytest
import transformers

from marula.bench.traffic import Traffic
from marula.descriptions import describe
from tests.archive.conftest import verify  # noqa: F401
from tests.archive.support import altered, having, pack
from tests.folders import marula
from tests.tiny_encoders import embedder, lora, reader, start, tagger

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

TASKS = {
    "embedding": lambda folder: embedder(folder, after=("Dense", "Normalize"), prompts={"query": "Ask: "}),
    "token-classification": tagger,
    "question-answering": reader,
}


def approximately(value):
    if isinstance(value, dict):
        return {name: approximately(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.fixture(scope="module", params=TASKS)
def trained(request, tmp_path_factory):
    task, root = describe(request.param), tmp_path_factory.mktemp("trained")
    base = TASKS[task.name](root / "base")
    lora(base, root / "lora", getattr(transformers, task.auto_class), task.adapter_type)
    return task, base, root / "lora"


@pytest.mark.parametrize(
    "flags", [("--precision", "float32"), ("--precision", "float32", "--quantization", "int8")]
)
def test_an_archive_verifies(trained, flags, tmp_path, verify):  # noqa: F811
    task, base, adapter = trained
    code, checks = verify(pack(tmp_path, base, "--adapter", adapter, *flags))
    assert (code, set(checks) - having(checks, "ok")) == (0, {"TorchServe"}), checks
    assert task.name in checks["start"]["detail"]


def test_an_archive_that_pools_otherwise_fails(tmp_path, verify):  # noqa: F811
    mar = pack(tmp_path, base := embedder(tmp_path / "base"), "--precision", "float32")
    pooling = b'{"embedding_dimension": 32, "pooling_mode": "cls"}'
    other = altered(mar, tmp_path / "other.mar", {"model/1_Pooling/config.json": pooling})
    assert "answers of base" in having(verify(other, "--against", base)[1], "failed")


def test_a_merged_export_answers_a_batch_job_as_the_adapter_does(trained, tmp_path):
    task, base, adapter = trained
    assert marula("export", base, "--adapter", adapter, "--merge", "-o", tmp_path / "merged") == 0
    # What `bench` and `deploy` send.
    instances = [
        *next(Traffic(task.name, words=2).bodies())["instances"],
        {"prompt": "Hello"} | task.quick_options,
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, instances)))
    arguments = (
        tmp_path / "merged",
        tmp_path / "in.jsonl",
        "-o",
        tmp_path / "out.jsonl",
        "--precision",
        "float32",
    )
    assert marula("batch", *arguments) == 0
    rows = [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert rows == approximately(start(base, adapter=str(adapter)).predict(instances))
