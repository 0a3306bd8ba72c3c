"""Runs `marula batch` as a Vertex AI batch prediction job, and puts its answers back in order."""

import json
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from rich.console import Console

from ..descriptions import TASKS, describe
from ..errors import BadRequest, MarulaError
from ..messages import Json
from ..offline.batch import Answering, digest
from ..offline.instances import Instances, Reading
from ..offline.output import Answer
from ..offline.rows import Row, Rows
from ..storage.fingerprint import fingerprint
from ..storage.gcs import GcsSource
from ..storage.push import upload_file
from ..storage.source import Absent, FolderSource
from . import staging
from .api import LONGEST_POLL_SECONDS, Vertex, VertexError
from .ownership import labels_of, resource_id
from .plan import Plan
from .rollout import prepare_model

# The field that tells which row an answer belongs to. Vertex AI does not pass it to the container.
KEY = "key"
ROWS_FILE = "rows.jsonl"
# Instances in one request to a replica: enough to fill its batch, and few enough to answer in time.
_BATCH_SIZE, _IMAGE_BATCH_SIZE = 256, 4
_WROTE_OUTPUT = ("JOB_STATE_SUCCEEDED", "JOB_STATE_PARTIALLY_SUCCEEDED")
_FAILED, _GIVEN_UP = "JOB_STATE_FAILED", ("JOB_STATE_CANCELLING", "JOB_STATE_CANCELLED", "JOB_STATE_EXPIRED")


def job_resource(plan: Plan, name: str, batch_size: int | None = None) -> Json:
    folder = job_folder(plan, name)
    images = describe(plan.bundle.task).output == "image"
    return {
        "displayName": name,
        "labels": labels_of(plan.endpoint),
        "model": plan.model_name,
        "serviceAccount": plan.service_account or "",
        "inputConfig": {"instancesFormat": "jsonl", "gcsSource": {"uris": [f"{folder}/{ROWS_FILE}"]}},
        "instanceConfig": {"instanceType": "object", "keyField": KEY},
        "outputConfig": {"predictionsFormat": "jsonl", "gcsDestination": {"outputUriPrefix": folder}},
        "dedicatedResources": {
            "machineSpec": plan.machine_spec,
            "startingReplicaCount": plan.max_replicas,
            "maxReplicaCount": plan.max_replicas,
        },
        "manualBatchTuningParameters": {
            "batchSize": batch_size or (_IMAGE_BATCH_SIZE if images else _BATCH_SIZE)
        },
    }


def job_folder(plan: Plan, name: str) -> str:
    return f"{plan.bucket}/marula-jobs/{plan.endpoint.region}/{name}"


class VertexHost:
    """A job is named by its model and rows, so a second run takes up the job that the first one began."""

    def __init__(self, plan: Plan, console: Console) -> None:
        self._plan, self._console = plan, console
        self._jobs: list[Json] = []

    def identity(self) -> object:
        bundle = self._plan.bundle
        return [bundle.base_fingerprint, bundle.arguments, bundle.variables, self._plan.variables]

    @contextmanager
    def start(self, rows: Rows, reading: Reading) -> Iterator[tuple[Instances, Answering]]:
        instances = Instances(TASKS.load(self._plan.bundle.task), reading, rows)
        self._vertex = Vertex(self._plan.endpoint, self._console)
        # An empty name makes a database on disk that ends with its connection.
        with tempfile.TemporaryDirectory() as folder, closing(sqlite3.connect("")) as self._store:
            self._store.execute(
                "CREATE TABLE answers (line INTEGER PRIMARY KEY, prediction TEXT, error TEXT)"
            )
            self._folder = Path(folder)
            yield instances, partial(self._answers, rows, instances)
        for job in self._jobs:
            # The job goes first: without its files, a job that is found again would look as if it had failed.
            self._vertex.delete_job(job["name"])
            staging.unstage(job_folder(self._plan, job["displayName"]))

    def _answers(self, rows: Rows, instances: Instances, left: Iterator[Row]) -> Iterator[list[Answer]]:
        # One instance that the model refuses fails its whole request. Those rows are sent again one by one.
        silence = self._run_job(rows, instances, batch_size=None)
        silence = self._run_job(rows, instances, batch_size=1) or silence
        while some := list(islice(left, _BATCH_SIZE)):
            yield [(row, self._outcome(row, instances, silence)) for row in some]

    def _outcome(self, row: Row, instances: Instances, silence: str | None) -> object:
        prediction, error = self._stored(row)
        if prediction:
            return json.loads(prediction)
        try:
            instances.check(instances.of(row))
        except BadRequest as refusal:
            return refusal.with_traceback(None)
        return VertexError(error or silence or "Vertex AI gave no answer")

    def _stored(self, row: Row) -> tuple[str | None, str | None]:
        found = self._store.execute("SELECT prediction, error FROM answers WHERE line = ?", [row.line])
        return found.fetchone() or (None, None)

    def _run_job(self, rows: Rows, instances: Instances, batch_size: int | None) -> str | None:
        """Run the rows that have no prediction yet. Returns the job's own error, if it has one."""
        plan, path = self._plan, self._folder / ROWS_FILE
        with path.open("w", encoding="ascii") as file:
            for row in rows:
                try:
                    if not self._stored(row)[0]:
                        print(
                            json.dumps(instances.check(instances.of(row)) | {KEY: str(row.line)}), file=file
                        )
                except BadRequest:
                    continue
        if not path.stat().st_size:
            return None
        name = f"marula-{digest([plan.model_id, fingerprint(FolderSource(path)), batch_size])[:16]}"
        job = next(filter(_is_of_use, self._vertex.jobs(name)), None)
        if job is None:
            prepare_model(plan, self._vertex, self._console, [])
            if not plan.given_bucket:
                staging.ensure_bucket(plan.bucket, plan.endpoint)
            upload_file(path, f"{job_folder(plan, name)}/{ROWS_FILE}", force=True)
            job = self._vertex.create_job(job_resource(plan, name, batch_size))
        job = self._wait(job)
        cause = job.get("error", {}).get("message")
        if job["state"] in _GIVEN_UP or not (_is_of_use(job) or self._jobs):
            raise VertexError(f"{job['name']} ended as {_state(job)}: {cause or 'no cause was given'}")
        self._jobs.append(job)
        self._collect(job)
        return str(cause) if cause else None

    def _wait(self, job: Json) -> Json:
        started, said = time.monotonic(), None
        try:
            while True:
                done = job.get("completionStats", {}).get("successfulCount", 0)
                if (news := f"Job {resource_id(job['name'])}: {_state(job)}, {done} rows answered") != said:
                    self._console.print(said := news)
                if job["state"] in (*_WROTE_OUTPUT, _FAILED, *_GIVEN_UP):
                    return job
                time.sleep(min((time.monotonic() - started) / 4, LONGEST_POLL_SECONDS) + 0.02)
                job = self._vertex.job(job["name"])
        except (MarulaError, KeyboardInterrupt) as error:
            raise VertexError(
                f"{str(error) or 'interrupted'}\n{job['name']} goes on, and costs money until it ends. "
                "Run this again to collect its answers, or cancel it in the Cloud console."
            ) from error

    def _collect(self, job: Json) -> None:
        """The files' names differ between the API's reference and reports from users, so all are read."""
        if not (uri := job.get("outputInfo", {}).get("gcsOutputDirectory")):
            return
        try:
            source = GcsSource(f"{uri.rstrip('/')}/", everything=True)
        except Absent:
            return
        source.download(folder := self._folder / "answers")
        for name in source.files:
            with (folder / name).open("rb") as file:
                self._store.executemany(
                    "INSERT INTO answers VALUES (?, ?, ?) ON CONFLICT DO UPDATE "
                    "SET prediction = excluded.prediction, error = excluded.error WHERE prediction IS NULL",
                    filter(None, map(_read_answer, file)),
                )


def _is_of_use(job: Json) -> bool:
    """A job in which many rows failed is given up as failed, and still has the others' answers."""
    if job["state"] == _FAILED:
        stats = job.get("completionStats", {})
        return any(int(stats.get(count, 0)) > 0 for count in ("successfulCount", "failedCount"))
    return job["state"] not in _GIVEN_UP


def _state(job: Json) -> str:
    return str(job["state"]).removeprefix("JOB_STATE_").replace("_", " ").lower()


def _read_answer(line: bytes) -> tuple[int, str | None, str | None] | None:
    """The row's line in the input, and its prediction or error. A summary of the errors is no row's."""
    try:
        answer = json.loads(line)
        key = int(answer[KEY] if KEY in answer else answer["instance"][KEY])
    except (ValueError, LookupError, TypeError):
        return None
    if "prediction" in answer:
        return key, json.dumps(answer["prediction"]), None
    error = answer.get("error")
    return key, None, error and str(error.get("message", error) if isinstance(error, dict) else error)
