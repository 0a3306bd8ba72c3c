"""Groups a model's weight files into sets, each of which one module loads, and reads their headers."""

import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ..errors import ModelError
from ..storage import Source, selection
from ..storage.progress import abridge
from .configs import Config, source_config
from .header import Header, Tensor, read_header

_SHARD = re.compile(r"-\d+-of-\d+\.")
_PARALLEL_READS = 16


@dataclass(frozen=True)
class WeightSet:
    """One file, or the shards that an index names. All names are relative to the source."""

    # The one file, or the index.
    name: str
    files: list[str]
    # From the index: the file of each tensor, and the metadata.
    weight_map: dict[str, str] = field(default_factory=dict)
    metadata: Config = field(default_factory=dict)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name)

    @property
    def is_whole_model(self) -> bool:
        """Rather than a component, or an adapter that lies beside the model."""
        return not self.folder and not self.name.startswith("adapter_model")

    @property
    def pickled(self) -> bool:
        return not all(name.endswith(".safetensors") for name in self.files)


def weight_sets(source: Source) -> list[WeightSet]:
    """Raises ModelError if an index or a shard is missing."""
    indexes = [name for name in source.files if re.search(r"\.index(\.\w+)?\.json$", name)]
    sets = [_indexed(source, name) for name in indexes]
    indexed = {name for each in sets for name in each.files}
    for name in source.files:
        if selection.is_weights(name) and name not in indexed:
            if not _SHARD.search(name):
                sets.append(WeightSet(name, [name]))
            elif not any(each.folder == posixpath.dirname(name) for each in sets):
                raise ModelError(f"{source.uri} holds the shard {name}, but not its .index.json file")
    return sets


def _indexed(source: Source, name: str) -> WeightSet:
    index = source_config(source, name)
    weight_map, metadata = index.get("weight_map"), index.get("metadata")
    if not (isinstance(weight_map, dict) and weight_map and all(type(x) is str for x in weight_map.values())):
        raise ModelError(f"{name} in {source.uri} has no valid weight_map; save the model again")
    weight_map = {key: posixpath.join(posixpath.dirname(name), file) for key, file in weight_map.items()}
    files = sorted(set(weight_map.values()))
    # This also refuses a name that leads out of the folder.
    if missing := [file for file in files if file not in source.files]:
        raise ModelError(f"{source.uri} lacks {abridge(missing)}, which {name} lists. Copy the model again.")
    return WeightSet(name, files, weight_map, metadata if isinstance(metadata, dict) else {})


def read_headers(source: Source, weights: WeightSet) -> dict[str, Header]:
    """The header of each safetensors file in a set, checked against the files and the index."""

    def read(name: str) -> Header:
        try:
            return read_header(
                lambda start, end: source.read(name, start, end - start), name, source.files[name]
            )
        except ModelError as error:
            raise ModelError(f"{source.uri}: {error}") from None

    with ThreadPoolExecutor(_PARALLEL_READS) as threads:
        headers = dict(zip(weights.files, threads.map(read, weights.files), strict=True))
    places: dict[str, str] = {}
    for tensor in tensors_of(headers):
        if (other := places.setdefault(tensor.name, tensor.file)) != tensor.file:
            raise ModelError(f"{source.uri}: the tensor {tensor.name} is in both {other} and {tensor.file}")
    if absent := [f"{key} in {file}" for key, file in weights.weight_map.items() if places.get(key) != file]:
        raise ModelError(f"{source.uri} lacks tensors that {weights.name} lists: {abridge(absent)}")
    return headers


def tensors_of(headers: dict[str, Header]) -> list[Tensor]:
    return [tensor for header in headers.values() for tensor in header.tensors]
