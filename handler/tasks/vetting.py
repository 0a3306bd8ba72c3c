"""Whether a model can be served, before its weights are fetched. Only odd headers make it import torch."""

from collections.abc import Callable, Mapping

from ..descriptions import TaskDescription
from ..models.servable import check_servable
from ..settings import Settings
from ..storage import Source
from ..weights.configs import ADAPTER_CONFIG, CONFIG, source_config, stored_quantization
from ..weights.formats import adapter_tensors, stored_tensors
from ..weights.oddities import is_odd_adapter, is_odd_checkpoint


def vet(
    settings: Settings,
    model: Source,
    adapters: Mapping[str, Source],
    before_importing: Callable[[], object] = lambda: None,
) -> TaskDescription:
    """The model's task, or the refusal that loading it would give."""
    task = check_servable(settings, model, adapters)
    if task.auto_class and _is_odd(model, adapters):
        before_importing()
        from .rehearsal import rehearse

        rehearse(settings, task.name, model, adapters)
    return task


def _is_odd(model: Source, adapters: Mapping[str, Source]) -> bool:
    tensors, quantized = stored_tensors(model), bool(stored_quantization(model))
    return (not quantized and is_odd_checkpoint(tensors, source_config(model, CONFIG))) or any(
        is_odd_adapter(adapter_tensors(each), source_config(each, ADAPTER_CONFIG), tensors, quantized)
        for each in adapters.values()
    )
