"""`marula.load`, against transformers and PEFT."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import marula
from marula.errors import BadRequest, UsageError
from tests import tiny

PROMPTS = ["Elephants walk", "People press the"]
GREEDY = {"max_tokens": 6, "temperature": 0}
IN_A_FRESH_PROCESS = """
import sys
import marula
assert not {"torch", "pydantic", "marula.api"} & sys.modules.keys()

import gc, logging, os, random, threading
import numpy, torch, transformers.modeling_utils

def state():
    return {
        "gc": (gc.isenabled(), gc.get_freeze_count(), sys.getswitchinterval(), threading.stack_size()),
        "random": (random.getstate(), torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "logging": (logging.root.level, logging.root.handlers[:], logging.getLogger("marula").level),
        "bars": transformers.utils.logging.is_progress_bar_enabled(),
        "kernels": os.environ.get("USE_HUB_KERNELS"),
    }

def tensors():
    return sum(each.nbytes for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))

before = state()
with marula.load(sys.argv[1]) as earlier:
    earlier.predict(["a"], max_tokens=3, logprobs=1, json_schema={"type": "integer"})
with marula.load(sys.argv[1], adapter=sys.argv[2]) as model:
    model.predict(["a"], temperature=1, max_tokens=3)
    stream = model.stream(["a"], max_tokens=99, ignore_eos=True)
    next(stream)
    during, held = state(), tensors()
assert not [name for name in before if not before[name] == during[name] == state()[name]]
assert tensors() < held / 100, (tensors(), held)
assert not [each for each in gc.get_objects() if issubclass(type(each), transformers.TokenizersBackend)]
assert not [each for each in threading.enumerate() if each.name.startswith("marula")]
"""


@pytest.fixture(scope="module")
def model(tiny_llama, tiny_adapters):
    with marula.load(tiny_llama, precision="float32", adapters=tiny_adapters) as model:
        yield model


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return tiny.reference_texts(tiny_llama, PROMPTS, 6)


def test_predictions_equal_the_references(model, expected, tiny_llama, tiny_adapters):
    predictions = model.predict([*PROMPTS, {"prompt": PROMPTS[0], "adapter": "one"}], logprobs=1, **GREEDY)
    adapted = tiny.reference_texts(tiny_llama, PROMPTS[:1], 6, tiny_adapters["one"])
    assert [each["text"] for each in predictions] == expected + adapted
    assert isinstance(predictions[0]["logprobs"], list)
    assert (model.predict([]), model.info["task"]) == ([], "text-generation")


def test_streams_and_threads_get_their_own_answers(model, expected):
    streams = [model.stream([prompt], **GREEDY) for prompt in PROMPTS]
    firsts = [next(stream) for stream in streams]
    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(lambda prompt: model.predict([prompt], **GREEDY)[0]["text"], PROMPTS * 4)
        assert list(answers) == expected * 4
    for first, stream, text in zip(firsts, streams, expected, strict=True):
        *deltas, last = first, *stream
        assert "".join(each["delta"]["text"] for each in deltas) == last["prediction"]["text"] == text


def test_mistakes_are_named(model, tiny_llama):
    with pytest.raises(BadRequest, match=r"instances\[1\].top_p"):
        model.predict(["a", {"prompt": "a", "top_p": 7}])
    with pytest.raises(BadRequest, match="give a list"):
        model.predict("Hello")
    with pytest.raises(UsageError, match="unknown option 'port'"):
        marula.load(tiny_llama, port=1)


def test_hooks_apply_until_it_is_closed(tiny_llama, expected, tmp_path):
    (tmp_path / "hooks.py").write_text(
        "def preprocess(given): return given['q']\ndef postprocess(made, given): return made['text']"
    )
    with marula.load(tiny_llama, precision="float32", hooks=tmp_path / "hooks.py") as model:
        assert list(model.stream([{"q": PROMPTS[0]}], **GREEDY)) == [{"index": 0, "prediction": expected[0]}]
    with pytest.raises(UsageError, match="closed"):
        model.predict([{"q": "a"}])


def test_it_leaves_the_callers_process_as_it_was(tiny_llama, tiny_adapters):
    command = [sys.executable, "-c", IN_A_FRESH_PROCESS, tiny_llama, tiny_adapters["one"]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
