"""Faults, each with what must hold after it. All take a server that `faulty_server` started."""

import contextlib
import os
import signal
import threading
import uuid

import psutil

from tests.fake_gcs import FakeGcs
from tests.server.load_trial import open_request
from tests.server.paced import text_of
from tests.servers import events_of, serve, wait_for

ENDLESS = {"steps": 10**6, "pause": 0.02}
# Limits small enough for the faults to reach.
ENVIRONMENT = {"MARULA_MAX_BATCH": 4, "MARULA_MAX_QUEUE": 4, "MARULA_CLIENT_TIMEOUT": 2}
ENVIRONMENT |= {"MARULA_ADAPTER_ROOT": "gs://bucket/adapters", "MARULA_RETRY_SECONDS": 1}


@contextlib.contextmanager
def faulty_server(backend, env, adapter):
    """`env` selects the paced task. The server gets a `bucket`, and `new_instance` to fetch from it."""
    with FakeGcs() as bucket, serve("--backend", backend, env=ENVIRONMENT | env) as server:

        def new_instance():
            uri = bucket.put_folder(f"gs://bucket/adapters/{uuid.uuid4()}", adapter)
            return {"prompt": "a", "adapter": uri}

        server.bucket, server.new_instance = bucket, new_instance
        yield server


def assert_answers(server):
    assert server.predict(["ok"], steps=3) == [{"text": text_of("ok", 3)}]


def wait_until_idle(server):
    idle = ("marula_requests_open", "marula_instances_running", "marula_instances_waiting")
    wait_for(lambda: not any(map(server.metric, idle)), "the server to be idle")


def wait_until_gone(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(lives, processes)), "the processes to end", 60)


def assert_nothing_left(server, processes):
    wait_until_gone(processes)
    assert list(server.temp.iterdir()) == []


def _kill_in_mid_stream(server, victim, number):
    processes, restarts = server.descendants(), server.metric("marula_worker_restarts_total")
    events = events_of(server.stream(["a"], **ENDLESS))
    next(events)
    with open_request(server, {"instances": ["b"], "parameters": ENDLESS}) as plain:
        wait_for(lambda: server.metric("marula_instances_running") == 2, "both requests")
        victim.send_signal(number)
        *_, last = events
        assert last["error"]["code"] == plain.getresponse().status == 503
    assert server.get("/health").status_code == 503
    server.wait_until_healthy()
    assert_answers(server)
    wait_until_gone(processes)
    assert server.metric("marula_worker_restarts_total") == restarts + 1
    assert len(list(server.temp.glob("marula-*"))) == 1


def kill_worker(server, number=signal.SIGKILL):
    _kill_in_mid_stream(server, server.worker(), number)


def kill_jvm(server, number=signal.SIGKILL):
    _kill_in_mid_stream(server, server.descendant("ModelServer"), number)


def terminate_worker(server):
    kill_worker(server, signal.SIGTERM)


def terminate_jvm(server):
    kill_jvm(server, signal.SIGTERM)


def kill_idle_worker(server):
    server.worker().kill()
    wait_for(lambda: server.get("/health").status_code == 503, "health to fail")
    server.wait_until_healthy()
    assert_answers(server)


def _assert_replaced(server, instance, status):
    worker = server.worker()
    assert server.post({"instances": [instance]}).status_code == status
    wait_until_gone([worker])
    wait_for(lambda: server.get("/health").status_code == 503, "health to fail")
    server.wait_until_healthy()
    assert_answers(server)


def ruin_the_model(server):
    _assert_replaced(server, {"prompt": "a", "ruin": True}, 500)
    assert "the model no longer answers: RuntimeError('asked to fail')" in server.log


def hang_a_step(server):
    """It needs a short MARULA_STEP_TIMEOUT."""
    _assert_replaced(server, {"prompt": "a", "pause": 9999}, 503)


def fail_a_step(server):
    *deltas, last = events_of(server.stream(["a"], steps=9, fail_at=2))
    assert ([event["delta"]["text"] for event in deltas], last["error"]["code"]) == (["a0 ", "a1 "], 500)
    assert server.post({"instances": [{"prompt": "a", "fail_at": 0, "stream": True}]}).status_code == 500
    assert_answers(server)


def exhaust_memory(server):
    """The worker may take 50 MB more, and is asked for a reply that needs several times that."""
    worker = server.worker()
    limits = worker.rlimit(psutil.RLIMIT_AS)
    worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + 50 * 10**6, limits[1]))
    response = server.post({"instances": [{"prompt": "a", "padding": 10**7, "steps": 12}]})
    assert response.status_code in (500, 503) and "error" in response.json()
    server.wait_until_healthy()
    assert_answers(server)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker.rlimit(psutil.RLIMIT_AS, limits)


def fill_the_disk(server):
    """No file of the worker's may grow past 1 kB, as an adapter's would."""
    worker, instance = server.worker(), server.new_instance()
    limits = worker.rlimit(psutil.RLIMIT_FSIZE)
    worker.rlimit(psutil.RLIMIT_FSIZE, (1000, limits[1]))
    response = server.post({"instances": [instance]})
    worker.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert response.status_code == 502 and "cannot be fetched" in response.text
    wait_for(lambda: server.post({"instances": [instance]}).ok, "the fetch to be tried again")


def lose_the_bucket(server):
    loaded, missing = server.new_instance(), server.new_instance()
    server.predict([loaded])
    server.bucket.on_request = lambda _: 503
    assert server.post({"instances": [missing]}).status_code == 502
    assert server.predict([loaded]) == [{"text": text_of("a", 1)}]
    assert server.get("/health").status_code == 200
    server.bucket.on_request = lambda _: None


def stall_the_bucket(server):
    asked, released = threading.Event(), threading.Event()
    server.bucket.on_download = lambda *_: asked.set() or (released.wait() and None)
    with open_request(server, {"instances": [server.new_instance()]}) as waiting:
        wait_for(asked.is_set, "the download")
        assert_answers(server)
        assert server.get("/health").status_code == 200
        released.set()
        assert waiting.getresponse().status == 200


def stall_reading(server):
    with open_request(
        server, {"instances": ["a"], "parameters": ENDLESS | {"padding": 200_000, "stream": True}}
    ):
        wait_for(lambda: server.metric("marula_instances_running"), "the request")
        assert_answers(server)
        wait_until_idle(server)
    assert server.metric('marula_requests_total{route="/predict",status="499"}')


def stall_writing(server):
    with open_request(server, {"instances": ["a"]}) as client:
        client.getresponse().read()
        client.request("POST", "/predict", b'{"inst', server.headers | {"Content-Length": "99"})
        assert_answers(server)
        assert client.getresponse().status == 408


SURVIVABLE = [fail_a_step, stall_reading, stall_writing, stall_the_bucket, lose_the_bucket, exhaust_memory]


def terminate_gateway(server):
    """A stream that fits in the drain time is finished, and an endless one ends with an error."""
    processes = server.descendants()
    endless, short = (events_of(server.stream(["a"], steps=steps, pause=0.02)) for steps in (10**6, 25))
    server.process.terminate()
    wait_for(lambda: server.get("/health").status_code == 503, "health to fail")
    assert server.post({"instances": ["a"]}).status_code == 503
    assert list(short)[-2:] == [{"index": 0, "prediction": {"text": text_of("a", 25)}}, "[DONE]"]
    assert list(endless)[-1]["error"]["code"] == 503
    assert server.process.wait(60) == 0
    assert_nothing_left(server, processes)


def kill_gateway(server):
    """Even a worker that is deep in a step goes with it."""
    processes = server.descendants()
    with open_request(server, {"instances": [{"prompt": "a", "pause": 999}]}):
        wait_for(lambda: server.metric("marula_requests_open"), "the request")
        assert server.get("/health").status_code == 200
        os.killpg(server.process.pid, signal.SIGKILL)
    assert_nothing_left(server, processes)
