import json
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import deserialize, safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from marula.errors import UsageError
from marula.storage import FolderSource
from marula.weights.header import DTYPE_BITS
from marula.weights.shard import parse_size, plan_model, write_files
from tests import tiny, tiny_diffusion
from tests.folders import contents, marula


def state_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


@st.composite
def raw_tensors(draw):
    dtype = draw(st.sampled_from(sorted(DTYPE_BITS)))
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    if DTYPE_BITS[dtype] % 8:
        shape = [*shape, 4]
    size = DTYPE_BITS[dtype] * torch.Size(shape).numel() // 8
    return {"dtype": dtype, "shape": shape, "data": draw(st.randoms()).randbytes(size)}


def encode(tensors, metadata):
    header, data = {"__metadata__": metadata}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + len(tensor["data"])]
        header[name] = {"dtype": tensor["dtype"], "shape": tensor["shape"], "data_offsets": offsets}
        data += tensor["data"]
    text = json.dumps(header, ensure_ascii=False).encode()
    return len(text).to_bytes(8, "little") + text + data


@given(
    tensors=st.dictionaries(st.text(min_size=1, max_size=8), raw_tensors(), min_size=1, max_size=12),
    metadata=st.dictionaries(st.text(max_size=4), st.text(max_size=4), min_size=1, max_size=2),
    limits=st.lists(st.integers(1, 2000), min_size=2, max_size=2),
)
def test_any_tensors_survive_sharding_and_resharding(tensors, metadata, limits):
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root)
        (folder / "model.safetensors").write_bytes(encode(tensors, metadata))
        for turn, limit in enumerate(limits):
            planned = plan_model(FolderSource(folder), limit)
            write_files(planned, folder := Path(root) / str(turn))
            assert {each.name: b"".join(each.chunks()) for each in planned} == contents(folder)
            found, places = {}, {}
            for path in folder.glob("*.safetensors"):
                held = dict(deserialize(path.read_bytes()))
                assert path.stat().st_size <= limit or len(held) == 1
                assert safe_open(path, "np").metadata() == metadata
                assert found.keys().isdisjoint(held)
                found, places = found | held, places | dict.fromkeys(held, path.name)
            assert found == tensors
            if len(set(places.values())) > 1:
                index = json.loads((folder / "model.safetensors.index.json").read_bytes())
                assert index["weight_map"] == places
                assert index["metadata"]["total_size"] == sum(len(each["data"]) for each in tensors.values())
            else:
                assert os.listdir(folder) == ["model.safetensors"]


def test_transformers_loads_shards_with_tied_weights_and_metadata(tmp_path):
    source = tiny.causal_lm(tmp_path / "my modèle", tie_word_embeddings=True, dtype=torch.bfloat16)
    before = contents(source)
    assert marula("shard", source, tmp_path / "small", "--max-shard-size", "40kB") == 0
    assert marula("shard", tmp_path / "small", tmp_path / "large", "--max-shard-size", "0.1 MiB") == 0

    assert contents(source) == before
    for folder in (tmp_path / "small", tmp_path / "large"):
        shards = sorted(folder.glob("*.safetensors"))
        assert shards[0].name == f"model-00001-of-{len(shards):05d}.safetensors"
        assert all(safe_open(shard, "pt").metadata() == {"format": "pt"} for shard in shards)
        assert (folder / "chat_template.jinja").read_bytes() == before["chat_template.jinja"]
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_same_tensors(model.state_dict(), state_of(source))


def test_each_component_of_a_pipeline_is_sharded_under_its_own_name(tmp_path):
    source = tiny_diffusion.stable_diffusion(tmp_path / "source", variant="fp16")
    assert marula("shard", source, tmp_path / "out", "--max-shard-size", "100kB") == 0
    assert (tmp_path / "out/unet/diffusion_pytorch_model.safetensors.index.json").exists()
    assert (tmp_path / "out/text_encoder/model.safetensors.index.json").exists()
    found = tiny_diffusion.reference_pipeline(tmp_path / "out")
    expected = tiny_diffusion.reference_pipeline(source, variant="fp16")
    for part in ("unet", "vae", "text_encoder"):
        assert_same_tensors(getattr(found, part).state_dict(), getattr(expected, part).state_dict())


def test_an_adapter_stays_in_one_file(tiny_adapters, tmp_path):
    assert marula("shard", tiny_adapters["one"], tmp_path / "out", "--max-shard-size", "1kB") == 0
    name = "adapter_model.safetensors"
    assert_same_tensors(load_file(tmp_path / "out" / name), load_file(tiny_adapters["one"] / name))


def test_sharded_pickles_with_tied_weights_are_converted(tmp_path):
    source = tiny.causal_lm(tmp_path / "source", tie_word_embeddings=True)
    expected = state_of(source)
    (source / "model.safetensors").unlink()
    files = {name: f"pytorch_model-0000{1 + ('layers' in name)}-of-00002.bin" for name in expected}
    for file in set(files.values()):
        torch.save({name: expected[name] for name in expected if files[name] == file}, source / file)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    assert marula("shard", source, tmp_path / "out", "--max-shard-size", "200kB") == 0
    assert not [name for name in contents(tmp_path / "out") if ".bin" in name]
    assert_same_tensors(state_of(tmp_path / "out"), expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_lone_training_checkpoint_is_converted(tmp_path, zipped):
    whole = torch.arange(24.0).reshape(4, 6)
    tensors = {"turned": whole.T, "part": whole[1:3], "step": torch.tensor(7)}
    torch.save({"model": tensors, "epoch": 3}, tmp_path / "last.pt", _use_new_zipfile_serialization=zipped)
    assert marula("shard", tmp_path / "last.pt", tmp_path / "out") == 0
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), tensors)


def test_a_pickle_cannot_run_code(tmp_path, capsys):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesFolder()}, tmp_path / "pytorch_model.bin")
    assert marula("shard", tmp_path / "pytorch_model.bin", tmp_path / "out") == 1
    assert "besides tensors" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["pytorch_model.bin"]


def test_the_copy_needs_no_help_from_the_kernel(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    assert marula("shard", tiny_llama, tmp_path / "out", "--max-shard-size", "200kB") == 0
    assert_same_tensors(state_of(tmp_path / "out"), state_of(tiny_llama))


def test_neither_the_input_nor_earlier_output_is_lost(tmp_path, capsys):
    source = tmp_path / "work" / "source"
    (source / "extra").mkdir(parents=True)
    (source / "extra" / "config.json").write_text("{}")
    save_file({"weight": torch.ones(3)}, source / "model.safetensors")
    before = contents(source)
    for target in (source, source.parent, source / "extra", source / "model.safetensors"):
        assert marula("shard", source, target, "--force") == 2
    assert contents(source) == before
    assert marula("shard", source, tmp_path / "out") == 0
    assert marula("shard", source, tmp_path / "out") == 2
    assert "--force" in capsys.readouterr().err
    assert marula("shard", source, tmp_path / "out", "--force") == 0


def test_sizes():
    sizes = {"5GB": 5 * 10**9, " 1.5 gib": 3 * 2**29, "500m": 5 * 10**8, "200KB": 200_000, "12": 12}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "0", "-1GB", "1,5GB", "five", "5PB", "nan"):
        with pytest.raises(UsageError, match="no size"):
            parse_size(text)
