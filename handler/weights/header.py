"""Reading and writing the header of a safetensors file, which says where each tensor's bytes lie."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import ModelError

# The safetensors library refuses a longer one too.
MAX_HEADER_BYTES = 100_000_000
_LENGTH_BYTES = 8
_METADATA = "__metadata__"

DTYPE_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    # Where its bytes are: the file's name, and their offset from the start of that file.
    file: str
    offset: int
    size: int

    @property
    def elements(self) -> int:
        return self.size * 8 // DTYPE_BITS[self.dtype]


@dataclass(frozen=True)
class Header:
    tensors: list[Tensor]
    metadata: dict[str, str]


def read_header(read: Callable[[int, int], bytes], file: str, file_size: int) -> Header:
    """Read the header of `file` through `read(start, end)`, and check that the file holds just that."""
    if file_size < _LENGTH_BYTES:
        raise ModelError(f"{file} is cut short: it has {file_size} bytes. Copy it again.")
    start = read(0, _LENGTH_BYTES)
    length = int.from_bytes(start, "little")
    if start == b"version ":
        raise ModelError(f"{file} is a Git LFS pointer, not weights. Run: git lfs pull")
    if not 0 < length <= MAX_HEADER_BYTES:
        raise ModelError(
            f"{file} is not a safetensors file: it claims a header of {length} bytes, "
            f"and the limit is {MAX_HEADER_BYTES}"
        )
    position = _LENGTH_BYTES + length
    if position > file_size:
        raise ModelError(f"{file} is cut short inside its header. Copy it again.")
    try:
        header = _parse(read(_LENGTH_BYTES, position), file, position)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} has a damaged safetensors header: {error}") from None
    for tensor in header.tensors:
        if tensor.offset != position:
            raise ModelError(f"{file} is damaged: {tensor.name!r} does not follow the tensor before it")
        position += tensor.size
        if position > file_size:
            raise ModelError(f"{file} is cut short: it ends before {tensor.name!r} does. Copy it again.")
    if position != file_size:
        raise ModelError(f"{file} is damaged: {file_size - position} bytes follow its last tensor")
    return header


def _parse(raw: bytes, file: str, data_offset: int) -> Header:
    entries = json.loads(raw.decode())
    if not isinstance(entries, dict):
        raise ValueError("it is not a JSON object")
    metadata = entries.pop(_METADATA, None) or {}
    if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
        raise ValueError("its metadata holds more than strings")
    tensors = [_tensor(name, entry, file, data_offset) for name, entry in entries.items()]
    return Header(sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)), metadata)


def _tensor(name: str, entry: Any, file: str, data_offset: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**64 for number in (*shape, begin, end)
        ):
            if dtype not in DTYPE_BITS:
                raise ValueError(f"{name!r} has the unknown dtype {dtype!r}")
            bits = DTYPE_BITS[dtype]
            for extent in shape:
                # Capped, or a long shape would take quadratic time.
                bits = min(bits * extent, 2**128)
            if bits != 8 * (end - begin):
                raise ValueError(f"the shape of {name!r} does not match its size")
            return Tensor(name, dtype, tuple(shape), file, data_offset + begin, end - begin)
    raise ValueError(f"{name!r} lacks a valid dtype, shape or data_offsets")


def _entry(tensor: Tensor, begin: int) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [begin, begin + tensor.size]}


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def encode_header(tensors: Iterable[Tensor], metadata: Mapping[str, str]) -> bytes:
    """The bytes that come before the data of `tensors`, stored in that order."""
    entries: dict[str, Any] = {_METADATA: dict(sorted(metadata.items()))} if metadata else {}
    begin = 0
    for tensor in tensors:
        entries[tensor.name] = _entry(tensor, begin)
        begin += tensor.size
    text = _compact(entries)
    # Padding keeps the data aligned for readers that map the file.
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def most_bytes(tensor: Tensor, file_size: int) -> int:
    """The most that a tensor and its header entry add to a file of up to `file_size` bytes."""
    return tensor.size + len(_compact({tensor.name: _entry(tensor, file_size)}))
