"""The manual's examples, run as they are written but for the model and the port."""

import contextlib
import json
import re
import runpy
import shutil
import subprocess

import pytest

from marula import cli
from marula.descriptions import TASKS
from marula.runtime.instances import check_instance
from tests import servers, tiny
from tests.docs import manual

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="the examples use curl")

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDRESS = re.compile(r"(http://)?(127\.0\.0\.1|localhost):8080|\$URL")
OTHER_TASKS = {"seq2seq": "seq2seq", "classification": "text-classification", "images": "text-to-image"}
# These pages' examples run on servers of their own.
ELSEWHERE = {"embeddings", "tagging", "tutorial", "extending", "hooks", "media", *OTHER_TASKS}


def curl_lines(text):
    return [words for words in manual.commands(text) if words[0] == "curl"]


def curl(words, server):
    (address,) = [word for word in words if ADDRESS.match(word)]
    words = [ADDRESS.sub(server.url, word) if word == address else word for word in words]
    done = subprocess.run([*words, "--silent", "--noproxy", "*"], capture_output=True, check=True)
    return json.loads(done.stdout)


def marula(words, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(words)
    printed = capsys.readouterr()
    assert not stopped.value.code, printed
    return printed.out


def test_the_tutorial(tiny_llama, tmp_path, monkeypatch, capsys):
    text = manual.text_of("tutorial").replace(HUB_MODEL, str(tiny_llama))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(*manual.blocks(text, "python"))
    (tmp_path / "held-out.jsonl").write_text(*manual.blocks(text, "json"))
    printed, server = {}, None
    with contextlib.ExitStack() as running:
        for program, *words in manual.commands(text, "sh"):
            if program == "python":
                runpy.run_path(*words)
            elif program == "curl":
                assert curl([program, *words], server)["predictions"][0]["completion_tokens"]
            elif words[0] == "serve":
                server = running.enter_context(servers.serve(*words[1:]))
            else:
                address = ["--url", server.url, "-p", "max_tokens=8"] if words[0] == "predict" else []
                printed.setdefault(words[0], []).append(marula(words + address, capsys))
        assert "Ready" in server.log

    assert "marula pack ./pirate" in printed["eval"][0]
    assert "text-generation" in printed["inspect"][0]
    assert "model_store/pirate.mar" in printed["pack"][0]
    verdict = "verified" if shutil.which("java") else "partly verified"
    assert printed["verify"][0].splitlines()[-1] == f"model_store/pirate.mar: {verdict}"
    assert "gcloud beta ai endpoints deploy-model pirate" in printed["deploy"][0]
    # The tokenizer adds the start token that the chat template would write.
    question = ["[user] What is the capital of France?\n[assistant] "]
    tuned, plain = (tiny.reference_texts(tiny_llama, question, 8, each)[0] for each in ("pirate", None))
    assert tuned != plain
    assert printed["predict"] == [f"{tuned}\n", f"{plain}\n"]


@pytest.fixture(scope="module")
def server(tiny_llama, tiny_adapters, tmp_path_factory):
    """It has the adapters that the examples name."""
    root = tmp_path_factory.mktemp("adapter-root")
    shutil.copytree(tiny_adapters["two"], root / "team/run-17")
    adapters = ("--adapter", f"sql={tiny_adapters['one']}", "--adapter-root", root)
    with servers.serve(tiny_llama, "--backend", "embedded", *adapters) as running:
        yield running


def curl_examples():
    for page in manual.PAGES:
        if page.stem not in ELSEWHERE:
            for number, words in enumerate(curl_lines(page.read_text(encoding="utf-8"))):
                yield pytest.param(words, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("words", list(curl_examples()))
def test_curl_examples(words, server):
    reply = curl(words, server)
    assert "error" not in reply
    if "-d" in words:
        instances = json.loads(words[words.index("-d") + 1])["instances"]
        for instance, prediction in zip(instances, reply["predictions"], strict=True):
            assert prediction["completion_tokens"]
            if isinstance(instance, dict) and "json_schema" in instance:
                assert list(json.loads(prediction["text"])) == instance["json_schema"]["required"]


def test_the_tool_loop_example(server):
    code, names = manual.blocks(manual.text_of("chat"), "python")[0], {}
    assert ADDRESS.search(code), "it would ask another server"
    exec(ADDRESS.sub(server.url, code), names)
    # The tiny model's template takes no tools, so it answers at once.
    assert names["message"].content


def test_the_openai_examples(server):
    text, names = manual.text_of("openai"), {}
    for code in manual.blocks(text, "python"):
        assert "OpenAI(" not in code or ADDRESS.search(code), "it would ask another server"
        exec(ADDRESS.sub(server.url, code), names)
        assert names["reply"].usage.completion_tokens
    assert isinstance(names["reply"].choices[0].message.parsed, names["Fruit"])
    chat, tgi = (server.post(body.encode()).json()["predictions"] for body in manual.blocks(text, "json"))
    assert chat[0]["object"] == "chat.completion"
    assert isinstance(tgi[0], str)


@pytest.mark.parametrize(("page", "task"), OTHER_TASKS.items())
def test_the_bodies_for_other_tasks_are_valid(page, task):
    text = manual.text_of(page)
    bodies = [words[words.index("-d") + 1] for words in curl_lines(text)] + manual.blocks(text, "json")
    instances = [instance for body in bodies for instance in json.loads(body)["instances"]]
    assert instances
    for instance in instances:
        fields = {"prompt": instance} if isinstance(instance, str) else instance
        assert check_instance(TASKS.load(task).options, fields).prompt
