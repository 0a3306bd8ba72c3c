"""Each kind of output, in a batch with adapters, is what the model gives for that text alone."""

import pytest
import torch
import transformers

from marula.adapters.bank import AdapterBank
from marula.engine.single_pass.executor import SinglePassExecutor
from marula.engine.single_pass.inputs import Readout, Text
from tests import tiny, tiny_classifiers

IDS = [list(range(3 + length, 3 + 2 * length)) for length in (9, 1, 30, 4)]
READOUTS = {
    "tags": ("AutoModelForTokenClassification", Readout(lambda output: output.logits, per_token=True)),
    "states": ("AutoModel", Readout(lambda output: output.last_hidden_state, per_token=True)),
    "first token": ("AutoModel", Readout(lambda output: output.last_hidden_state[:, 0])),
}
DECODER = {"num_key_value_heads": 2, "head_dim": 8}


def executor_of(model, bank, readout):
    return SinglePassExecutor(model, bank, readout, [Text(ids) for ids in IDS[::2]], None)


@pytest.mark.parametrize(
    ("model_type", "kind", "batching"),
    [
        *(("bert", kind, "packed") for kind in READOUTS),
        ("qwen3", "states", "packed"),
        ("albert", "tags", "padded"),
    ],
)
@torch.no_grad()
def test_outputs_are_the_models_own(model_type, kind, batching, tmp_path):
    auto_class, readout = getattr(transformers, READOUTS[kind][0]), READOUTS[kind][1]
    base = tiny_classifiers.classifier(tmp_path / "base", model_type, **DECODER)
    auto_class.from_pretrained(base).save_pretrained(base)
    lora = tiny.lora(base, tmp_path / "lora", auto_class=auto_class)
    bank = AdapterBank(model := auto_class.from_pretrained(base))
    executor, adapter = executor_of(model, bank, readout), bank.load("lora", lora)
    assert executor.batching == batching

    for index, ids in enumerate(IDS):
        executor.add(index, Text(ids, adapter=adapter if index % 2 else None))
    outputs = dict(executor.step())
    assert batching != "packed" or len(outputs) == len(IDS)
    while more := executor.step():
        outputs.update(more)
    references = [tiny.reference_model(base, each, auto_class) for each in (None, lora)]
    for index, ids in enumerate(IDS):
        expected = readout.read(references[index % 2](input_ids=torch.tensor([ids])))[0]
        torch.testing.assert_close(outputs[index], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["roberta-prelayernorm", "gpt2", "llama"])
def test_the_last_layer_is_spent_on_pooled_tokens_in_plain_calls(model_type, tmp_path):
    folder = tiny_classifiers.classifier(tmp_path, model_type, **DECODER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    executor = executor_of(model, AdapterBank(model), Readout(lambda output: output.logits))
    rows, before = [], [(each, "forward" in vars(each)) for each in model.modules()]

    def note(module, args, output):
        rows.append(output.shape[:-1].numel())
        assert [(each, "forward" in vars(each)) for each in model.modules()] == before

    for module in executor.unpadded.last_layer.modules():
        if getattr(module, "weight", torch.empty(0)).ndim == 2:
            module.register_forward_hook(note)
    for index, ids in enumerate(IDS):
        executor.add(index, Text(ids))
    assert all(isinstance(output, torch.Tensor) for _, output in executor.step())
    # Only the projections to queries, keys and values see every token.
    projections = 1 if model_type == "gpt2" else 3
    assert rows == [sum(map(len, IDS))] * projections + [len(IDS)] * (len(rows) - projections)
