import codecs
import contextlib
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import deserialize
from safetensors.torch import load_file, save, save_file

from marula.errors import ModelError
from marula.weights.checks import check_complete
from marula.weights.header import MAX_HEADER_BYTES, read_header
from tests.folders import marula, safetensors, write

SOUND = save({"a": torch.ones(2, 3), "b": torch.zeros(4, dtype=torch.int8)}, {"format": "pt"})
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2**65) | st.floats() | st.sampled_from(["F32", "U8", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets", "__metadata__"]), inner)
    ),
)


def header_of(content):
    return read_header(lambda start, end: content[start:end], "file", len(content))


def framed(header, data=b""):
    return len(header).to_bytes(8, "little") + header + data


@pytest.fixture
def sharded(tiny_llama, tmp_path):
    assert marula("shard", tiny_llama, tmp_path / "model", "--max-shard-size", "200kB") == 0
    check_complete(tmp_path / "model")
    return sorted((tmp_path / "model").glob("*.safetensors"))[1]


def test_a_missing_shard_is_named(sharded):
    sharded.unlink()
    with pytest.raises(ModelError, match=f"lacks {sharded.name}"):
        check_complete(sharded.parent)


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_shard_that_is_cut_short_is_named(sharded, length):
    sharded.write_bytes(sharded.read_bytes()[:length])
    with pytest.raises(ModelError, match=f"{sharded.name} is cut short"):
        check_complete(sharded.parent)


def test_a_missing_tensor_is_named(sharded):
    tensors = {name: tensor.clone() for name, tensor in load_file(sharded).items()}
    name, _ = tensors.popitem()
    save_file(tensors, sharded)
    with pytest.raises(ModelError, match=name):
        check_complete(sharded.parent)


def test_shards_need_their_index(sharded):
    sharded.with_name("model.safetensors.index.json").unlink()
    with pytest.raises(ModelError, match=r"not its \.index\.json"):
        check_complete(sharded.parent)


def test_an_index_cannot_lead_out_of_the_folder(tmp_path):
    index = json.dumps({"weight_map": {"weight": "../other.safetensors"}}).encode()
    write(tmp_path, {"other.safetensors": safetensors(), "model/model.safetensors.index.json": index})
    with pytest.raises(ModelError, match=r"lacks \.\./other"):
        check_complete(tmp_path / "model")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_git_lfs_pointer_is_recognised(tmp_path, name):
    write(tmp_path, {name: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n"})
    with pytest.raises(ModelError, match="git lfs pull"):
        check_complete(tmp_path)


def test_a_pickle_that_is_cut_short_is_named(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save({"weight": torch.ones(100)}, path)
    check_complete(tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"pytorch_model\.bin is cut short"):
        check_complete(tmp_path)


def test_a_pipeline_needs_each_part_and_its_weights(tmp_path):
    index = {"_class_name": "APipeline", "unet": ["d", "U"], "vae": ["d", "V"], "checker": [None, None]}
    write(tmp_path, {"model_index.json": json.dumps(index).encode(), "unet/model.safetensors": safetensors()})
    with pytest.raises(ModelError, match="lacks the folder vae"):
        check_complete(tmp_path)
    write(tmp_path, {"vae/config.json": b"{}"})
    with pytest.raises(ModelError, match="lacks the weights of vae"):
        check_complete(tmp_path)


def test_a_config_may_have_crlf_but_a_bom_is_named(tiny_llama, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "model") / "generation_config.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    check_complete(path.parent)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    with pytest.raises(ModelError, match=r"generation_config\.json .* byte-order mark"):
        check_complete(path.parent)


def test_an_oversized_header_is_refused_unread():
    def read(start, end):
        assert (start, end) == (0, 8)
        return (MAX_HEADER_BYTES + 1).to_bytes(8, "little")

    with pytest.raises(ModelError, match="limit"):
        read_header(read, "file", 2**40)


@pytest.mark.parametrize(
    "header",
    [
        b"[" * 200_000,
        json.dumps({"a": {"dtype": "U8", "shape": [2**63] * 200_000, "data_offsets": [0, 0]}}).encode(),
    ],
    ids=["deep", "long shape"],
)
def test_costly_headers_are_refused(header):
    with pytest.raises(ModelError, match="damaged"):
        header_of(framed(header))


@given(
    st.lists(
        st.tuples(st.integers(0, len(SOUND) - 1), st.sampled_from(b'\0\xff 0123489",:[]{}-')), max_size=2
    )
)
def test_a_mutated_file_is_refused_or_read_as_the_library_reads_it(changes):
    content = bytearray(SOUND)
    for position, byte in changes:
        content[position] = byte
    with contextlib.suppress(ModelError):
        found = {each.name: content[each.offset :][: each.size] for each in header_of(content).tensors}
        assert found == {name: tensor["data"] for name, tensor in deserialize(bytes(content))}


@given(st.fixed_dictionaries({"dtype": JSON, "shape": JSON, "data_offsets": JSON}) | JSON)
def test_an_entry_of_any_form_gives_no_crash(entry):
    with contextlib.suppress(ModelError):
        assert (
            sum(each.size for each in header_of(framed(json.dumps({"a": entry}).encode(), b"1")).tensors) == 1
        )
