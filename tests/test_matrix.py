"""Every task in every quantization mode and precision, with the base and two adapters in one batch.

The references are transformers, PEFT and diffusers on the same files. `int8` has no equal there, so it is
held close to the plain model.
"""

import contextlib
import functools
import itertools

import pytest
import torch
from peft import PeftModel
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from marula.errors import UsageError
from marula.quantization.dequantize import load_dequantized
from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny, tiny_classifiers, tiny_diffusion, tiny_seq2seq
from tests.quantization.checkpoints import FIXTURES, distance, rounded_copy
from tests.tasks.text_to_image.support import INSTANCE, reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
every_precision = pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
every_mode = pytest.mark.parametrize("mode", [None, "8bit", "4bit", "int8", "fp8", "awq", "gptq"])

BITSANDBYTES = {
    # Every input is an outlier, and so keeps its precision.
    "8bit": {"load_in_8bit": True, "llm_int8_threshold": 1e-6},
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}
ADAPTERS = ("base", "lora", "dora")
PROMPTS = tiny.prompts(4)


@contextlib.contextmanager
def serving(folder, adapters, mode, precision):
    uris = {name: str(path) for name, path in adapters.items()}
    # AWQ and GPTQ are left to be read from the checkpoint.
    wanted = None if mode in ("awq", "gptq") else mode
    runtime = Runtime(
        Settings(model=str(folder), adapters=uris, quantization=wanted, precision=precision, device="cpu")
    )
    try:
        yield runtime
    finally:
        runtime.close()


def allowed_error(mode, precision):
    """A share of the size of the result. `int8` is compared with the weights before it rounds them."""
    rounding = {"float32": 0.001, "float16": 0.01, "bfloat16": 0.06}[precision]
    return rounding + (0.04 if mode in ("8bit", "int8") else 0)


class Family:
    """One tiny model: its checkpoint for each mode, its adapters, and its references."""

    def __init__(self, auto_class, base, adapters, quantized=None):
        self.auto_class, self.adapters = auto_class, adapters
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        self.folders = dict.fromkeys([None, "int8", "fp8", *BITSANDBYTES], base)
        self.plain = {}
        for mode in ("awq", "gptq"):
            self.folders[mode] = quantized / mode if quantized else base.with_name(mode)
            if not quantized:
                self.plain[mode] = rounded_copy(base, self.folders[mode], mode, auto_class)
        self.reference = functools.cache(self._reference)

    def _reference(self, mode, adapter, dtype):
        options = {}
        if mode in BITSANDBYTES:
            # PEFT cannot put an adapter's own head in place of a quantized one.
            own_head = adapter != "base" and self.auto_class is AutoModelForSequenceClassification
            skipped = ["classifier"] if own_head else None
            options["quantization_config"] = BitsAndBytesConfig(
                **BITSANDBYTES[mode], bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=skipped
            )
        folder = self.plain.get(mode, self.folders[mode])
        if folder.parent == FIXTURES or mode == "fp8":
            model = load_dequantized(self.auto_class, folder, dtype, mode)
        else:
            model = self.auto_class.from_pretrained(folder, dtype=dtype, device_map="cpu", **options)
        for layer in tiny.on_plain_4bit_kernels(model).modules():
            # On a CPU, PEFT's DoRA makes an 8-bit layer set itself up again, and so lose its scales.
            if hasattr(layer, "init_8bit_state"):
                layer.init_8bit_state()
                layer.init_8bit_state = lambda: None
        if adapter != "base":
            model = PeftModel.from_pretrained(model, self.adapters[adapter], torch_device="cpu")
        return model.eval().requires_grad_(False)

    def answers(self, mode, precision, **options):
        """For each prompt and adapter: the reference model, the prompt's tokens, and Marula's result."""
        # NF4 and FP8 codes depend on the precision in which the weights were read.
        dtype = getattr(torch, precision) if mode in ("4bit", "fp8") else torch.float32
        cases = list(itertools.product(PROMPTS, ADAPTERS))
        with serving(self.folders[mode], self.adapters, mode, precision) as runtime:
            results = runtime.predict(
                [{"prompt": prompt, "adapter": name} | options for prompt, name in cases]
            )
        for (prompt, name), result in zip(cases, results, strict=True):
            yield self.reference(mode, name, dtype), torch.tensor([self.tokenizer(prompt).input_ids]), result


@pytest.fixture(scope="module")
def llama(tiny_llama, tiny_adapters, tmp_path_factory):
    dora = tiny.lora(
        tiny_llama, tmp_path_factory.mktemp("dora"), use_dora=True, target_modules=["v_proj", "up_proj"]
    )
    return Family(AutoModelForCausalLM, tiny_llama, {"lora": tiny_adapters["one"], "dora": dora}, FIXTURES)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    root = tmp_path_factory.mktemp("bert")
    base = tiny_classifiers.classifier(root / "base", hidden_size=64)
    tiny_classifiers.classifier_lora(
        base, root / "lora", 1, target_modules=["query", "value", "output.dense"]
    )
    tiny_classifiers.classifier_lora(base, root / "dora", 2, use_dora=True, target_modules=["value"])
    return Family(AutoModelForSequenceClassification, base, {"lora": root / "lora", "dora": root / "dora"})


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    root = tmp_path_factory.mktemp("t5")
    base = tiny_seq2seq.seq2seq_lm(root / "base", "madlad")
    lora = tiny_seq2seq.lora(base, root / "lora", 1)
    dora = tiny_seq2seq.lora(base, root / "dora", 2, use_dora=True, target_modules=["v", "wi_0"])
    return Family(AutoModelForSeq2SeqLM, base, {"lora": lora, "dora": dora})


def logprob_error(family, mode, precision, logits_of):
    """Over the likeliest tokens at each place. The reference is given the tokens that Marula wrote."""
    found, wanted = [], []
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 8}
    for model, ids, result in family.answers(mode, precision, **options):
        written = torch.tensor([[each["token_id"] for each in result["logprobs"]]])
        rows = logits_of(model, ids, written).float().log_softmax(-1)
        for row, position in zip(rows, result["logprobs"], strict=True):
            found += [each["logprob"] for each in position["top"]]
            wanted += [row[each["token_id"]] for each in position["top"]]
    assert len(found) == 12 * 6 * 8
    return distance(torch.tensor(found), torch.tensor(wanted))


@every_precision
@every_mode
def test_text_generation(llama, mode, precision, caplog):
    def logits_of(model, ids, written):
        return model(input_ids=torch.cat((ids, written), 1)).logits[0, ids.shape[1] - 1 : -1]

    caplog.set_level("INFO", "marula")
    assert logprob_error(llama, mode, precision, logits_of) < allowed_error(mode, precision)
    assert "Running on the paged engine" in caplog.text


@every_precision
@every_mode
def test_text_classification(bert, mode, precision):
    found, wanted = [], []
    for model, ids, result in bert.answers(mode, precision):
        found.append(list(result["scores"].values()))
        wanted.append(model(input_ids=ids).logits[0].float().softmax(-1))
    assert distance(torch.tensor(found), torch.stack(wanted)) < allowed_error(mode, precision)


@every_precision
@every_mode
def test_seq2seq(t5, mode, precision):
    def logits_of(model, ids, written):
        return model(input_ids=ids, labels=written).logits[0]

    # This model's layers are sharp on purpose, and so they amplify rounding.
    assert logprob_error(t5, mode, precision, logits_of) < 2 * allowed_error(mode, precision)


@pytest.fixture(scope="module")
def diffusion(tmp_path_factory):
    root = tmp_path_factory.mktemp("diffusion")
    base = tiny_diffusion.stable_diffusion(root / "base")
    pipelines = {
        "base": tiny_diffusion.reference_pipeline(base),
        "lora": tiny_diffusion.lora(base, root / "lora", seed=1),
        "dora": tiny_diffusion.lora(base, root / "dora", "peft", seed=2, use_dora=True),
    }
    return (
        base,
        {name: root / name for name in ADAPTERS[1:]},
        {name: reference(each) for name, each in pipelines.items()},
    )


@every_precision
@pytest.mark.parametrize("mode", [None, "int8"])
def test_text_to_image(diffusion, mode, precision):
    wide, own = (
        torch.randn(64, generator=torch.Generator().manual_seed(0), dtype=each).float()
        for each in (torch.float32, getattr(torch, precision))
    )
    if (wide - own).abs().max() > 0.1:
        pytest.skip("this torch draws other noise in 16 bits than in float32, which the reference is in")
    base, adapters, images = diffusion
    with serving(base, adapters, mode, precision) as runtime:
        results = runtime.predict([INSTANCE | {"adapter": name} for name in ADAPTERS])
    for name, result in zip(ADAPTERS, results, strict=True):
        errors = {
            each: abs(tiny_diffusion.pixels(result["image"]) - images[each]).mean() for each in ADAPTERS
        }
        assert errors.pop(name) < min(0.05 if (mode, precision) == (None, "float32") else 3, *errors.values())


@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        ("8bit", "only on a GPU"),
        ("4bit", "only on a GPU"),
        ("awq", "needs a checkpoint"),
        ("gptq", "needs a checkpoint"),
    ],
)
def test_text_to_image_refuses_the_other_modes_on_a_cpu(diffusion, mode, reason):
    with pytest.raises(UsageError, match=reason):
        Runtime(Settings(model=str(diffusion[0]), quantization=mode, device="cpu"))
