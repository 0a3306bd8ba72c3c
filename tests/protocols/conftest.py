"""One real server for each task, shared by the tests of every client."""

import pytest

from tests import tiny_chat, tiny_classifiers, tiny_diffusion
from tests.servers import serve


@pytest.fixture(scope="session")
def text_server(tiny_llama, tiny_adapters):
    adapters = [f"--adapter={name}={folder}" for name, folder in tiny_adapters.items()]
    flags = ("--backend", "embedded", "--precision", "float32", *adapters)
    with serve(tiny_llama, *flags, env={"MARULA_API_KEY": "sesame"}) as server:
        yield server


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    return tiny_chat.fine_tune(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    return tiny_classifiers.classifier(
        tmp_path_factory.mktemp("classifier"), labels=("<b>bad</b>", "fair", "good")
    )


@pytest.fixture(scope="session")
def classifier_server(classifier_folder):
    """Its task has Model Garden's name, so its predict route answers with a bare class index."""
    flags = ("--backend", "embedded", "--precision", "float32", "--task", "sequence-classification-lora")
    with serve(classifier_folder, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    tiny_diffusion.stable_diffusion(folder)
    return folder


@pytest.fixture(scope="session")
def image_server(image_folder):
    with serve(image_folder, "--backend", "embedded", "--precision", "float32") as server:
        yield server
