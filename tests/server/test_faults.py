"""Overload, faults, the API key and Vertex's log format, on both back ends."""

import contextlib
import json

import pytest
import requests

from tests.server import fault_trial
from tests.server.fault_trial import ENDLESS, assert_answers, wait_until_idle
from tests.server.load_trial import open_request
from tests.server.paced import text_of
from tests.servers import BACKENDS, events_of, serve, wait_for

KEY, TOKEN = "the-api-key", "hf_secret"


@pytest.fixture(scope="module", params=BACKENDS)
def server(request, paced_env, tiny_adapters):
    env = paced_env | {"MARULA_API_KEY": KEY, "HF_TOKEN": TOKEN, "AIP_MODE": "PREDICTION"}
    with fault_trial.faulty_server(request.param, env, tiny_adapters["one"]) as running:
        yield running


def test_the_api_key_covers_everything_but_health(server):
    def status(route, **options):
        method = "POST" if route == "/predict" else "GET"
        return requests.request(method, server.url + route, json={"instances": ["a"]}, **options).status_code

    assert status("/health") == status("/ping") == 200
    for route in ("/predict", "/info", "/metrics", "/", "/v1/models", "/nowhere"):
        assert status(route) == 401
    for wrong in ("Bearer the-api-ke", "Bearer ", "Basic !", KEY, "Bearer é"):
        assert status("/predict", headers={"Authorization": wrong}) == 401
    assert status("/predict", headers={"X-API-Key": KEY, "Authorization": "Bearer googles-token"}) == 200
    assert status("/predict", auth=("anyone", KEY)) == 200
    # A browser sends a remembered password whichever page asks.
    assert status("/predict", auth=("anyone", KEY), headers={"Origin": "http://elsewhere.test"}) == 403


def test_secrets_travel_by_the_environment_alone(server):
    assert server.worker().environ()["HF_TOKEN"] == TOKEN
    written = b"".join(path.read_bytes() for path in server.temp.rglob("*") if path.is_file())
    commands = " ".join(word for process in server.descendants() for word in process.cmdline())
    for secret in (KEY, TOKEN):
        assert secret.encode() not in written and secret not in commands + server.log


def test_the_workers_threads_spin_only_briefly(server):
    assert server.worker().environ()["GOMP_SPINCOUNT"] == "3000"


def test_a_full_queue_gets_429_until_a_place_is_free(server):
    with contextlib.ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(open_request(server, {"instances": ["a"], "parameters": ENDLESS}))
        wait_for(lambda: server.metric("marula_requests_open") == 8, "a full queue")
        refused = server.post({"instances": ["a"]})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert server.get("/health").status_code == 200
    wait_until_idle(server)
    assert_answers(server)


def test_replies_far_over_torchserves_size_limit_arrive_whole(server):
    expected = "".join(f"a{step} " + "x" * 10**7 for step in range(2))
    assert server.predict(["a"], steps=2, padding=10**7) == [{"text": expected}]
    *_, last, _ = events_of(server.stream(["a"], steps=2, padding=4 * 10**6))
    assert len(last["prediction"]["text"]) == 8 * 10**6 + len(text_of("a", 2))


@pytest.mark.parametrize(
    "fault", [*fault_trial.SURVIVABLE, fault_trial.kill_worker, fault_trial.ruin_the_model]
)
def test_the_server_survives(server, fault):
    fault(server)


def test_on_vertex_every_log_line_is_json_with_a_severity(server):
    server.post({"instances": [{"prompt": "a", "fail_at": 0}]}, headers={"X-Request-Id": "failing"})
    entries = [json.loads(line) for line in server.log.splitlines()]
    assert any(each["severity"] == "INFO" and each["message"].startswith("Loaded /") for each in entries)
    assert any(each["severity"] == "ERROR" and "RuntimeError" in each["message"] for each in entries)
    assert [each["status"] for each in entries if each.get("request_id") == "failing"] == [500]


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_servers_run_side_by_side_and_leave_nothing_however_they_end(backend, paced_env):
    limits = {"MARULA_DRAIN_TIMEOUT": 4} | ({"MARULA_STEP_TIMEOUT": 4} if backend == "embedded" else {})
    with (
        serve("--backend", backend, env=paced_env, wait=False) as first,
        serve("--backend", backend, env=paced_env | limits) as second,
    ):
        first.wait_until_healthy()
        assert_answers(first)
        if backend == "torchserve":
            fault_trial.kill_jvm(first)
        else:
            fault_trial.hang_a_step(second)
        fault_trial.kill_gateway(first)
        fault_trial.terminate_gateway(second)
