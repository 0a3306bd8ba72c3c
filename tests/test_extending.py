"""The example package of docs/extending.md, as it is and as it was released, installed with pip."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer, pipeline

from marula.errors import BadRequest
from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny, tiny_classifiers, tiny_encoders

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"


@pytest.fixture(scope="module", autouse=True, params=["page", "released"])
def example_package(request, tmp_path_factory):
    source, site = tmp_path_factory.mktemp("marula-extras"), tmp_path_factory.mktemp("site")
    if request.param == "released":
        shutil.copytree(Path(__file__).parent / "released" / "marula-extras", source, dirs_exist_ok=True)
    else:
        for name, text in re.findall(
            r"^`([\w.]+)`\n\n```\w+\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S
        ):
            (source / name).write_text(text, "utf-8")
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check", "--no-cache-dir"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield request.param
    for module in source.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.fixture
def serve():
    runtimes = []

    def serve(folder, **settings):
        runtimes.append(Runtime(Settings(model=str(folder), precision="float32", device="cpu", **settings)))
        return runtimes[-1]

    yield serve
    for runtime in runtimes:
        runtime.close()


@pytest.mark.parametrize(
    ("quantization", "least", "most"), [(None, 0, 1e-5), ("int8", 1e-5, 0.02), ("float8", 1e-3, 0.1)]
)
def test_the_added_task_runs_in_any_mode(example_package, serve, tmp_path, quantization, least, most):
    (fills_masks if example_package == "page" else embeds)(serve, tmp_path, quantization, least, most)


def fills_masks(serve, tmp_path, quantization, least, most):
    folder = tiny_encoders.tagger(tmp_path)
    AutoModelForMaskedLM.from_pretrained(folder).save_pretrained(folder)
    runtime = serve(folder, task="fill-mask", quantization=quantization)
    [result] = runtime.predict([{"prompt": "the ___ tree"}])
    wanted = [each["score"] for each in pipeline("fill-mask", str(folder), device="cpu")("the [MASK] tree")]
    assert least <= (torch.tensor(result["scores"]) / torch.tensor(wanted) - 1).norm() < 5 * most
    with pytest.raises(BadRequest, match="it must have one ___"):
        runtime.predict([{"prompt": "the tree"}])


def embeds(serve, tmp_path, quantization, least, most):
    """The package's `embedding` wins over the built-in one, which would take the first token here."""
    encoder, prompts = tiny_classifiers.classifier(tmp_path, head=False), tiny.prompts(3)
    tiny_encoders.add_modules(encoder, pooling={"pooling_mode": "cls"})
    model, tokenizer = AutoModel.from_pretrained(encoder), AutoTokenizer.from_pretrained(encoder)
    runtime = serve(encoder, task="embedding", quantization=quantization)

    for prompt, result in zip(prompts, runtime.predict([{"prompt": each} for each in prompts]), strict=True):
        mean = model(**tokenizer(prompt, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert least <= (torch.tensor(result["embedding"]) - mean / mean.norm()).norm() < most
    with pytest.raises(BadRequest, match=r"instances\[0\].prompt: it has \d+ tokens"):
        runtime.predict([{"prompt": tiny.TEXT * 2}])


def test_the_added_mode_runs_in_a_built_in_task_with_an_adapter(serve, tiny_llama, tiny_adapters, tmp_path):
    rounded, prompts = tiny.reference_model(tiny_llama), tiny.prompts(3)
    for layer in rounded.model.modules():
        if isinstance(layer, torch.nn.Linear):
            scales = layer.weight.abs().amax(1, keepdim=True) / 448
            layer.weight.data = (layer.weight / scales).to(torch.float8_e4m3fn).float() * scales
    rounded.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)

    runtime = serve(tiny_llama, quantization="float8", adapter=str(tiny_adapters["one"]))
    results = runtime.predict([{"prompt": each, "max_tokens": 8, "temperature": 0} for each in prompts])
    assert [each["text"] for each in results] == tiny.reference_texts(
        tmp_path, prompts, 8, tiny_adapters["one"]
    )
