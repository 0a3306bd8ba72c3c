"""Tiny models that see or hear, and files for them."""

import base64
import io
import json

import av
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

LABELS = ["cat", "dog", "fox", "owl", "bee", "elk", "ant"]
RATE = 16000
# Seconds that the tiny Whisper hears at once.
WINDOW = 2


def vit(folder, model_class=transformers.ViTForImageClassification):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        image_size=32,
        patch_size=8,
        initializer_range=0.1,
        id2label=dict(enumerate(LABELS)),
    )
    model_class(config).save_pretrained(folder)
    return _with_image_processor(folder)


def resnet(folder):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], id2label=dict(enumerate(LABELS))
    )
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    return _with_image_processor(folder)


def _with_image_processor(folder):
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def whisper(folder):
    """It writes letters and spaces only."""
    letters = sorted(ByteLevel.alphabet())
    marks = ["startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "notimestamps"]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{each}|>" for each in marks]})
    tokenizer.add_tokens([f"<|{0.02 * step:.2f}|>" for step in range(50 * WINDOW + 1)])
    ids = {each: tokenizer.convert_tokens_to_ids(f"<|{each}|>") for each in [*marks, "endoftext"]}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(
            vocab_size=len(tokenizer),
            d_model=64,
            max_source_positions=50 * WINDOW,
            max_target_positions=32,
            init_std=0.3,
            begin_suppress_tokens=None,
            **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
            **ends,
        )
    )
    odd = [index for index, each in enumerate(letters) if not ("a" <= each <= "z" or each == "Ġ")]
    model.generation_config = transformers.GenerationConfig(
        max_length=12,
        is_multilingual=True,
        lang_to_id={f"<|{each}|>": ids[each] for each in ("en", "de")},
        task_to_id={each: ids[each] for each in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        suppress_tokens=odd + [ids[each] for each in marks],
        **ends,
    )
    for part in (model, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=WINDOW)):
        part.save_pretrained(folder)
    return folder


def wav2vec2(folder):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        conv_dim=(16, 16),
        conv_kernel=(40, 40),
        conv_stride=(40, 40),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    for part in (transformers.Wav2Vec2ForCTC(config), tokenizer, transformers.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(folder)
    return folder


def picture(seed, size=(48, 40)):
    """A PNG."""
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def sound(seed, seconds=1.0, rate=RATE):
    """Three tones that swell and fade, as samples."""
    times, draw = np.arange(int(seconds * rate)) / rate, np.random.default_rng(seed)
    tones = [np.sin(draw.uniform(900, 9000) * times) * np.sin(draw.uniform(3, 20) * times) for _ in range(3)]
    return (0.2 * sum(tones)).astype(np.float32)


def recording(samples, rate=RATE, container="wav", codec="pcm_f32le", layout="mono"):
    """A file with the same samples in every channel."""
    with av.open(file := io.BytesIO(), "w", container) as output:
        track = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (track.channels, 1)), "fltp", layout)
        frame.rate = rate
        output.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()
