"""`marula serve` with a tiny Llama and two adapters, on both back ends."""

import gzip
import io
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from marula.cli import main
from marula.protocols.body import MAX_BODY_BYTES
from tests import tiny
from tests.server import load_trial
from tests.servers import BACKENDS, events_of, serve, wait_for

GREEDY = {"max_tokens": 12, "temperature": 0}
HELLO = {"instances": ["Hello"], "parameters": GREEDY}
VERTEX_ROUTE = "/v1/endpoints/1/deployedModels/2"


@pytest.fixture(scope="module", params=BACKENDS)
def server(request, tiny_llama, tiny_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("Mes modèles")
    shutil.copytree(tiny_llama, folder / "le modèle")
    # The folder that a user works in must not be searched for modules.
    for name in ("json.py", "tokenizers.py"):
        (folder / name).write_text("raise SystemExit('shadowed')")
    flags = ["--backend", request.param, "--precision", "float32"]
    flags += [f"--adapter={name}={path}" for name, path in tiny_adapters.items()]
    env = {
        "AIP_HEALTH_ROUTE": VERTEX_ROUTE,
        "AIP_PREDICT_ROUTE": f"{VERTEX_ROUTE}:predict",
        "AIP_STORAGE_URI": "",
    }
    env |= {"MARULA_ALLOWED_HOSTS": "other.test, Models.Example"}
    with serve("le modèle", *flags, env=env, cwd=folder) as running:
        yield running


@pytest.fixture(scope="module")
def cases(tiny_llama, tiny_adapters):
    return load_trial.reference_cases(tiny_llama, tiny_adapters, GREEDY["max_tokens"])


@pytest.fixture(scope="module")
def hello(tiny_llama):
    return tiny.reference_texts(tiny_llama, ["Hello"], GREEDY["max_tokens"])[0]


def test_concurrent_prompts_over_base_and_adapters_equal_peft_alone(server, cases):
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda case: server.predict([case[0]])[0]["text"], cases))
    assert answers == [text for _, text in cases]


def test_streamed_chunks_join_to_the_plain_reply(server):
    (plain,) = server.predict(["Elephants"], max_tokens=60, seed=3, temperature=1)
    *deltas, last, done = events_of(server.stream(["Elephants"], max_tokens=60, seed=3, temperature=1))
    assert "".join(event["delta"]["text"] for event in deltas) == plain["text"]
    assert (last["prediction"], done) == (plain, "[DONE]")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slots(server, stream):
    before = server.metric("marula_completion_tokens_total")
    body = {
        "instances": ["a"] * 4000,
        "parameters": {"max_tokens": 400, "ignore_eos": True, "stream": stream},
    }
    with load_trial.open_request(server, body):
        wait_for(lambda: server.metric("marula_instances_running"), "the request to run")
    wait_for(lambda: server.metric("marula_instances_running") == 0, "the slots")
    assert server.metric("marula_instances_waiting") == server.metric("marula_kv_blocks_used") == 0
    assert server.metric("marula_completion_tokens_total") - before < 4000 * 400 / 4


def test_a_model_garden_request_gets_that_containers_reply(server, hello):
    instance = {"prompt": "Hello", "max_tokens": 12, "top_k": 1, "unknown": 1}
    reply = server.post({"instances": [instance]}, "/predictions/peft_serving").json()
    assert reply == {"predictions": ["Prompt:\nHello\nOutput:\n" + hello.strip("\n")]}


def test_every_health_and_predict_route_answers(server, hello):
    assert [server.get(route).status_code for route in ("/health", "/ping", VERTEX_ROUTE)] == [200] * 3
    for route in ("/predictions/any", "/v1/models/any:predict", f"{VERTEX_ROUTE}:predict"):
        assert server.post(HELLO, route).json()["predictions"][0]["text"] == hello
    info = server.get("/info").json()
    assert (info["task"], info["adapters"], info["dialect"]) == ("text-generation", ["one", "two"], "native")
    for response, status in [(server.get("/predict"), 405), (server.post(HELLO, "/abort"), 404)]:
        assert response.status_code == status
        assert "POST /predict" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "content_type",
    [None, "application/x-www-form-urlencoded", "text/plain; charset=x", "multipart/form-data"],
)
def test_the_content_type_does_not_matter(server, hello, content_type):
    response = server.post(json.dumps(HELLO).encode("utf-8-sig"), headers={"Content-Type": content_type})
    assert response.json()["predictions"][0]["text"] == hello


def test_a_bad_request_names_its_field(server):
    response = server.post({"instances": ["a", {"prompt": "b", "température": 1, "stream": True}]})
    assert response.status_code == 400
    error = {
        "code": 400,
        "message": "instances[1].température: unknown field",
        "index": 1,
        "field": "température",
    }
    assert response.json() == {"error": error}


def test_the_body_limit_holds_however_the_body_comes(server, hello):
    fitting = json.dumps(HELLO).encode().ljust(MAX_BODY_BYTES)
    assert server.post(fitting).json()["predictions"][0]["text"] == hello
    assert server.post(fitting + b" ").status_code == 413
    assert requests.post(f"{server.url}/predict", data=iter([fitting, b" "])).status_code == 413
    packed = {"Content-Encoding": "gzip"}
    assert server.post(gzip.compress(fitting * 8, 1), headers=packed).status_code == 413
    assert server.post(b"not gzip", headers=packed).status_code == 400


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://elsewhere.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "rebound.test", "Origin": "http://rebound.test", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.rebound.test"}, 403),
        ({"Host": "["}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "models.example", "Origin": "https://models.example"}, 200),
    ],
)
def test_only_the_servers_own_page_may_drive_it(server, headers, status):
    response = server.post(HELLO, headers=headers)
    assert response.status_code == status
    assert "Access-Control-Allow-Origin" not in response.headers


def test_nothing_listens_beyond_loopback_and_torchserve_wants_its_own_key(server):
    processes = [server.descendants()[0].parent(), *server.descendants()]
    sockets = [
        each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"
    ]
    assert {address.ip.removeprefix("::ffff:") for address in sockets} == {"127.0.0.1"}
    private = [address.port for address in sockets if not server.url.endswith(f":{address.port}")]
    refusals = []
    for port in private:
        for route in ("/predictions/marula", "/models?url=model"):
            try:
                response = requests.post(f"http://127.0.0.1:{port}{route}", json=HELLO, timeout=60)
            except requests.ConnectionError:  # A gRPC port.
                continue
            assert response.status_code >= 400
            refusals.append(response.text)
    assert not private or any("Token Authorization failed" in text for text in refusals)


def test_request_ids_are_echoed_or_made_and_logs_hold_no_prompt(server):
    body = {"instances": ["a private prompt"], "parameters": GREEDY}
    assert server.post(body, headers={"X-Request-Id": "mine-1"}).headers["X-Request-Id"] == "mine-1"
    made = server.post(body | {"x": 1}, headers={"X-Request-Id": "two words"}).headers["X-Request-Id"]
    assert re.fullmatch("[0-9a-f]{32}", made)
    assert re.search(rf"/predict 200 \S+ s id=mine-1 .*\n.*/predict 400 \S+ s id={made}\n", server.log)
    assert "private" not in server.log


def test_the_log_has_the_workers_lines_and_none_of_torchserves(server):
    assert "INFO Loaded le modèle" in server.log
    assert all(re.match(r"\d\d:\d\d:\d\d INFO ", line) for line in server.log.splitlines()), server.log


def test_metrics_count_requests_and_tokens(server):
    names = ['marula_requests_total{route="/predict",status="200"}', "marula_first_token_seconds_count"]
    names += ["marula_completion_tokens_total"]
    server.predict(["a"], max_tokens=1)
    before = [server.metric(name) for name in names]
    list(events_of(server.stream(["a"], max_tokens=5, ignore_eos=True)))
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [1, 1, 5]
    assert server.metric("marula_adapters_loaded") == 2
    assert server.metric('marula_memory_bytes{device="cpu",kind="allocated"}') > 0


def test_mixed_load_loses_nothing(server, cases):
    figures = load_trial.mixed_load(server, cases, count=300, clients=16)
    assert (figures["sent"], figures["lost"], figures["wrong"], figures["kv_blocks_held"]) == (300, 0, 0, 0)
    assert min(figures["malformed"], figures["abandoned"]) > 10


def test_marula_predict(server, hello, cases, capsys, monkeypatch):
    command = ["predict", "--url", server.url, "-p", "max_tokens=12", "-p", "temperature=0"]

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([*command, *arguments])
        return stopped.value.code, *capsys.readouterr()

    assert run("Hello") == run("Hello", "--stream") == (0, f"{hello}\n", "")
    for encoding, expected in [("utf-8-sig", hello), ("utf-16", "not UTF-8 text")]:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Hello".encode(encoding))))
        assert expected in "".join(run("-")[1:])
    instance, text = next(case for case in cases if case[0]["adapter"] == "two")
    assert json.loads(run(instance["prompt"], "--adapter", "two", "--json")[1])["text"] == text
    (chat,) = server.predict([{"messages": [{"role": "user", "content": "Hello"}]}], **GREEDY)
    assert run("Hello", "--chat")[1] == chat["text"] + "\n"
    code, _, error = run("Hello", "-p", "colour=red")
    assert (code, error) == (1, "Error: the server answered HTTP 400: instances[0].colour: unknown field\n")
