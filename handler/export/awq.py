"""Quantizing a loaded model with autoawq."""

import math
import warnings
from functools import partial
from typing import Any

from torch import nn

from ..errors import ModelError, import_extra
from .quality import PASSAGE_TOKENS

_SMALLEST_GROUP, _LARGEST_GROUP = 32, 128


def awq_wrapper_class(model_type: str) -> Any:
    with warnings.catch_warnings(record=True):
        classes = import_extra("awq.models.auto", "autoawq", "Writing AWQ").AWQ_CAUSAL_LM_MODEL_MAP
    if model_type not in classes:
        raise ModelError(f"autoawq cannot quantize a {model_type} model; use --quantization 4bit")
    return classes[model_type]


def quantize_awq(model: Any, calibration: list[list[int]]) -> None:
    """Replace the decoder's linear layers in place. The model can then be saved, but not run."""
    config = model.config
    wrapper = awq_wrapper_class(config.model_type)(model, config.model_type, False, config, None, None)
    layers = nn.ModuleList(wrapper.get_model_layers(model)).modules()
    group_size = math.gcd(
        _LARGEST_GROUP, *(each.in_features for each in layers if isinstance(each, nn.Linear))
    )
    if group_size < _SMALLEST_GROUP:
        raise ModelError(f"AWQ needs layer widths that {_SMALLEST_GROUP} divides; use --quantization 4bit")

    from awq.quantize import quantizer

    # Its bar then shows on a terminal only.
    quantizer.tqdm = partial(quantizer.tqdm, disable=None)
    use_cache, config.use_cache = config.use_cache, False
    try:
        wrapper.quantize(
            quant_config={"q_group_size": group_size},
            calib_data=calibration,
            max_calib_seq_len=min(PASSAGE_TOKENS, max(map(len, calibration))),
            # On a CPU, this search scales the weights that it means to keep, and ruins the model.
            duo_scaling=False,
            # Clipping takes twenty times as long, and fails on some shapes.
            apply_clip=False,
        )
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise ModelError(
            f"autoawq failed on this {config.model_type} model ({reason}); use --quantization 4bit"
        ) from error
    config.use_cache = use_cache
    config.quantization_config = wrapper.quant_config.to_transformers_dict()
