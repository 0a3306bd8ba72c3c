"""sentence-transformers' modules around a reference's model, which has the adapter and any quantization."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from ...weights.configs import CONFIG, read_config
from ...weights.sentence_modules import MODULES
from .plain import SAMPLE_TEXTS, TransformersReference

# Longer than most models read, so that a different limit shows.
LONG_TEXT = " ".join(SAMPLE_TEXTS * 12)
INSTALL_ADVICE = "its reference is not installed: pip install 'marula[sentence-transformers]'"


def is_installed() -> bool:
    return find_spec("sentence_transformers") is not None


def sentence_model(
    class_name: str, reference: TransformersReference, limit: int | None, **config: Any
) -> Any:
    """`limit` is the most tokens to read. `config` replaces fields of the base's config.json."""
    import sentence_transformers
    from sentence_transformers.base.modules import Transformer

    spec, adapter = reference.spec, reference.adapter
    files = {path.name: path for path in spec.folder.iterdir()}
    if adapter:
        if (adapter / MODULES).is_file():
            files = {name: path for name, path in files.items() if "sentence_" not in name}
        files |= {path.name: path for path in adapter.iterdir()}
    # The library has no public way to take a model that is loaded already.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Transformer, "_load_model") as load:
        load.return_value = reference.model
        for name, path in files.items():
            if name != CONFIG and not name.startswith("adapter_"):
                Path(folder, name).symlink_to(path.resolve())
        Path(folder, CONFIG).write_text(json.dumps(read_config(spec.folder / CONFIG) | config))
        model = getattr(sentence_transformers, class_name)(
            folder,
            device=str(reference.model.device),
            local_files_only=True,
            trust_remote_code=spec.settings.trust_remote_code,
        )
    if limit:
        model.max_seq_length = min(model.max_seq_length, limit)
    # The library asks for padding even of one text, which gets none.
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
    return model
