import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import marula
from marula.errors import BadRequest
from marula.text.truncation import encode_truncated
from tests import tiny, tiny_classifiers

TOKENIZERS = [tiny_classifiers._tokenizer(name) for name in ("bert", "llama")]
TEXTS = st.lists(st.sampled_from(["tree", " fruit", "é", "</s>", "x"]), max_size=14).map("".join)


@settings(max_examples=300)
@given(st.sampled_from(TOKENIZERS), TEXTS, st.none() | TEXTS, st.integers(5, 24), st.booleans())
def test_it_cuts_as_the_tokenizer_does(tokenizer, text, pair, limit, from_left):
    tokenizer.truncation_side = "left" if from_left else "right"
    expected = dict(tokenizer(text, pair, truncation=True, max_length=limit, return_attention_mask=False))
    assert encode_truncated(tokenizer, text, pair, limit) == expected


def test_only_the_kept_end_of_a_long_text_is_tokenized(monkeypatch):
    tokenizer, text, sizes = tiny.tokenizer(), tiny.TEXT * 100, []
    call = type(tokenizer).__call__
    for tokenizer.truncation_side in ("right", "left"):
        expected = tokenizer(text, truncation=True, max_length=20)["input_ids"]
        with monkeypatch.context() as patch:
            patch.setattr(
                type(tokenizer), "__call__", lambda *a, **k: sizes.append(len(a[1])) or call(*a, **k)
            )
            assert encode_truncated(tokenizer, text, None, 20)["input_ids"] == expected
    assert max(sizes) < 1000


def test_a_classifier_refuses_a_huge_text_by_its_start(tmp_path):
    with marula.load(tiny_classifiers.classifier(tmp_path)) as model:
        for field in ("prompt", "text_pair"):
            with pytest.raises(BadRequest, match=f"{field}: it has far more tokens"):
                model.predict([{"prompt": "a", field: tiny.TEXT * 2000}])
