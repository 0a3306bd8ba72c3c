"""Each LoRA option gives PEFT's logits, alone and mixed with other adapters in one batch."""

import copy
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from marula.adapters.bank import AdapterBank
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.randint(3, tiny.VOCABULARY, (3, 6), generator=torch.Generator().manual_seed(0))
IDS[:, 1] = 5
BASES = {
    "llama": {},
    "tied": {"tie_word_embeddings": True, "attention_bias": True},
    "gpt2": {"model_type": "gpt2", "intermediate_size": None, "num_key_value_heads": None},
    "gemma3": {"model_type": "gemma3_text", "head_dim": 16},
}
EMBEDDINGS = ["embed_tokens", "lm_head"]
# The base and the options.
CASES = {
    "ordinary": ("llama", {}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3}}),
    "regex": ("llama", {"target_modules": r".*\.(q|up)_proj", "exclude_modules": ["0.mlp.up_proj"]}),
    "first layer": ("llama", {"target_modules": ["v_proj"], "layers_to_transform": 0}),
    "layers": ("gpt2", {"target_modules": ["c_fc"], "layers_to_transform": [1], "layers_pattern": "h"}),
    **{init: ("llama", {"init_lora_weights": init}) for init in ("orthogonal", "mica", "nora")},
    "velora": ("llama", {"velora_config": {"num_groups": 4}}),
    "conv1d": ("gpt2", {"fan_in_fan_out": True}),
    "head": ("tied", {"target_modules": ["lm_head"]}),
    "dora": ("tied", {"use_dora": True}),
    "dora conv1d biases": ("gpt2", {"use_dora": True, "bias": "all"}),
    "dora embedding": ("gemma3", {"use_dora": True, "target_modules": EMBEDDINGS}),
    "lora_bias": ("tied", {"lora_bias": True, "bias": "lora_only"}),
    "all biases": ("gpt2", {"bias": "all", "target_modules": ["c_attn"]}),
    "embedding": ("llama", {"target_modules": [*EMBEDDINGS, "q_proj"]}),
    "scaled embedding": ("gemma3", {"target_modules": ["embed_tokens"]}),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved apart": ("tied", {"modules_to_save": EMBEDDINGS}),
    "saved head": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved embedding": ("gemma3", {"modules_to_save": ["embed_tokens"]}),
    "saved tied": ("tied", {"modules_to_save": EMBEDDINGS, "ensure_weight_tying": True}),
    "saved norms": ("gemma3", {"modules_to_save": ["q_norm", "norm", "input_layernorm"]}),
    "saved conv1d": ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["c_proj", "ln_f"]}),
    "saved block": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
    "tokens": ("llama", {"trainable_token_indices": [5, 9]}),
    "tied tokens": ("gemma3", {"trainable_token_indices": [5, 9]}),
    "tokens apart": ("tied", {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 8]}}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: tiny.causal_lm(tmp_path_factory.mktemp(name), **shape) for name, shape in BASES.items()}


@torch.inference_mode()
def logits(model, ids=IDS):
    return model(input_ids=ids).logits


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("case", CASES)
def test_an_option_gives_pefts_logits(case, packed, bases, tmp_path):
    base, options = copy.deepcopy(CASES[case])  # PEFT edits the lists that it is given.
    folder = tiny.lora(bases[base], tmp_path, **options)
    model = tiny.reference_model(bases[base])
    of_base, expected = logits(model), logits(tiny.reference_model(bases[base], folder))
    assert (expected - of_base).abs().max() > 0.01
    if packed:
        from marula.kernels.linear import pack_linears

        pack_linears(model)
    bank = AdapterBank(model)
    adapter = bank.load("it", folder)

    with bank.route([(adapter, 3)]):
        assert_same(logits(model), expected)
    with bank.route([(adapter, 1), (None, 1), (adapter, 1)]):
        assert_same(logits(model), torch.stack([expected[0], of_base[1], expected[2]]))
    assert_same(logits(model), of_base)


@pytest.mark.parametrize("base", ["llama", "tied"])
@pytest.mark.parametrize("size", [tiny.VOCABULARY + 3, tiny.VOCABULARY - 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": EMBEDDINGS}, {"target_modules": EMBEDDINGS}, {"trainable_token_indices": [5]}],
    ids=lambda options: next(iter(options), "frozen"),
)
def test_a_changed_vocabulary_mixes_with_the_base(base, size, options, bases, tmp_path):
    resized = tiny.reference_model(bases[base])
    resized.resize_token_embeddings(size, mean_resizing=False)
    trained = get_peft_model(resized, LoraConfig(**{"target_modules": ["q_proj"]} | options)).eval()
    for parameter in trained.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    trained.save_pretrained(tmp_path)
    ids = IDS[:2].clamp(max=size - 1)
    ids[0, 2] = size - 1

    model = tiny.reference_model(bases[base])
    bank = AdapterBank(model)
    adapter = bank.load("it", tmp_path)
    with bank.route([(adapter, 1), (None, 1)]):
        mixed = logits(model, ids)

    assert (adapter.input_size, adapter.output_size) == (size, size)
    assert_same(mixed[:1, :, :size], logits(trained, ids[:1]))
    assert_same(mixed[1:, :, : tiny.VOCABULARY], logits(model, ids[1:]))
    assert (mixed[0, :, size:] == -math.inf).all()
    assert (mixed[1, :, tiny.VOCABULARY :] == -math.inf).all()


def test_an_idle_adapter_changes_nothing(bases, tmp_path):
    grown = tiny.reference_model(bases["gpt2"])
    grown.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False)
    grown.save_pretrained(tmp_path / "grown")
    trained = tiny.lora(tmp_path / "grown", tmp_path / "a", modules_to_save=["wte", "lm_head"])
    model = tiny.reference_model(bases["gpt2"])
    bank = AdapterBank(model)
    bank.load("idle", tiny.lora(bases["gpt2"], tmp_path / "b", target_modules=["wpe"]))
    with bank.route([(bank.load("it", trained), 3)]):
        assert_same(logits(model), logits(tiny.reference_model(tmp_path / "grown", trained)))


def test_an_edit_keeps_the_type_of_activations_that_are_wider_than_the_weights(tiny_llama, tmp_path):
    folder = tiny.lora(tiny_llama, tmp_path, use_dora=True, modules_to_save=["lm_head", "norm"])
    adapter = AdapterBank(tiny.reference_model(tiny_llama, dtype=torch.bfloat16)).load("it", folder)
    for module, edit in adapter.edits.items():
        x = torch.randn(2, module.weight.shape[-1])
        assert edit.apply(torch.zeros(2, len(module.weight)), x).dtype == torch.float32


def test_a_loaded_adapter_outlives_its_file(tiny_llama, tmp_path):
    folder = tiny.lora(tiny_llama, tmp_path, modules_to_save=["lm_head"])
    model, expected = tiny.reference_model(tiny_llama), logits(tiny.reference_model(tiny_llama, folder))
    bank = AdapterBank(model)
    with bank.route([(bank.load("it", folder), 3)]):
        (folder / "adapter_model.safetensors").write_bytes(b"")
        assert_same(logits(model), expected)


@pytest.fixture(scope="module")
def loaded(tiny_llama, tiny_adapters):
    model = tiny.reference_model(tiny_llama)
    bank = AdapterBank(model)
    references = {None: tiny.reference_model(tiny_llama)}
    for name, folder in tiny_adapters.items():
        references[bank.load(name, folder)] = tiny.reference_model(tiny_llama, folder)
    return model, bank, references


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=5), st.integers(1, 3))
def test_any_runs_fit_packed_padded_and_flat_rows(loaded, choices, length):
    model, bank, references = loaded
    runs = [(list(references)[index], rows) for index, rows in choices]
    owners = [adapter for adapter, rows in runs for _ in range(rows)]
    if not owners:
        return
    x = torch.randn(len(owners), length, 64)

    def project(each, x):
        backbone = each.get_base_model() if isinstance(each, PeftModel) else each
        return backbone.model.layers[0].self_attn.q_proj(x)

    with torch.inference_mode():
        expected = torch.stack([project(references[owner], x[row]) for row, owner in enumerate(owners)])
        with bank.route(runs):
            assert_same(project(model, x), expected)
            assert_same(project(model, x.flatten(0, 1)), expected.flatten(0, 1))
        with bank.route([(adapter, rows * length) for adapter, rows in runs]):
            assert_same(project(model, x.view(1, -1, 64)), expected.view(1, -1, 64))


def test_a_saved_norm_finds_the_tokens_when_there_are_as_many_heads(bases, tmp_path):
    folder = tiny.lora(bases["gemma3"], tmp_path, modules_to_save=["q_norm"])
    model = tiny.reference_model(bases["gemma3"])
    bank = AdapterBank(model)
    with bank.route([(bank.load("it", folder), 3), (None, 1)]):
        mixed = logits(model, IDS[:1, :4])
    assert_same(mixed[:, :3], logits(tiny.reference_model(bases["gemma3"], folder), IDS[:1, :3]))


def test_routes_nest_and_end_after_an_exception(loaded):
    model, bank, references = loaded
    with bank.route([(bank["one"], 3)]):
        with pytest.raises(KeyError), bank.route([(bank["two"], 3)]):
            assert_same(logits(model), logits(references[bank["two"]]))
            raise KeyError
        assert_same(logits(model), logits(references[bank["one"]]))


def test_low_rank_pairs_are_pefts_weight_changes(loaded):
    model, bank, references = loaded
    names = {module: name for name, module in model.named_modules()}
    reference = references[bank["two"]].get_base_model()
    assert len(bank["two"].edits) == 4
    for module, edit in bank["two"].edits.items():
        name, pair = names[module], edit.low_rank
        assert_same(pair.b @ pair.a, reference.get_submodule(name).get_delta_weight("default"))


def test_replacing_and_unloading_leave_nothing_behind(tiny_llama, tiny_adapters):
    model = tiny.reference_model(tiny_llama)
    bank = AdapterBank(model)
    first, second = bank.load("it", tiny_adapters["one"]), bank.load("it", tiny_adapters["two"])
    assert first.uid != second.uid
    assert {each for each in model.modules() if each._forward_hooks} == set(second.edits)
    bank.unload("it")
    assert not any(module._forward_hooks for module in model.modules())


def test_an_old_bin_adapter_with_a_bom_in_its_config(tiny_llama, tiny_adapters, tmp_path):
    source = tiny_adapters["two"]
    torch.save(load_file(source / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    model = tiny.reference_model(tiny_llama)
    bank = AdapterBank(model)
    with bank.route([(bank.load("it", tmp_path), 3)]):
        assert_same(logits(model), logits(tiny.reference_model(tiny_llama, source)))


@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_an_adapter_on_4_bit_weights_is_applied_unmerged(dora, tiny_llama, tmp_path):
    from transformers import BitsAndBytesConfig

    def quantized():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(tiny_llama, quantization_config=config, device_map="cpu")
        return tiny.on_plain_4bit_kernels(model)

    folder = tiny.lora(tiny_llama, tmp_path, use_dora=dora)
    model = quantized()
    bank = AdapterBank(model)
    with bank.route([(bank.load("it", folder), 3)]):
        actual = logits(model)
    expected = logits(PeftModel.from_pretrained(quantized(), folder))
    assert (actual - expected).norm() < 0.1 * (logits(model) - expected).norm()
