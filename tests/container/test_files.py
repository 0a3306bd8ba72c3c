"""What can be checked of the image without building it."""

import configparser
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from marula.settings import load_settings
from marula.vertex.image import DEFAULT_CUDA

ROOT = Path(__file__).parents[2]
TAG = "us-central1-docker.pkg.dev/demo/marula/marula:cuda"


@pytest.fixture
def run(tmp_path):
    """Run a script of the project's, with programs that only note how they were called."""
    notes = tmp_path / "calls"
    for name in ("docker", "gcloud", "marula"):
        (tmp_path / name).write_text(
            f'#!/bin/sh\necho "{name} $*" >>"{notes}"\n'
            'case "$*" in\n'
            "  *describe*) exit 1 ;;\n"
            "  *print-access-token) echo secret ;;\n"
            '  login*) [ "$(cat)" = secret ] ;;\n'
            '  serve) echo "$AIP_HTTP_PORT ${MARULA_PORT:-unset}" ;;\n'
            "esac\n"
        )
        (tmp_path / name).chmod(0o755)

    def call(script, *arguments, **variables):
        notes.write_text("")
        env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"} | variables
        done = subprocess.run(
            [ROOT / script, *arguments], env=env, capture_output=True, text=True, cwd=tmp_path
        )
        return done, notes.read_text().splitlines()

    return call


def test_the_pins_satisfy_the_package():
    """If this fails, run scripts/pin_image."""
    lines = (ROOT / "container/requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = [setup["options.extras_require"][name] for name in ("bitsandbytes", "diffusers", "schema")]
    for line in filter(None, "\n".join([setup["options"]["install_requires"], *extras]).splitlines()):
        needed = Requirement(line)
        if needed.marker is None:
            assert pins[canonicalize_name(needed.name)] in needed.specifier


def test_pushing_makes_the_repository_and_keeps_the_token_off_the_command_line(run, tmp_path):
    done, calls = run("scripts/build_image", "--device=cuda", "--wheels", ".", "--push", TAG)
    where = "marula --project=demo --location=us-central1"
    assert done.returncode == 0, done.stderr
    assert calls[0] == (
        f"docker build --tag {TAG} --build-arg DEVICE=cuda --build-context wheels={tmp_path} "
        f"--platform linux/amd64 {ROOT}"
    )
    assert f"gcloud artifacts repositories create {where} --repository-format=docker" in calls
    assert "docker login --username oauth2accesstoken --password-stdin us-central1-docker.pkg.dev" in calls
    assert calls[-1] == f"docker push {TAG}"


def test_building_alone_needs_no_gcloud(run):
    assert run("scripts/build_image", "marula:cpu")[1] == [
        f"docker build --tag marula:cpu --build-arg DEVICE=cpu {ROOT}"
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "give the image's tag"),
        (("--device", "gpu", TAG), "must be cpu or cuda"),
        ((TAG, "--base"), "needs a value"),
        (("--wheels", "absent", TAG), "is not a folder"),
        (("--builder", "absent", TAG), "no builder"),
        (("--push", "us-central1-docker.pkg.dev/demo/marula"), "PROJECT/REPOSITORY/NAME"),
    ],
)
def test_a_mistake_stops_before_the_build(run, arguments, cause):
    done, calls = run("scripts/build_image", *arguments)
    assert (done.returncode, calls) == (2, [])
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("variables", "seen"),
    [
        ({}, "7080 unset"),
        ({"AIP_HTTP_PORT": "", "MARULA_PORT": "tcp://127.0.0.1:80"}, "7080 unset"),
        ({"AIP_HTTP_PORT": "8080", "MARULA_PORT": "9000"}, "8080 9000"),
    ],
)
def test_the_entry_points_port(run, variables, seen):
    assert run("container/entrypoint", "serve", **variables)[0].stdout.strip() == seen


def test_the_kserve_manifest_agrees_with_the_settings():
    manifest = yaml.safe_load((ROOT / "container/kserve.yaml").read_bytes())
    (container,) = manifest["spec"]["predictor"]["containers"]
    settings = load_settings(environ={each["name"]: each.get("value", "") for each in container["env"]})
    assert (
        settings.port
        == container["ports"][0]["containerPort"]
        == container["readinessProbe"]["httpGet"]["port"]
    )
    assert str(settings.port) == manifest["metadata"]["annotations"]["prometheus.kserve.io/port"]
    assert settings.predict_route == f"/v1/models/{manifest['metadata']['name']}:predict"


def test_the_image_is_labelled_with_its_cuda(run):
    assert (ROOT / "Dockerfile").read_text().count(f"ARG CUDA={DEFAULT_CUDA}\n") == 2
    (call,) = run("scripts/build_image", "--device=cuda", "--torch-index", "http://127.0.0.1/cu126", "a:b")[1]
    assert "--build-arg CUDA=12.6 " in call
