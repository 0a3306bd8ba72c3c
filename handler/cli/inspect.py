"""`marula inspect`."""

import json
from dataclasses import asdict
from typing import Any

from ..archive.inspection import sources_of
from ..errors import ModelError, UsageError
from ..settings import DEFAULT_ADAPTER, load_settings
from ..storage.progress import format_size
from ..tasks.vetting import vet
from ..weights.facts import CACHED_TOKENS, Facts, read_facts
from . import options

_PRECISIONS = ("float32", "bfloat16", "float16")
_MODES = ("fp8", "int8", "8bit", "4bit")


def command(
    model: options.Model,
    task: options.Task = None,
    trust_remote_code: options.TrustRemoteCode = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what a model is and what it needs, from its config and headers. No weights are downloaded."""
    flags = {"model": model, "task": task, "trust_remote_code": trust_remote_code}
    settings, source, adapters = sources_of(load_settings(flags, environ=options.fetching_environment()))
    refusal = None
    try:
        vet(settings, source, adapters)
    except (ModelError, UsageError) as error:
        refusal = error
    try:
        facts = read_facts(source, adapters.get(DEFAULT_ADAPTER))
    except ModelError as error:
        raise refusal or error from None
    report = {"model": model, "base": settings.model, "adapters": settings.named_adapters} | asdict(facts)
    report |= {"task": settings.task_name or facts.task, "needs": _needs(facts)}
    if as_json:
        print(json.dumps(report | {"refusal": refusal and str(refusal)}, indent=2))
    else:
        _show(report, facts)
    if refusal:
        raise refusal


def _show(report: dict[str, Any], facts: Facts) -> None:
    about = "about " if facts.parameters_estimated else ""
    rows = {
        "Model": report["base"],
        "Adapters": ", ".join(report["adapters"]),
        "Task": report["task"] or "none that Marula serves",
        "Architecture": f"{facts.architecture or 'not stated'} ({facts.structure})",
        "Parameters": f"{about}{facts.parameters:,}",
        "Embedding size": facts.embedding_size or "unknown",
        "Context length": facts.context_length or "unknown",
        "Stored as": facts.dtype,
        "Quantization": facts.quantization or "none",
        "Weights": f"{format_size(facts.weight_bytes)} in {facts.shards} file{'s' * (facts.shards != 1)}",
    }
    for label, value in rows.items():
        if value:
            print(f"{label:<16}{value}")
    cache = f", with a KV cache of {CACHED_TOKENS} tokens" if facts.kv_values_per_token else ""
    print(f"\nEstimated memory to serve it{cache}, and the Vertex AI GPUs that hold it:")
    for mode, need in report["needs"].items():
        gpus = ", ".join(gpu["name"] for gpu in need["gpus"]) or "no single GPU"
        print(f"  {mode:<10}{format_size(need['memory']):>9}   {gpus}")


def _needs(facts: Facts) -> dict[str, Any]:
    # A quantized model computes in 16 bits, and every GPU has float16.
    modes = [facts.quantization] if facts.quantization else _MODES
    choices: dict[str, tuple[str, str | None]] = (
        {} if facts.quantization else {p: (p, None) for p in _PRECISIONS}
    )
    choices |= {mode: ("float16", mode) for mode in modes}
    return {
        name: {"memory": facts.memory(*choice), "gpus": [asdict(gpu) for gpu in facts.gpus(*choice)]}
        for name, choice in choices.items()
    }
