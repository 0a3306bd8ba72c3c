"""Hooks in the service, in archives, in a deployment's bundle and in a handler's subclass."""

import json
import sys
from types import SimpleNamespace

import pytest

from marula.archive.manifest import read_manifest
from marula.archive.verify import Verification
from marula.errors import UsageError
from marula.protocols.garden import GARDEN_ROUTE
from marula.runtime.hooks import load_hooks
from marula.settings import Settings
from marula.vertex.bundle import read_bundle
from marula.worker.frames import ABORT, WorkerRequest
from marula.worker.startup import load_service
from tests import tiny
from tests.docs import manual
from tests.folders import marula
from tests.servers import ask

PROMPT = "Elephants walk"
HOOKS = """\ufeff
import threading

from marula.errors import BadRequest

gates = {"before": threading.Event(), "after": threading.Event()}


def preprocess(instance):
    if "ticket" not in instance:
        raise BadRequest("every instance needs one", "ticket")
    if instance.get("hold") == "before":
        gates["before"].wait()
    return {"prompt": instance.pop("ticket").strip(), "temperature": 0}


def postprocess(prediction, instance):
    if instance.get("hold") == "after":
        gates["after"].wait()
    if instance.get("exit"):
        raise SystemExit
    return {instance["ticket"]} if instance.get("set") else [instance["ticket"], prediction]
""".replace("\n", "\r\n")


def body(*instances, **parameters):
    return {"instances": instances, "parameters": {"max_tokens": 4} | parameters}


@pytest.fixture(scope="module", autouse=True)
def _usual_switch_interval():
    usual = sys.getswitchinterval()
    yield
    sys.setswitchinterval(usual)


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    path = tmp_path_factory.mktemp("hooks") / "my hooks.py"
    path.write_bytes(HOOKS.encode())
    return str(path)


@pytest.fixture(scope="module")
def archive(tiny_llama, hooks, tmp_path_factory):
    target = tmp_path_factory.mktemp("hooked") / "model"
    assert marula("pack", tiny_llama, "--hooks", hooks, "--unpacked", "-o", target) == 0
    return target


@pytest.fixture(scope="module")
def service(archive):
    service = load_service({"model": str(archive), "trust_remote_code": True})
    service.gates = sys.modules["marula_hooks"].gates
    yield service
    for gate in service.gates.values():
        gate.set()


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return tiny.reference_texts(tiny_llama, [PROMPT], 4)[0]


def test_hooks_get_the_clients_json_on_every_predict_route(service, expected):
    given = body({"ticket": f" {PROMPT} ", "inputs": "not TGI's"})
    for route in ("/predict", "/predict/native", "/predictions/any"):
        ((ticket, prediction),) = ask(service, given, route)[1]["predictions"]
        assert (ticket, prediction["text"]) == (f" {PROMPT} ", expected)
    assert ask(service, given, GARDEN_ROUTE)[1]["predictions"][0][1].startswith(f"Prompt:\n{PROMPT}\n")
    completion = ask(service, {"prompt": PROMPT, "max_tokens": 4, "temperature": 0}, "/v1/completions")[1]
    assert completion["choices"][0]["text"] == expected


def test_nothing_in_a_stream_passes_by_postprocess(service, expected):
    status, (event, done) = ask(service, body({"ticket": PROMPT}, stream=True, logprobs=1))
    prediction = event["prediction"][1]
    assert (status, done, prediction["text"], len(prediction["logprobs"])) == (200, "[DONE]", expected, 4)


@pytest.mark.parametrize(
    ("instance", "status", "words"),
    [
        ({}, 400, "instances[1].ticket: every instance needs one"),
        ({"ticket": 7}, 500, "AttributeError while running the hook preprocess"),
        ({"ticket": "a", "exit": True}, 500, "postprocess tried to exit"),
        ({"ticket": "a", "set": True}, 500, "not JSON"),
    ],
)
def test_a_hook_that_fails_fails_only_its_request(service, instance, status, words):
    answered, reply = ask(service, body({"ticket": "a"}, instance))
    assert answered == status
    assert words in reply["error"]["message"]
    assert ask(service, body({"ticket": "a"}))[0] == 200


@pytest.mark.parametrize("place", ["before", "after"])
def test_slow_hooks_hold_up_nobody(service, place):
    def send(name, **fields):
        service.take(WorkerRequest(name, "/predict", json.dumps(body({"ticket": "a"} | fields)).encode()))

    def next_reply():
        while not (chunks := service.step()):
            pass
        return [(chunk.id, chunk.status) for chunk in chunks]

    for number in range(9):
        send(f"slow {number}", hold=place)
    send("quick")
    assert next_reply() == [("quick", 200)]
    for number in range(1, 9):
        service.take(WorkerRequest(f"slow {number}", ABORT))
    service.gates[place].set()
    assert (next_reply(), service.busy) == ([("slow 0", 200)], False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def pre_process(instance): ...", "defines neither"),
        ("import absent_package", "cannot be loaded: ModuleNotFoundError.*absent_package"),
        ("async def preprocess(instance): ...", "plain function"),
        ("def postprocess(a, b, c): ...", r"postprocess\(prediction, instance\)"),
    ],
)
def test_hooks_that_cannot_work_stop_the_start(tmp_path, text, words):
    (tmp_path / "hooks.py").write_text(text)
    with pytest.raises(UsageError, match=words):
        load_hooks(Settings(hooks=str(tmp_path / "hooks.py")))


def test_an_archive_runs_only_its_own_hooks_and_only_when_trusted(archive, hooks, tiny_llama, tmp_path):
    assert read_manifest(archive).format == 2
    for start in ({"flags": {"model": str(archive)}}, {"archive": archive}):
        with pytest.raises(UsageError, match="--trust-remote-code"):
            load_service(**start)
    with pytest.raises(UsageError, match="hooks of its own"):
        load_service({"model": str(archive), "trust_remote_code": True, "hooks": hooks})
    assert marula("pack", tiny_llama, "--unpacked", "-o", tmp_path / "plain") == 0
    assert read_manifest(tmp_path / "plain").format == 1


def test_verify_checks_the_hooks(archive, hooks, tmp_path):
    def checks(instances=(), **settings):
        settings = Settings(backend="embedded", **settings)
        return Verification(str(archive), settings, list(instances)).checks()

    def verdict(*instances, **settings):
        return next(check.status for check in checks(instances, **settings) if check.subject == "hooks")

    (tmp_path / "other.py").write_text("def preprocess(instance): ...")
    assert (verdict(), verdict(trust_remote_code=True)) == ("unchecked", "ok")
    assert verdict(hooks=str(tmp_path / "other.py")) == verdict({"prompt": "a"}, hooks=hooks) == "failed"
    whole = checks([{"ticket": PROMPT}], hooks=hooks)
    assert [check.subject for check in whole if check.status != "ok"] == ["TorchServe"]
    failed = (each for each in checks([{"ticket": "a", "set": True}], hooks=hooks) if each.status == "failed")
    assert next(failed).detail == "the hook postprocess gave a value that is not JSON"


def test_a_deployment_stages_the_hooks(archive, hooks, tiny_llama):
    with pytest.raises(UsageError, match="--trust-remote-code"):
        read_bundle(Settings(model=str(archive)))
    plain, packed = Settings(model=str(tiny_llama), hooks=hooks), Settings(model=str(archive))
    for settings in (plain, packed.model_copy(update={"trust_remote_code": True})):
        bundle = read_bundle(settings)
        folder, _, name = bundle.arguments[-1].removeprefix("--hooks=$(AIP_STORAGE_URI)/").rpartition("/")
        assert bundle.parts[folder].read(name) == HOOKS.encode()


def test_a_handlers_own_methods_are_hooks(tiny_llama, expected, tmp_path, monkeypatch):
    from marula.torchserve.handler import MarulaHandler

    class Handler(MarulaHandler):
        def preprocess(self, instance):
            return {"prompt": super().preprocess(instance)["ticket"], "temperature": 0}

        def postprocess(self, prediction):
            return prediction["text"]

    monkeypatch.setenv("MODEL_ID", str(tiny_llama))
    handler = Handler()
    handler.initialize(SimpleNamespace(system_properties={"model_dir": tmp_path}))
    assert ask(handler.service, body({"ticket": PROMPT})) == (200, {"predictions": [expected]})


def test_the_manuals_example(tiny_llama, tmp_path):
    text = manual.text_of("hooks")
    (tmp_path / "hooks.py").write_text(manual.blocks(text, "python")[0])
    service = load_service({"model": str(tiny_llama), "hooks": str(tmp_path / "hooks.py")})
    status, reply = ask(service, text.partition("-d '")[2].partition("'")[0].encode())
    assert (status, list(reply["predictions"][0])) == (200, ["id", "summary"])
