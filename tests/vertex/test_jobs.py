"""`marula batch` on Vertex AI, with the real SDK against a fake API whose replicas run the real model."""

import json
import random
import subprocess
import time
from types import SimpleNamespace

import pytest

from marula.runtime import Runtime
from marula.settings import load_settings
from marula.vertex import jobs
from marula.worker.frames import WorkerRequest
from marula.worker.service import Service
from tests import tiny
from tests.fake_vertex import PROJECT, REGION, REPOSITORY

PROMPTS = ["The marula tree", "grows in", "the woodlands", "of Africa"]
ROWS = [{"key": f"row-{index}", "prompt": prompt} for index, prompt in enumerate(PROMPTS)]
GREEDY = ("-p", "max_tokens=4", "-p", "temperature=0")


@pytest.fixture(scope="module")
def container(tiny_llama):
    runtime = Runtime(load_settings({"model": str(tiny_llama)}, environ={}))
    service = Service(runtime)

    def post(instances):
        chunks = service.take(WorkerRequest("1", "/predict", json.dumps({"instances": instances}).encode()))
        while not chunks:
            chunks = service.step()
        return json.loads(chunks[0].data)

    yield post
    runtime.close()


@pytest.fixture
def ran_jobs(vertex, gcs, container):
    """The jobs that ran, each with its rows. As on Vertex AI, a request fails whole, and order is lost."""
    ran = []

    def run(job):
        rows = list(
            map(json.loads, gcs.objects[job["inputConfig"]["gcsSource"]["uris"][0]].content.splitlines())
        )
        ran.append((job, [row["prompt"] for row in rows]))
        size, answered, failed = job["manualBatchTuningParameters"]["batchSize"], [], []
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            keys = [{"key": row.pop(job["instanceConfig"]["keyField"])} for row in some]
            reply = container(some)
            if "error" in reply:
                failed += [key | reply for key in keys]
            else:
                answered += [
                    key | {"prediction": each} for key, each in zip(keys, reply["predictions"], strict=True)
                ]
        random.Random(0).shuffle(answered)
        folder = f"{job['outputConfig']['gcsDestination']['outputUriPrefix']}/prediction-x-{len(ran)}"
        files = {
            "prediction.results-0": answered[:1],
            "predictions_0002.jsonl": answered[1:],
            "errors_0001.jsonl": failed,
        }
        for name, lines in files.items():
            gcs.put(f"{folder}/{name}", "".join(f"{json.dumps(line)}\n" for line in lines).encode())
        gcs.put(f"{folder}/prediction.errors_stats-0", b"('Post request fails', 1)\n")
        return {
            "state": "JOB_STATE_SUCCEEDED" if answered else "JOB_STATE_FAILED",
            "completionStats": {"successfulCount": len(answered), "failedCount": len(failed)},
            "outputInfo": {"gcsOutputDirectory": folder},
        }

    vertex.run_job = run
    return ran


@pytest.fixture
def batch(marula, tiny_llama, tmp_path, ran_jobs):
    def run(rows, *options):
        (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        where = ("--project", PROJECT, "--region", REGION, "--image", f"{REPOSITORY}:cuda")
        files = (tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
        return marula("batch", tiny_llama, *files, *where, *GREEDY, *options)

    return run


def written(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]


def test_a_job_gives_the_models_answers_in_order(batch, marula, vertex, gcs, ran_jobs, tiny_llama, tmp_path):
    ran = batch(ROWS, "--replicas", 3)

    assert ran.code == 0, ran.err
    assert [line["instance"] for line in written(tmp_path)] == ROWS
    assert [line["prediction"]["text"] for line in written(tmp_path)] == tiny.reference_texts(
        tiny_llama, PROMPTS, 4
    )
    ((job, _),) = ran_jobs
    resources = job["dedicatedResources"]
    assert (resources["startingReplicaCount"], resources["maxReplicaCount"]) == (3, 3)
    assert resources["machineSpec"]["minGpuDriverVersion"] == "580.65.06"
    assert not (vertex.endpoints or vertex.jobs or [uri for uri in gcs.objects if "/model/" not in uri])

    assert marula("undeploy", ran.err.split()[-1], "--yes").code == 0
    assert not (vertex.models or gcs.objects)


def test_a_bad_row_fails_alone(batch, ran_jobs, tmp_path):
    rows = [ROWS[0], {"prompt": "Hi", "top_p": 7}, {"prompt": "Ho", "adapter": "absent"}, ROWS[1]]
    assert batch(rows).code == 1
    lines = written(tmp_path)
    assert ["prediction" in line for line in lines] == [True, False, False, True]
    assert "top_p" in lines[1]["error"]["message"]
    assert "unknown adapter" in lines[2]["error"]["message"]
    assert [prompts for _, prompts in ran_jobs] == [[PROMPTS[0], "Ho", PROMPTS[1]]] * 2


def test_a_second_run_takes_up_the_job(batch, vertex, tmp_path, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(jobs, "time", SimpleNamespace(monotonic=time.monotonic, sleep=interrupt))
        assert "goes on, and costs money" in batch(ROWS).err
    assert batch(ROWS).code == 0
    assert (vertex.changes.count("create_job"), len(written(tmp_path))) == (1, len(ROWS))


def test_a_job_that_fails_names_its_cause_and_is_made_again(batch, vertex, tmp_path):
    working = vertex.run_job
    vertex.run_job = lambda job: {"state": "JOB_STATE_FAILED", "error": {"message": "No quota."}}
    assert "ended as failed: No quota." in batch(ROWS).err
    assert written(tmp_path) == []
    vertex.run_job = working
    assert batch(ROWS).code == 0


def test_a_dry_run_prints_a_script_and_changes_nothing(batch, vertex, gcs, tmp_path):
    rows = [*ROWS, {"prompt": 5}]
    plan = batch(rows, "--dry-run", "--json").json
    recorders = 'gcloud() { printf \'%s\\n\' "$@"; }; curl() { gcloud "$@"; }\n'
    words = subprocess.check_output(["bash", "-euc", recorders + batch(rows, "--dry-run").out], text=True)
    assert json.loads(words.splitlines()[-2]) == plan["job"]
    assert plan["summary"]["Rows"] == "5, of which 1 are refused"
    assert not (vertex.changes or gcs.objects or (tmp_path / "out.jsonl").exists())
