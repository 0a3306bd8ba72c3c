"""A checkpoint and its model must account for each other: no tensor is made up, and none is left unread."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..storage.progress import abridge
from ..weights.configs import CONFIG

log = logging.getLogger(__name__)

_NAMES_SHOWN = 8
# Masks and tables that earlier releases saved and that are now computed, and what only training uses.
_OLD_BUFFER = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|(cos|sin)_cached|masked_bias|causal_mask|_float_tensor"
    r"|num_batches_tracked|_extra_state|version|embed_positions\.weights?|(attn|attention)\.bias"
    r"|\w+_embeddings\._weight|EncDecAttention\.relative_attention_bias\.weight)$"
)
# These scale a quantized KV cache. Marula's keeps the model's own precision.
_KV_SCALE = re.compile(r"\.(q|k|v|kv|prob)_scale$")
_NUMBERED = re.compile(r"(.+?)\.(\d+)\.")


def lacking_tensors(report: dict[str, Any], folder: Path | str, may_lack: Collection[str]) -> list[str]:
    """Those of the modules in `may_lack` that are absent or have another shape. Any other is refused."""

    def needed(name: str) -> bool:
        return set(name.split(".")).isdisjoint(may_lack)

    mismatched = sorted(report["mismatched_keys"])
    for name, found, expected in mismatched:
        if needed(name):
            raise ModelError(
                f"{name} in {folder} has the shape {[*found]}, but {CONFIG} calls for {[*expected]}"
            )
    if missing := sorted(filter(needed, report["missing_keys"])):
        raise ModelError(f"{folder} lacks these tensors: {abridge(missing, _NAMES_SHOWN)}")
    return sorted([*report["missing_keys"], *(name for name, *_ in mismatched)])


def refuse_unread(unread: Collection[str], model: Any, folder: Path | str) -> None:
    """A whole head that the model has no place for is harmless. Anything inside its layers is not."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if vital := sorted(name for name in unread if _matters(name, modules, model)):
        raise ModelError(
            f"{folder} holds tensors that a {type(model).__name__} would leave unread, so it would not "
            f"answer as it was trained to: {abridge(vital, _NAMES_SHOWN)}. Its {CONFIG} must describe them."
        )
    if unread:
        log.info("The model does not use these tensors of %s: %s", folder, abridge(sorted(unread)))


def _matters(name: str, modules: dict[str, Any], model: Any) -> bool:
    if _OLD_BUFFER.search(name) or _KV_SCALE.search(name):
        return False
    # A checkpoint of the bare model, or one with a head, differs from the loaded class by this prefix.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    for spelling in (name, name.removeprefix(prefix), prefix + name):
        owner = spelling.rpartition(".")[0]
        # AutoGPTQ saved a bias of zeros for each layer that has none.
        if name.endswith(".bias") and hasattr(modules.get(owner), "qweight"):
            return False
        if (layer := _NUMBERED.match(spelling)) and layer[1] in modules:
            return not _predicts_further_tokens(int(layer[2]), modules[layer[1]], model.config)
        # Beside a layer's weight lie its scale, its bias or an unmerged adapter.
        for each in (owner, owner.rpartition(".")[0]):
            if each and hasattr(modules.get(each), "weight"):
                return True
    return False


def _predicts_further_tokens(index: int, layers: Any, config: Any) -> bool:
    """DeepSeek and GLM save their multi-token prediction heads as further layers."""
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    extra = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", None) or 0
    return 0 <= index - len(list(layers.children())) < extra


@contextmanager
def without_load_report() -> Iterator[None]:
    """Marula reports missing tensors itself. Only a failed conversion needs transformers' table."""

    def keep(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in str(record.msg) or "CONVERSION" in str(record.msg)

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
