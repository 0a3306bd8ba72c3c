import pytest
import torch

from marula.messages import without_lazy
from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny

FUSED = {"RmsNorm", "FusedAttention", "DecoderLayer", "GatedMlp"}
# What else each family's modules become. The rest runs as transformers wrote it.
PARTS = {
    "qwen3-moe": FUSED - {"GatedMlp"},
    "qwen3-next": FUSED | {"GatedDeltaNet"},
    "qwen3.5": FUSED | {"GatedDeltaNet"},
    "qwen3.5-moe": FUSED | {"GatedDeltaNet"},
    "gemma4": {"RmsNorm", "NormedAttention", "GatedMlp"},
    "gpt-oss": FUSED - {"GatedMlp"},
    "mixtral": FUSED - {"GatedMlp"},
    "ministral3": FUSED - {"FusedAttention"} | {"ScaledQueryAttention"},
    "deepseek-v3": {"RmsNorm", "GatedMlp"},
    "olmo3": {"RmsNorm", "NormedAttention", "GatedMlp"},
    "cohere2": {"FusedAttention", "GatedMlp"},
    "lfm2": FUSED | {"ShortConv"},
}


def runtime_for(folder, **settings):
    return Runtime(Settings(model=str(folder), **{"precision": "float32", "max_batch": 16} | settings))


def texts_of(runtime, prompts, **options):
    return [each["text"] for each in runtime.predict([{"prompt": prompt} | options for prompt in prompts])]


def path_of(runtime):
    """The engine's path. It fails if the paged engine fell back to a slower way."""
    engine = runtime.describe()["engine"]
    assert engine["path"] == "generate" or engine["reason"] is None
    return engine["path"]


def parts_of(runtime):
    return {type(part).__name__ for part in runtime.task.engine.runner.model.parts.values()} - {"Projection"}


def assert_as_reference(model, prompt, result, whole_prefix=False):
    """Each served token is the reference's likeliest, and has its log-probability.

    With `whole_prefix`, the reference reads each prefix afresh, as a RoPE that depends on the length needs.
    """
    ids, served = tiny.tokenizer()(prompt).input_ids, without_lazy(result)["logprobs"]
    tokens = torch.tensor([ids + [each["token_id"] for each in served[:-1]]])
    with torch.no_grad():
        if whole_prefix:
            ends = range(len(ids), tokens.shape[1] + 1)
            logits = torch.cat([model(input_ids=tokens[:, :end]).logits[:, -1] for end in ends])
        else:
            logits = model(input_ids=tokens).logits[0, len(ids) - 1 :]
    best = logits.log_softmax(-1).max(-1)
    assert [each["token_id"] for each in served] == best.indices.tolist()
    assert [each["logprob"] for each in served] == pytest.approx(best.values.tolist(), abs=2e-3)
