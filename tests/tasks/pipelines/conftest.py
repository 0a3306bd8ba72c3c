import pytest
import transformers

from marula.runtime import Runtime
from marula.settings import load_settings
from tests import tiny, tiny_media


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return tiny_media.vit(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return tiny_media.whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def vit_lora(vit, tmp_path_factory):
    kind = transformers.AutoModelForImageClassification
    return tiny.lora(vit, tmp_path_factory.mktemp("vit-lora"), 1, kind, modules_to_save=["classifier"])


@pytest.fixture(scope="session")
def whisper_lora(whisper, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("whisper-lora"), transformers.AutoModelForSpeechSeq2Seq
    return tiny.lora(whisper, folder, 1, kind, target_modules=["q_proj", "v_proj", "fc1"], lora_alpha=64)


@pytest.fixture(scope="session")
def start():
    def start(folder, **flags):
        return Runtime(
            load_settings({"model": str(folder), "precision": "float32"} | flags), owns_process=False
        )

    return start
