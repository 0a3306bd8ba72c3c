"""The embeddings and rerank routes on real servers, with OpenAI's SDK."""

import numpy as np
import openai
import pytest
import requests
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests import tiny
from tests.servers import serve
from tests.tiny_classifiers import classifier
from tests.tiny_encoders import embedder, short_texts

FLAGS = ("--backend", "embedded", "--precision", "float32")
TEXTS = short_texts(4)


def test_embeddings(tmp_path):
    encoder = SentenceTransformer(str(embedder(tmp_path)), device="cpu")
    wanted, ids = encoder.encode(TEXTS), encoder.tokenizer(TEXTS).input_ids
    with serve(tmp_path, *FLAGS) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def create(given, **options):
            return client.embeddings.create(model="base", input=given, **options)

        # The SDK asks for base64 unless it is told otherwise.
        for reply in (create(TEXTS), create(ids, encoding_format="float")):
            assert np.array([each.embedding for each in reply.data]) == pytest.approx(wanted, abs=1e-4)
            assert reply.usage.prompt_tokens == sum(map(len, ids))
        assert create(ids[0]).data[0].embedding == pytest.approx(wanted[0].tolist(), abs=1e-4)
        assert len(create(tiny.TEXT, dimensions=8, extra_body={"truncate": True}).data[0].embedding) == 8
        for given, place in (
            (["a", tiny.TEXT], "input.1"),
            ([], "input"),
            (["a", None], "input.1"),
            ([-1], "input.0"),
        ):
            with pytest.raises(openai.BadRequestError) as refusal:
                create(given)
            assert refusal.value.param == place
        by_predict = requests.post(f"{server.url}/predict", json={"input": TEXTS[0]}).json()
        assert by_predict["data"][0]["embedding"] == pytest.approx(wanted[0].tolist(), abs=1e-4)


def test_rerank(tmp_path):
    (classifier(tmp_path, labels=("relevant",)) / "chat_template.jinja").unlink()
    ranked = CrossEncoder(str(tmp_path), device="cpu").rank("Fruit", TEXTS)
    wanted = [
        {"index": each["corpus_id"], "relevance_score": pytest.approx(each["score"], abs=1e-4)}
        for each in ranked
    ]
    with serve(tmp_path, *FLAGS) as server:

        def rerank(route="/rerank", **fields):
            return requests.post(
                server.url + route, json={"query": "Fruit", "documents": TEXTS} | fields
            ).json()

        for route in ("/rerank", "/v1/rerank", "/predict"):
            assert rerank(route)["results"] == wanted
        best = rerank(top_n=1, return_documents=True, documents=[{"text": each} for each in TEXTS])["results"]
        assert best == [wanted[0] | {"document": {"text": TEXTS[wanted[0]["index"]]}}]
        assert rerank(documents=["a", tiny.TEXT * 2])["error"]["param"] == "documents.1"
        assert rerank(documents=[])["error"]["param"] == "documents"


def test_a_classifier_with_several_outputs_has_neither_route(classifier_server):
    reply = requests.post(f"{classifier_server.url}/rerank", json={"query": "a", "documents": ["b"]})
    assert reply.status_code == 400 and "one output" in reply.json()["error"]["message"]
    assert requests.post(f"{classifier_server.url}/v1/embeddings", json={"input": "a"}).status_code == 400
