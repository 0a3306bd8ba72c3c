import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from marula.text.detokenizer import Detokenizer, StopStrings
from tests import tiny


def sentencepiece_style(**options):
    """As Llama 2's: a marker for spaces, bytes for unknown characters, and the first space dropped."""
    pieces = ["<s>", *"▁an't.", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", **options)


CLEANING = {
    "clean_up_tokenization_spaces": True,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
}
TOKENIZERS = {
    "bytes": tiny.tokenizer(),
    "pieces": sentencepiece_style(),
    "clean-up": sentencepiece_style(**CLEANING),
}
texts = st.text("an't. é語🌳\n", max_size=30)


@pytest.mark.parametrize("name", TOKENIZERS)
@given(prompt=texts, answer=texts)
def test_pieces_continue_the_prompt_with_no_broken_character(name, prompt, answer):
    tokenizer = TOKENIZERS[name]
    context, tokens = tokenizer.encode(prompt + "a"), [*tokenizer.encode(answer), tokenizer.bos_token_id]
    before, after = (tokenizer.decode(each, skip_special_tokens=True) for each in (context, context + tokens))
    detokenizer = Detokenizer(tokenizer, context)
    pieces = [*map(detokenizer.push, tokens), detokenizer.peek([])]
    assert "".join(pieces) == after[len(before) :] == Detokenizer(tokenizer, context).whole(tokens)


@pytest.mark.parametrize("name", TOKENIZERS)
@given(tokens=st.lists(st.integers(0, 263), max_size=20))
def test_any_tokens_stream_to_the_plain_text(name, tokens):
    detokenizer = Detokenizer(TOKENIZERS[name])
    streamed = "".join(map(detokenizer.push, tokens)) + detokenizer.peek([])
    assert streamed == Detokenizer(TOKENIZERS[name]).whole(tokens)


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string(pieces, stops):
    watcher, shown, seen = StopStrings(stops), "", ""
    for piece in pieces:
        shown, seen = shown + watcher.push(piece), seen + piece
        assert watcher.found == any(stop in seen for stop in stops)
        if watcher.found:
            break
    assert shown + watcher.held == seen[: min((seen.find(s) for s in stops if s in seen), default=None)]
