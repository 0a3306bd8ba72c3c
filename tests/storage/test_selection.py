import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from marula.errors import ModelError, StorageError
from marula.storage import FolderSource, selection
from tests.folders import contents, write

COMPANIONS = """config.json generation_config.json tokenizer.json tokenizer.model special_tokens_map.json
    added_tokens.json merges.txt tokens.txt chat_template.jinja modeling_new.py qwen.tiktoken LICENSE
    README.md 1_Pooling/config.json additional_chat_templates/tools.jinja"""
CLUTTER = """optimizer.pt scheduler.pt rng_state_3.pth scaler.pt training_args.bin trainer_state.json
    training_state_0.pt checkpoint-10/model.safetensors checkpoint-10/config.json samples_5/config.json
    global_step4/mp_rank_00_model_states.pt .git/config .gitattributes .env token hf_token.txt key.json
    my-service-account.json credentials.json runs/events.json wandb/config.yaml train.json data/a.txt
    tf_model.h5 flax_model.msgpack rust_model.ot model.onnx onnx/config.json model.gguf openvino_model.bin
    original/consolidated.00.pth ._model.safetensors banner.png"""
SHARDS = "model.safetensors.index.json model-00001-of-00002.safetensors model-00002-of-00002.safetensors"
PICKLES = "pytorch_model.bin.index.json pytorch_model-00001-of-00002.bin pytorch_model-00002-of-00002.bin"
# The weights that are chosen, and those beside them that are not.
CASES = [
    ("model.safetensors", f"pytorch_model.bin model.fp16.safetensors {SHARDS} {PICKLES}"),
    (SHARDS, "pytorch_model.bin consolidated.safetensors model-00001-of-00003.safetensors"),
    (PICKLES, "model.fp16.safetensors"),
    ("model.fp16.safetensors", "model.bf16.safetensors pytorch_model.fp16.bin"),
    ("model.fp16-00001-of-00001.safetensors model.safetensors.index.fp16.json", "pytorch_model.fp16.bin"),
    ("adapter_model.safetensors", "adapter_model.bin other/adapter_model.safetensors"),
    ("adapter_model.bin model.safetensors", "final/model.safetensors"),
    ("my-secret-style.safetensors", "my-secret-style.pt"),
    ("model.pt", ""),
    ("unet/adapter_model.safetensors text_encoder/adapter_model.bin", "unet/adapter_model.bin"),
    (
        "model_index.json unet/diffusion_pytorch_model.safetensors text_encoder/model.safetensors",
        "v1-5-pruned.safetensors unet/diffusion_pytorch_model.ema.safetensors text_encoder/pytorch_model.bin",
    ),
]


def index_of(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


@given(st.sampled_from(CASES), st.randoms())
def test_one_set_of_weights_is_chosen_with_its_companions(case, random):
    wanted, rivals = (names.split() for names in case)
    names = [*wanted, *rivals, *COMPANIONS.split(), *CLUTTER.split()]
    random.shuffle(names)
    chosen = selection.choose(names, lambda name: index_of(*wanted[1:]))
    assert chosen == sorted(wanted + COMPANIONS.split())
    assert selection.choose(chosen) == chosen


def test_an_index_may_name_files_of_any_name():
    names = ["model.safetensors.index.json", "layer-0.safetensors", "mtp.safetensors"]
    index = index_of(*names[1:], "../outside.safetensors")
    assert selection.choose([*names, "old.safetensors"], lambda name: index) == sorted(names)
    with pytest.raises(ModelError, match="not an index"):
        selection.choose(names, lambda name: b'{"weight_map": [')


def test_variants_are_told_from_shard_numbers():
    names = ["unet/model.fp16.safetensors", "model.fp16-00001-of-00002.safetensors", *SHARDS.split()]
    assert [selection.variant_of(name) for name in names] == ["fp16", "fp16", None, None, None]


def test_a_folder_is_listed_through_links_but_not_round_a_loop(tmp_path):
    folder = write(tmp_path / "mödel one", {"config.json": b"{}", "checkpoint-1/model.safetensors": b"old"})
    (folder / "model.safetensors").symlink_to(write(tmp_path, {"blob": b"0123456789"}) / "blob")
    (folder / "again").symlink_to(folder)
    source = FolderSource(folder)
    assert (source.files, source.skipped) == ({"config.json": 2, "model.safetensors": 10}, ["checkpoint-1/"])
    assert source.read("model.safetensors", 8, 1 << 60) == b"89"
    (tmp_path / "blob").unlink()
    with pytest.raises(StorageError, match=r"cannot read .*model\.safetensors"):
        FolderSource(folder)


def test_a_local_folder_is_used_in_place_and_a_file_gets_a_folder(tmp_path, fetcher):
    folder = write(tmp_path / "loras", {"a.safetensors": b"a", "b.safetensors": b"b"})
    assert fetcher.model(str(folder)) == folder
    assert contents(fetcher.model(str(folder / "b.safetensors"))) == {"b.safetensors": b"b"}
