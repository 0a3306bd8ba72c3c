"""Every vector is compared with the one that sentence-transformers gives for that text alone."""

import base64
import json
import shutil

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from marula.errors import BadRequest, ModelError
from marula.messages import without_lazy
from marula.models.servable import check_servable
from marula.settings import Settings
from marula.storage import FolderSource
from marula.tasks.embedding.floats import Floats
from tests import tiny, tiny_classifiers
from tests.tiny_encoders import add_modules, embedder, lora, short_texts, start, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

TEXTS = [*short_texts(), " Spaces AROUND <s> it ", tiny.TEXT]
EVERY_MODE = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
PROMPTS = {"prompts": {"query": "The question: ", "passage": "Text: "}, "default_prompt_name": "passage"}
FOLDERS = {
    "mean": {},
    "switches": {"pooling": {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}, "after": ()},
    "no prompt pooled": {"pooling": {"pooling_mode": EVERY_MODE, "include_prompt": False}, **PROMPTS},
    "dense": {"after": ("Dense", "LayerNorm", "Normalize"), "truncate_dim": 12},
    "lower case": {"transformer": {"do_lower_case": True, "max_seq_length": 30}},
    "decoder": {"model_type": "qwen3", "pooling": {"pooling_mode": "lasttoken"}, **PROMPTS},
    "padded": {"model_type": "mpnet"},
}


def vectors(runtime, texts=TEXTS, **options):
    results = runtime.predict([{"prompt": text, "truncate": True} | options for text in texts])
    return np.array([each["embedding"] for each in results])


def expected(encoder, texts=TEXTS, **options):
    encoder = (
        encoder
        if isinstance(encoder, SentenceTransformer)
        else SentenceTransformer(str(encoder), device="cpu")
    )
    return pytest.approx(encoder.encode(texts, batch_size=1, **options), abs=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def served(folder):
    return start(folder)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_batch_gives_the_librarys_vectors(name, tmp_path):
    runtime = start(embedder(tmp_path, **FOLDERS[name]))
    encoder = SentenceTransformer(str(tmp_path), device="cpu")
    assert (runtime.task_name, runtime.describe()["dimensions"]) == ("embedding", len(encoder.encode("a")))
    assert (runtime.describe()["batching"] == "packed") == (name != "padded")
    assert vectors(runtime) == expected(encoder)
    assert vectors(runtime, prompt_name="query") == expected(encoder, prompt_name="query")


def test_a_plain_decoder_and_what_the_library_saves_of_it_go_through_the_chat_template(tiny_llama, tmp_path):
    encoder = SentenceTransformer(str(tiny_llama), device="cpu")
    assert vectors(start(tiny_llama, task="embedding"), TEXTS[:3]) == expected(encoder, TEXTS[:3])
    encoder.max_seq_length, encoder.prompts["query"] = 60, "Find it."
    encoder.save(str(tmp_path), create_model_card=False)
    assert vectors(start(tmp_path), prompt_name="query") == expected(tmp_path, prompt_name="query")


def test_t5_gives_its_encoders_vectors(tmp_path):
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    transformers.T5EncoderModel(transformers.T5Config(vocab_size=tiny.VOCABULARY, **shape)).save_pretrained(
        tmp_path
    )
    tiny.tokenizer().save_pretrained(tmp_path)
    assert vectors(start(add_modules(tmp_path))) == expected(tmp_path)


def test_dimensions_token_ids_and_base64(served, folder):
    assert vectors(served, dimensions=8) == expected(folder, truncate_dim=8, normalize_embeddings=True)
    assert vectors(served, dimensions=8, normalize=False) == expected(folder, truncate_dim=8)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[0]).input_ids
    plain, coded = served.predict([{"prompt": TEXTS[0]}, {"token_ids": ids, "encoding_format": "base64"}])
    assert np.frombuffer(base64.b64decode(coded["embedding"]), "<f4") == pytest.approx(
        plain["embedding"], abs=1e-6
    )
    assert plain["prompt_tokens"] == coded["prompt_tokens"] == len(ids)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_written_floats_come_back_exactly(values):
    written = without_lazy({"embedding": Floats(np.array(values, np.float32))})["embedding"]
    assert np.array(written, np.float32).tolist() == values


@pytest.mark.parametrize(
    ("instance", "message"),
    [
        ({"prompt": tiny.TEXT}, r"prompt: it has \d+ tokens, and the model reads 64"),
        ({"token_ids": [5] * 65}, "token_ids: it has 65 tokens"),
        ({"token_ids": [100_257]}, "token_ids: it holds a token that the model does not know"),
        ({"token_ids": []}, "token_ids: it holds no tokens"),
        ({}, "prompt: give this or token_ids"),
        ({"prompt": "a", "dimensions": 33}, "dimensions: the model's vectors have only 32"),
        ({"prompt": "a", "prompt_name": "title"}, "prompt_name: unknown name; choose from: query, document"),
    ],
)
def test_bad_instances(served, instance, message):
    with pytest.raises(BadRequest, match=message):
        served.predict([instance])


def test_the_server_may_truncate_for_every_request(folder):
    runtime = start(folder, truncate=True)
    assert vectors(runtime, truncate=None) == expected(folder)
    with pytest.raises(BadRequest, match="the model reads 64"):
        vectors(runtime, truncate=False)


def test_adapters_mix_and_bring_their_own_modules(folder, tmp_path):
    merged, plain, own = shutil.copytree(folder, tmp_path / "merged"), tmp_path / "plain", tmp_path / "own"
    lora(folder, plain, transformers.AutoModel, "FEATURE_EXTRACTION").save_pretrained(merged)
    modules = {"pooling": {"pooling_mode": "cls"}, "after": ("Dense",)}
    add_modules(shutil.copytree(plain, own), **modules)
    runtime = start(folder, adapters={"plain": str(plain), "own": str(own)})
    names = ("base", "plain", "own")
    results = runtime.predict([{"prompt": text, "adapter": name} for text in TEXTS[:3] for name in names])
    found = [np.array([each["embedding"] for each in results[at::3]]) for at in range(3)]
    assert found[0] == expected(folder, TEXTS[:3])
    assert found[1] == expected(merged, TEXTS[:3])
    assert found[2] == expected(add_modules(merged, **modules), TEXTS[:3])


def test_a_cross_encoders_modules_do_not_make_it_an_embedder(tmp_path):
    write(tiny_classifiers.classifier(tmp_path) / "modules.json", [])
    assert check_servable(Settings(), FolderSource(tmp_path), {}).name == "text-classification"


@pytest.mark.parametrize(
    ("options", "removed", "message"),
    [
        ({"after": ("CNN",)}, None, "has CNN as module 2"),
        ({"pooling": {"pooling_mode": "median"}}, None, "1_Pooling/config.json .* cannot be used"),
        ({"transformer": {"query_expansion": {"length": 32}}}, None, "sets query_expansion"),
        ({"transformer": {"transformer_task": "fill-mask"}}, None, "sets transformer_task"),
        ({}, "1_Pooling/config.json", "lacks 1_Pooling/config.json"),
        ({"after": ("Dense",)}, "2_Dense/model.safetensors", "lacks the weights of 2_Dense"),
    ],
)
def test_modules_that_cannot_run_are_refused_before_loading(folder, tmp_path, options, removed, message):
    add_modules(shutil.copytree(folder, tmp_path, dirs_exist_ok=True), **options)
    if removed:
        (tmp_path / removed).unlink()
    with pytest.raises(ModelError, match=message):
        check_servable(Settings(), FolderSource(tmp_path), {})


def test_no_activation_is_imported_by_name(folder, tmp_path):
    path = add_modules(shutil.copytree(folder, tmp_path / "a"), after=("Dense",)) / "2_Dense/config.json"
    write(path, json.loads(path.read_text()) | {"activation_function": "mine.Swirl"})
    with pytest.raises(ModelError, match="Swirl"):
        start(tmp_path / "a")
