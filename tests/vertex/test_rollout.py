"""`marula deploy` and `marula undeploy`, with the real SDK against a fake API."""

import os
import shutil
import socket
import sys
import time
from types import SimpleNamespace

import pytest

from marula.vertex import api, client
from tests.fake_vertex import LOCATION, PROJECT, REGION, REPOSITORY, Refused, Replica

ENDPOINT = f"projects/{PROJECT}/locations/{REGION}/endpoints/chat"
BUCKET = f"{PROJECT}-marula-{REGION}"
OTHER_VERSION = ("--precision", "float32")


def deployed(vertex):
    return [each["id"] for each in vertex.endpoints["chat"]["deployedModels"]]


def split(vertex):
    return vertex.endpoints["chat"]["trafficSplit"]


def test_first_deployment(deploy, vertex, gcs, tiny_llama):
    digest = vertex.push_image("cuda", index=True)
    ran = deploy(tiny_llama, "--max-replicas", 3, "--target-utilization", 70)

    assert ran.code == 0, ran.err
    assert vertex.changes == ["create_endpoint", "upload_model", "deploy_model"]
    endpoint, (model,) = vertex.endpoints["chat"], vertex.models.values()
    assert endpoint["dedicatedEndpointEnabled"]
    assert endpoint["clientConnectionConfig"] == {"inferenceTimeout": "3600s"}
    container = model["containerSpec"]
    assert container["imageUri"] == f"{REPOSITORY}@{digest}"
    assert container["args"] == ["serve", "$(AIP_STORAGE_URI)/model"]
    assert container["env"] == [
        {"name": "MARULA_DEVICE", "value": "cuda"},
        {"name": "MARULA_TEST_INSTANCE", "value": '{"prompt": "Hello", "max_tokens": 8}'},
    ]
    assert int(container["sharedMemorySizeMb"]) == 1024
    startup = container["startupProbe"]
    assert startup["httpGet"] == container["healthProbe"]["httpGet"] == {"path": "/health", "port": 8080}
    assert startup["periodSeconds"] * startup["failureThreshold"] == 7200
    staged = {f"{model['artifactUri']}/model/{path.name}": path.read_bytes() for path in tiny_llama.iterdir()}
    assert {uri: stored.content for uri, stored in gcs.objects.items()} == staged
    assert gcs.owned[BUCKET]["location"] == REGION
    assert gcs.owned[BUCKET]["iamConfiguration"]["publicAccessPrevention"] == "enforced"

    (deployment,) = endpoint["deployedModels"]
    resources = deployment["dedicatedResources"]
    assert resources["machineSpec"]["machineType"] == "g2-standard-12"
    assert resources["machineSpec"]["minGpuDriverVersion"] == "580.65.06"
    assert deployment["enableContainerLogging"]
    assert (resources["minReplicaCount"], resources["maxReplicaCount"]) == (1, 3)
    assert [each["target"] for each in resources["autoscalingMetricSpecs"]] == [70, 70]
    assert split(vertex) == {deployment["id"]: 100}
    assert "starting model server" in ran.err
    assert f"marula predict Hello --endpoint {ENDPOINT}" in ran.out
    assert '{"text": "Hi"}' in ran.out


def test_running_again_changes_nothing_and_new_replicas_change_in_place(deploy, vertex, gcs, tiny_llama):
    first = deploy(tiny_llama, "--json").json
    vertex.changes.clear()
    gcs.uploads.clear()

    again = deploy(tiny_llama, "--json").json
    assert (again["deployment"], again["created"]) == (first["deployment"], [])
    assert vertex.changes == gcs.uploads == []

    assert deploy(tiny_llama, "--min-replicas", 2, "--json").json["deployment"] == first["deployment"]
    assert vertex.changes == ["mutate_deployed_model"]
    assert vertex.endpoints["chat"]["deployedModels"][0]["dedicatedResources"]["maxReplicaCount"] == 2


@pytest.mark.parametrize("change", ["weights", "image", "machine"])
def test_redeployment_takes_over_and_retires_the_old(deploy, vertex, gcs, tiny_llama, tmp_path, change):
    model = shutil.copytree(tiny_llama, tmp_path / "mon modèle")
    old = deploy(model, "--json").json["deployment"]
    gcs.uploads.clear()
    if change == "weights":
        # Neither the size nor the time tells.
        weights = model / "model.safetensors"
        status = weights.stat()
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "image":
        vertex.push_image("cuda")

    outcome = deploy(model, "--json", *(("--gpu", "t4") if change == "machine" else ())).json

    new = outcome["deployment"]
    assert (deployed(vertex), outcome["retired"]) == ([new], [old])
    assert vertex.splits == [{old: 100}, {new: 100}]
    assert bool(gcs.uploads) == (change == "weights")
    assert len(vertex.models) == (1 if change == "machine" else 2)


def test_the_driver_follows_the_images_cuda(deploy, vertex, tiny_llama):
    vertex.push_image("cuda", cuda="12.6")
    assert "needs CUDA 12.8 or newer" in deploy(tiny_llama, "--gpu", "rtx-pro-6000").err
    assert deploy(tiny_llama).code == 0
    (deployment,) = vertex.endpoints["chat"]["deployedModels"]
    assert deployment["dedicatedResources"]["machineSpec"]["minGpuDriverVersion"] == "525.60.13"


def test_a_second_adapter_does_not_stage_its_base_again(deploy, undeploy, vertex, gcs, tiny_adapters):
    def served():
        *_, model = vertex.models.values()
        folder = model["containerSpec"]["args"][2].partition("$(AIP_STORAGE_URI)")[2]
        assert f"{model['artifactUri']}/model/model.safetensors" in gcs.objects
        return gcs.objects[f"{model['artifactUri']}{folder}/adapter_model.safetensors"].content

    for name in ("one", "two"):
        gcs.uploads.clear()
        assert deploy(tiny_adapters[name]).code == 0
        assert served() == (tiny_adapters[name] / "adapter_model.safetensors").read_bytes()
    assert all("/adapters/" in uri for uri in gcs.uploads)
    assert not gcs.copies

    gcs.uploads.clear()
    assert deploy(tiny_adapters["two"], "--endpoint", "other").code == 0
    assert undeploy("--yes").code == 0
    assert not gcs.uploads
    assert served() == (tiny_adapters["two"] / "adapter_model.safetensors").read_bytes()


def test_a_long_request_keeps_its_connection_alive(deploy, tiny_llama):
    reply = client.call_endpoint(deploy(tiny_llama, "--json").json["endpoint"], {}, stream=True)
    with reply:
        connection = reply.raw.connection.sock
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == client.KEEP_ALIVE_SECONDS


def test_canary_is_tested_itself_and_then_promoted(deploy, vertex, tiny_llama):
    old = deploy(tiny_llama, "--json").json["deployment"]
    vertex.start = lambda *_: Replica(reply={"predictions": ["canary"]})

    outcome = deploy(tiny_llama, *OTHER_VERSION, "--canary", 5, "--json").json
    new = outcome["deployment"]
    assert (split(vertex), outcome["prediction"]) == ({old: 95, new: 5}, "canary")

    vertex.changes.clear()
    assert deploy(tiny_llama, *OTHER_VERSION, "--canary", 50).code == 0
    assert split(vertex) == {old: 50, new: 50}
    assert deploy(tiny_llama, *OTHER_VERSION).code == 0
    assert (split(vertex), deployed(vertex)) == ({new: 100}, [new])
    assert "deploy_model" not in vertex.changes


def test_canary_can_be_dropped(deploy, undeploy, vertex, tiny_llama):
    old = deploy(tiny_llama, "--json").json["deployment"]
    ran = deploy(tiny_llama, *OTHER_VERSION, "--canary", 30)
    new = deployed(vertex)[1]
    assert f"--deployment {new}" in ran.out

    assert undeploy("--deployment", new, "--yes").code == 0
    assert (split(vertex), deployed(vertex)) == ({old: 100}, [old])


def test_canary_needs_another_deployment(deploy, vertex, tiny_llama):
    ran = deploy(tiny_llama, "--canary", 10)
    assert (ran.code, vertex.changes) == (2, [])
    assert "needs another deployment" in ran.err


def test_failed_deployment_leaves_the_traffic_and_lists_what_it_made(deploy, vertex, tiny_llama):
    old = deploy(tiny_llama, "--json").json["deployment"]

    def crash(*_):
        raise Refused(400, "Model server exited unexpectedly.")

    vertex.start = crash
    ran = deploy(tiny_llama, *OTHER_VERSION)

    assert ran.code == 1
    assert (split(vertex), deployed(vertex)) == ({old: 100}, [old])
    assert "Deploying the model failed: Model server exited unexpectedly." in ran.err
    assert "gcloud logging read" in ran.err
    assert f"models/{list(vertex.models)[1]}" in ran.err.partition("Created")[2]

    vertex.start = lambda *_: Replica()
    vertex.changes.clear()
    assert deploy(tiny_llama, *OTHER_VERSION).code == 0
    assert "upload_model" not in vertex.changes


@pytest.mark.parametrize(
    ("replica", "options", "cause"),
    [
        (Replica(500, {"error": {"message": "out of memory"}}), (), "HTTP 500: out of memory"),
        (Replica(500, {"error": {"message": "out of memory"}}), ("--canary", 5), "HTTP 500: out of memory"),
        (Replica(503, {"error": "loading"}), (), "HTTP 503: loading"),
        (Replica(200, {"predictions": []}), (), "holds no prediction"),
    ],
)
def test_failed_test_request_puts_the_traffic_back(deploy, vertex, tiny_llama, replica, options, cause):
    old = deploy(tiny_llama, "--json").json["deployment"]
    vertex.start = lambda *_: replica

    ran = deploy(tiny_llama, *OTHER_VERSION, *options)

    assert ran.code == 1
    assert (split(vertex), deployed(vertex)) == ({old: 100}, [old])
    assert cause in ran.err
    assert f"traffic is back on deployment {old}" in ran.err


def test_failed_first_deployment_stops_costing_money(deploy, vertex, tiny_llama):
    vertex.start = lambda *_: Replica(500)
    ran = deploy(tiny_llama)
    assert (ran.code, deployed(vertex)) == (1, [])
    assert ENDPOINT in ran.err.partition("Created")[2]


def test_failed_promotion_keeps_the_canary_as_it_was(deploy, vertex, tiny_llama):
    deploy(tiny_llama)
    canary = deploy(tiny_llama, *OTHER_VERSION, "--canary", 20, "--json").json
    vertex.replicas[canary["deployment"]].status = 500

    assert deploy(tiny_llama, *OTHER_VERSION).code == 1
    assert split(vertex) == canary["traffic"]


def test_passing_faults_are_tried_again(deploy, vertex, tiny_llama, monkeypatch):
    monkeypatch.setattr("marula.vertex.rollout.SETTLE_SECONDS", 60)
    vertex.faults = {"get_operation": Refused(503, "Try again."), "predict": Refused(404, "Not there yet.")}
    assert deploy(tiny_llama).code == 0
    assert not vertex.faults


def test_failed_retirement_keeps_the_new_deployment(deploy, vertex, tiny_llama):
    old = deploy(tiny_llama, "--json").json["deployment"]
    vertex.faults["undeploy_model"] = Refused(403, "Permission denied.")

    ran = deploy(tiny_llama, *OTHER_VERSION)

    assert ran.code == 1
    assert split(vertex) == {deployed(vertex)[1]: 100}
    assert f"marula undeploy {ENDPOINT} --deployment {old}" in ran.err


def test_an_interrupted_run_is_taken_up_without_a_second_deployment(deploy, vertex, tiny_llama, monkeypatch):
    def interrupt(seconds):
        if "deploy_model" in vertex.changes:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(api, "time", SimpleNamespace(monotonic=time.monotonic, sleep=interrupt))
        ran = deploy(tiny_llama)
    assert (ran.code, deployed(vertex)) == (1, [])
    assert "may go on" in ran.err

    assert deploy(tiny_llama).code == 0
    assert vertex.changes.count("deploy_model") == len(deployed(vertex)) == 1


def test_a_private_endpoint_is_refused(deploy, vertex, tiny_llama):
    vertex.add_foreign("chat")
    vertex.endpoints["chat"]["network"] = "projects/123456/global/networks/inner"
    assert "is private" in deploy(tiny_llama).err
    assert vertex.changes == []


def test_a_refusal_is_one_line(deploy, vertex, tiny_llama):
    vertex.faults["get_endpoint"] = Refused(403, "Vertex AI API has not been used\nin this project.")
    ran = deploy(tiny_llama)
    assert ran.err.splitlines()[-1] == (
        f"Error: Reading {ENDPOINT} failed: Vertex AI API has not been used in this project."
    )


def test_a_bucket_of_the_default_name_in_another_project_gets_no_weights(deploy, gcs, tiny_llama):
    gcs.buckets |= {BUCKET, "mine"}
    ran = deploy(tiny_llama)
    assert "belongs to another project" in ran.err
    assert not gcs.objects

    assert deploy(tiny_llama, "--bucket", "gs://mine/staging/").code == 0
    assert gcs.objects
    assert all(uri.startswith("gs://mine/staging/marula/") for uri in gcs.objects)


def test_undeploy_asks_and_then_removes_everything(deploy, undeploy, vertex, gcs, tiny_llama, monkeypatch):
    deploy(tiny_llama)
    deploy(tiny_llama, *OTHER_VERSION, "--canary", 50)
    neighbour = gcs.put(next(iter(vertex.models.values()))["artifactUri"] + "-notes/keep.txt", b"mine")
    vertex.changes.clear()

    assert "add --yes" in undeploy().err
    assert undeploy("--dry-run", "--json").json["deployments"] == deployed(vertex)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdin, "readline", lambda *_: "n\n")
    assert undeploy().code == 1
    assert vertex.changes == []

    monkeypatch.setattr(sys.stdin, "readline", lambda *_: "y\n")
    assert undeploy().code == 0
    assert (vertex.endpoints, vertex.models, list(gcs.objects)) == ({}, {}, [neighbour])
    assert "there is no endpoint" in undeploy("--yes").err


@pytest.mark.parametrize("dedicated", [True, False])
def test_what_others_made_is_left(deploy, undeploy, vertex, tiny_llama, dedicated):
    theirs = vertex.add_foreign("chat", dedicated)

    ran = deploy(tiny_llama)
    assert f"{theirs}: not made by Marula" in ran.out
    assert list(split(vertex)) == deployed(vertex)[1:]

    assert "made no deployment" in undeploy("--deployment", theirs, "--yes").err
    assert undeploy("--yes").code == 0
    assert (split(vertex), deployed(vertex), list(vertex.models)) == ({theirs: 100}, [theirs], ["theirs"])


def test_a_model_that_was_also_deployed_by_hand_stays(deploy, undeploy, vertex, gcs, tiny_llama):
    deploy(tiny_llama)
    (model_id,), staged = vertex.models, dict(gcs.objects)
    vertex.add_foreign("elsewhere", model=model_id)

    report = undeploy("--yes", "--json").json

    assert report["kept"] == [f"{LOCATION}/models/{model_id}: a deployment that Marula did not make uses it"]
    assert (list(vertex.endpoints), list(vertex.models), gcs.objects) == (["elsewhere"], [model_id], staged)
