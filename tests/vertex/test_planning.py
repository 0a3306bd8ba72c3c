"""What `marula deploy` decides and refuses before it calls Vertex AI."""

import dataclasses
import json
import os
import shutil
import subprocess

import pytest
from google.auth.exceptions import DefaultCredentialsError
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from marula.errors import UsageError
from marula.settings import Settings, load_settings
from marula.vertex import client, traffic
from marula.vertex.bundle import read_bundle
from marula.vertex.client import EndpointName
from marula.vertex.machines import choose_machine
from marula.vertex.plan import default_endpoint_id
from tests import tiny, tiny_diffusion, tiny_encoders, tiny_seq2seq
from tests.fake_hub import FakeHub
from tests.fake_vertex import PROJECT, REGION, REPOSITORY

WHERE = ("--project", PROJECT, "--region", REGION)
TOKEN = "hf_" + "x" * 34


def staged(vertex, gcs):
    """The container's arguments, and the staged files by their names inside the model's folder."""
    *_, model = vertex.models.values()
    prefix = f"{model.get('artifactUri')}/"
    files = {uri.removeprefix(prefix): each.content for uri, each in gcs.objects.items() if prefix in uri}
    return model["containerSpec"]["args"][1:], files


def files_of(folder, prefix="model"):
    return {f"{prefix}/{path.name}": path.read_bytes() for path in folder.iterdir()}


def test_only_the_model_is_staged(deploy, vertex, gcs, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "run")
    for name in (".env", "optimizer.pt", "train.csv", "training_data.json", "run.py", "pytorch_model.bin"):
        (folder / name).write_text("private")
    assert deploy(folder).code == 0
    assert staged(vertex, gcs)[1] == files_of(tiny_llama)

    assert deploy(folder, "--include", "*.csv").code == 0
    assert staged(vertex, gcs)[1] == files_of(tiny_llama) | {"model/train.csv": b"private"}
    *_, model = vertex.models.values()
    variables = {each["name"]: each["value"] for each in model["containerSpec"]["env"]}
    fetched = load_settings(environ=variables).fetcher().model(f"{model['artifactUri']}/model")
    assert (fetched / "train.csv").exists()

    gcs.uploads.clear()
    (folder / "README.md").write_text(TOKEN)
    assert "README.md" in deploy(folder).err
    assert not gcs.uploads


def test_a_model_in_a_bucket_is_copied_there(deploy, vertex, gcs, tiny_llama):
    uri = gcs.put_folder("gs://models/llama", tiny_llama)
    gcs.put("gs://models/llama-v2/config.json", b"{}")
    first = deploy(uri, "--json").json
    assert staged(vertex, gcs)[1] == files_of(tiny_llama)
    assert gcs.uploads == []

    assert deploy(uri, "--json").json["model"] == first["model"]
    gcs.put_folder(uri, tiny_llama)
    assert deploy(uri, "--json").json["model"] != first["model"]


@pytest.mark.parametrize("access", ["public", "public and --stage", "mirrored", "gated", "private"])
def test_a_hub_model_is_pinned_or_staged(deploy, vertex, gcs, tiny_llama, tmp_path, monkeypatch, access):
    monkeypatch.setenv("MARULA_API_KEY", "local-secret")
    with FakeHub(tmp_path / "hub") as hub, monkeypatch.context() as patch:
        commit = hub.put("org/llama", tiny_llama)
        patch.setenv("HF_TOKEN", TOKEN)
        if access != "mirrored":
            patch.delenv("HF_ENDPOINT")
        if access in ("gated", "private"):
            getattr(hub, access)["org/llama"] = TOKEN
        plan = deploy("org/llama", "--dry-run")
        ran = deploy("org/llama", *(["--stage"] if "stage" in access else []))

    assert ran.code == 0, ran.err
    if access == "public":
        assert staged(vertex, gcs) == ([f"org/llama@{commit}"], {})
        assert not gcs.owned
    else:
        assert staged(vertex, gcs) == (["$(AIP_STORAGE_URI)/model"], files_of(tiny_llama))
    visible = plan.out + ran.out + ran.err + json.dumps([vertex.models, vertex.endpoints])
    assert TOKEN not in visible
    assert "local-secret" not in visible


@pytest.mark.parametrize("kind", ["local", "in a bucket", "thin"])
def test_an_archive(deploy, marula, vertex, gcs, tiny_llama, tmp_path, kind):
    mar = tmp_path / "llama.mar"
    model = (gcs.put_folder("gs://models/llama", tiny_llama), "--thin") if kind == "thin" else (tiny_llama,)
    assert marula("pack", *model, "-o", mar, "--max-model-len", 64).code == 0

    gcs.put("gs://models/store/llama.mar", mar.read_bytes())
    ran = deploy("gs://models/store" if kind == "in a bucket" else mar)

    assert ran.code == 0, ran.err
    arguments, files = staged(vertex, gcs)
    if kind == "in a bucket":
        assert (arguments, files) == (
            ["$(AIP_STORAGE_URI)/archive/llama.mar"],
            {"archive/llama.mar": mar.read_bytes()},
        )
    else:
        assert (arguments, files) == (["$(AIP_STORAGE_URI)/model"], files_of(tiny_llama))
    (model,) = vertex.models.values()
    assert {"name": "MARULA_MAX_MODEL_LEN", "value": "64"} in model["containerSpec"]["env"]


def test_each_task_gets_a_request_that_it_accepts(tiny_llama, tmp_path):
    from marula.runtime import Runtime

    head = tiny.lora(
        tiny_llama, tmp_path / "head", auto_class=AutoModelForSequenceClassification, task_type="SEQ_CLS"
    )
    models = {
        "text-classification": head,
        "seq2seq": tiny_seq2seq.seq2seq_lm(tmp_path / "translator", "m2m100"),
        "text-to-image": tiny_diffusion.stable_diffusion(tmp_path / "painter"),
    }
    for task, folder in models.items():
        settings = Settings(model=str(folder))
        bundle = read_bundle(settings)
        assert bundle.task == task
        assert len(Runtime(settings).predict([bundle.test_instance])) == 1


def cut_short(folder, adapter):
    os.truncate(folder / "model.safetensors", 100_000)


def without_tokenizer(folder, adapter):
    for path in folder.glob("tokenizer*"):
        path.unlink()


def with_unknown_architecture(folder, adapter):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "unheard_of"}))


def saved_by_notepad(folder, adapter):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")


def with_another_models_adapter(folder, adapter):
    tiny.causal_lm(folder, hidden_size=32)
    return "--adapter", adapter


def with_a_deeper_models_adapter(folder, adapter):
    tiny.causal_lm(folder, num_hidden_layers=1)
    return "--adapter", adapter


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (cut_short, "model.safetensors is cut short"),
        (without_tokenizer, "model holds no tokenizer"),
        (with_unknown_architecture, "unheard_of"),
        (saved_by_notepad, "byte-order mark"),
        (with_another_models_adapter, "its config and the model need"),
        (with_a_deeper_models_adapter, "match nothing"),
    ],
)
def test_a_faulty_model_is_refused_first(
    deploy, vertex, gcs, tiny_llama, tiny_adapters, tmp_path, spoil, cause
):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    ran = deploy(folder, *(spoil(folder, tiny_adapters["one"]) or ()))
    assert (ran.code, vertex.changes, gcs.objects) == (1, [], {})
    assert cause in ran.err


@pytest.mark.parametrize(
    ("kind", "options", "quantization"),
    [
        ("llama", {"use_dora": True, "modules_to_save": ["embed_tokens", "lm_head"]}, None),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}, None),
        ("llama", {"trainable_token_indices": [5, 6]}, None),
        ("llama", {"init_lora_weights": "pissa"}, None),
        ("llama", {}, "4bit"),
        ("gpt2", {"use_dora": True, "bias": "all", "fan_in_fan_out": True}, None),
        ("t5", {}, None),
    ],
)
def test_sound_adapters_pass_the_rehearsal(tmp_path, kind, options, quantization):
    make, adapt = (
        (tiny_seq2seq.seq2seq_lm, tiny_seq2seq.lora) if kind == "t5" else (tiny.causal_lm, tiny.lora)
    )
    adapter = adapt(make(tmp_path / "base", kind), tmp_path / "adapter", **options)
    bundle = read_bundle(Settings(model=str(adapter), quantization=quantization))
    assert [folder.partition("/")[0] for folder in bundle.parts] == ["model", "adapters"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--task", "text-to-image"), "cannot do text-to-image"),
        (("--task", "seq2seq"), "cannot do seq2seq"),
        (("--task", "sequence-classification-lora"), "no trained classification head"),
        (("--quantization", "awq"), "needs a checkpoint in that format"),
        (("--image", "europe-west4-docker.pkg.dev/p/r/marula"), "in the endpoint's region"),
        (
            ("--image", f"{REPOSITORY}:absent"),
            f"scripts/build_image --device cuda --push {REPOSITORY}:absent",
        ),
        (("--image", f"{REPOSITORY}:cpu"), "cannot use a GPU"),
        (("--image", f"{REPOSITORY}:arm"), "not an x86-64 image"),
        (("--image", f"{REPOSITORY}:other"), "not a Marula image"),
        (("--endpoint", "My Model"), "cannot name an endpoint"),
        (("--endpoint", "projects/p/locations/europe-west4/endpoints/1"), "contradicts --region"),
        (("--region", "us-central1-a"), "is not a region"),
        (("--min-replicas", 3, "--max-replicas", 2), "is below"),
        (("--bucket", "my-bucket"), "must look like gs://"),
        (("--test-instance", "Hello"), "takes a JSON object"),
        (("--env", f"HF_TOKEN={TOKEN}"), "looks like a secret"),
        (("--env", f"NOTE={TOKEN}"), "looks like a secret"),
        (("--env", TOKEN), "takes NAME=VALUE"),
        (("--env", "AIP_HTTP_PORT=1"), "cannot set"),
        (("--env", "MODEL_ID=other"), "cannot set"),
        (("--env", "MARULA_MAX_QUEU=5"), "no such setting"),
        (("--env", "MARULA_MAX_QUEUE=many"), "MARULA_MAX_QUEUE: "),
        (("--env", "MARULA_ADAPTER_ROOT=gs://b/adapters"), "--service-account"),
    ],
)
def test_a_mistake_is_refused_first(deploy, vertex, gcs, tiny_llama, options, cause):
    vertex.push_image("cpu", "cpu")
    vertex.push_image("arm", architecture="arm64", index=True)
    vertex.push_image("other", device=None)
    ran = deploy(tiny_llama, *options)
    assert ran.code
    assert (vertex.changes, gcs.objects) == ([], {})
    assert cause in ran.err
    assert TOKEN not in ran.err
    assert len(ran.err.splitlines()) == 1


def test_without_an_image_it_says_how_to_make_one(marula, tiny_llama):
    ran = marula("deploy", tiny_llama, *WHERE, "--device", "cpu")
    assert ran.code == 2
    assert f"scripts/build_image --device cpu --push {REPOSITORY}:cpu" in ran.err


def test_without_credentials_it_says_how_to_sign_in(marula, monkeypatch):
    def none(**_):
        raise DefaultCredentialsError("Your default credentials were not found. To set them up, see...")

    monkeypatch.setattr(client.google.auth, "default", none)
    assert marula("undeploy", "chat", *WHERE).err == (
        "Error: Google Cloud sign-in failed: Your default credentials were not found. "
        "Run: gcloud auth application-default login\n"
    )


def test_dry_run_prints_a_script_that_keeps_every_value(marula, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "it's a $(model); é")
    note = "a, b;: 'c' $(d) \"e\""
    arguments = (
        "deploy",
        folder,
        *WHERE,
        "--image",
        f"{REPOSITORY}:cuda",
        "--env",
        f"NOTE={note}",
        "--dry-run",
    )
    plan = marula(*arguments, "--json").json
    # Functions that print their arguments stand in for the two programs.
    recorders = 'gcloud() { printf \'%s\\n\' "$@"; }; curl() { gcloud "$@"; }\n'
    script = subprocess.run(
        ["bash", "-euc", recorders + marula(*arguments).out], capture_output=True, text=True
    )

    assert (script.returncode, script.stderr) == (0, "")
    words = script.stdout.splitlines()
    assert json.loads(words[words.index("-d") + 1]) == plan["endpoint"]
    assert {str(path) for path in folder.iterdir()} <= set(words)
    test = 'MARULA_TEST_INSTANCE={"prompt": "Hello", "max_tokens": 8}'
    assert f"--container-env-vars=^;::^MARULA_DEVICE=cuda;::{test};::NOTE={note.replace('$', '$$')}" in words
    assert "--min-gpu-driver-version=580.65.06" in words
    assert "--container-args=serve,$(AIP_STORAGE_URI)/model" in words
    assert f"--artifact-uri={plan['model']['artifactUri']}" in words
    assert "--accelerator=type=nvidia-l4,count=1" in words


@pytest.mark.parametrize("make", [tiny_encoders.embedder, tiny_encoders.tagger, tiny_encoders.reader])
def test_an_encoder_answers_the_instance_that_its_deployment_is_tested_with(marula, make, tmp_path):
    folder = make(tmp_path / "model")
    plan = marula("deploy", folder, *WHERE, "--image", f"{REPOSITORY}:cpu", "--dry-run", "--json").json
    variables = {each["name"]: each["value"] for each in plan["model"]["containerSpec"]["env"]}
    [prediction] = tiny_encoders.start(folder).predict([json.loads(variables["MARULA_TEST_INSTANCE"])])
    assert prediction.keys() & {"embedding", "entities", "answer"}


def test_the_default_endpoint_follows_the_place_and_not_the_name(marula, tiny_llama, tmp_path, monkeypatch):
    def endpoint(folder):
        return marula("deploy", folder, *WHERE, "--dry-run", "--json").json["endpoint"]["displayName"]

    one, two = (shutil.copytree(tiny_llama, tmp_path / run / "Final") for run in "ab")
    monkeypatch.chdir(one)
    assert endpoint(one) == endpoint(".") != endpoint(two)
    assert endpoint(one).startswith("final-")


@pytest.fixture(scope="module")
def sized(tiny_llama):
    """A bundle of so many billion bfloat16 parameters."""
    bundle = read_bundle(Settings(model=str(tiny_llama)))

    def resize(billions, **settings):
        count = int(billions * 1e9)
        facts = dataclasses.replace(
            bundle.facts, parameters=count, quantizable_parameters=count, dtype="bfloat16"
        )
        return dataclasses.replace(bundle, facts=facts, **settings)

    return resize


@pytest.mark.parametrize(
    ("billions", "settings", "wishes", "machine"),
    [
        (8, {}, {}, "g2-standard-12 with 1 x L4"),
        (8, {"precision": "float32"}, {}, "a2-highgpu-1g with 1 x A100 40GB"),
        (32, {}, {}, "a2-ultragpu-1g with 1 x A100 80GB"),
        (32, {"quantization": "4bit"}, {}, "g2-standard-12 with 1 x L4"),
        # It is quantized layer by layer, so it never takes its 28 GB.
        (14, {"quantization": "int8"}, {}, "g2-standard-12 with 1 x L4"),
        (60, {}, {}, "a2-ultragpu-2g with 2 x A100 80GB"),
        (14, {}, {"gpu": "NVIDIA_L4"}, "g2-standard-24 with 2 x L4"),
        (8, {}, {"gpu": "h100-80gb"}, "a3-highgpu-1g with 1 x H100 80GB"),
        (8, {}, {"machine_type": "G2-standard-48"}, "g2-standard-48 with 4 x L4"),
        (1, {}, {"machine_type": "n1-standard-4", "gpu": "t4"}, "n1-standard-4 with 1 x T4"),
        (1, {}, {"machine_type": "n1-standard-4"}, "n1-standard-4"),
        (8, {}, {"device": "cpu"}, "n2-highmem-8"),
    ],
)
def test_machines(sized, billions, settings, wishes, machine):
    assert str(choose_machine(sized(billions, **settings), **wishes)) == machine


@pytest.mark.parametrize(
    ("billions", "settings", "wishes", "cause"),
    [
        (700, {}, {}, "needs about 1.5 TB"),
        (14, {}, {"machine_type": "g2-standard-8"}, "g2-standard-8 with 1 x L4 can give 23.6 GB"),
        (8, {}, {"machine_type": "e2-standard-4"}, "e2-standard-4 can give"),
        (1, {"precision": "bfloat16"}, {"gpu": "t4"}, "has no bfloat16"),
        (1, {}, {"gpu": "l4", "machine_type": "n1-standard-4"}, "no machine type with L4"),
        (1, {}, {"gpu": "l5"}, "unknown GPU"),
        (1, {}, {"gpu": "l4", "device": "cpu"}, "contradicts"),
    ],
)
def test_machines_that_do_not_fit(sized, billions, settings, wishes, cause):
    with pytest.raises(UsageError, match=cause):
        choose_machine(sized(billions, **settings), **wishes)


@given(st.dictionaries(st.sampled_from("abcde"), st.integers(0, 100)), st.integers(1, 100))
def test_a_split_adds_up_and_keeps_proportions(before, share):
    after, rest = traffic.with_share(before, "a", share), traffic.others(before, "a")
    assert sum(after.values()) == 100
    assert after["a"] == (share if rest else 100)
    for each in rest:
        assert abs(after.get(each, 0) - rest[each] * (100 - share) / sum(rest.values())) < 1


@given(st.text(max_size=200))
def test_any_path_gives_a_valid_endpoint(path):
    name = EndpointName(PROJECT, REGION, default_endpoint_id([path]))
    assert EndpointName.parse(str(name)) == name
