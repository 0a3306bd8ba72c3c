"""Tiny random models, and the reference answers of transformers and PEFT."""

import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

VOCABULARY = 384
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
TEXT = (
    "The marula tree grows across southern Africa, and its yellow fruit ripens late in the summer. "
    "Elephants walk a long way to eat it. People press the kernels for oil, brew the pulp into beer, "
    "and carve the soft wood into bowls. A grown tree drops thousands of fruits in one good season, "
    "which lie in the grass until they are gathered by children, goats or warthogs."
)


@functools.cache
def _vocabulary():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([TEXT], trainer)
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return core.to_str()


def tokenizer():
    """A byte-level tokenizer that adds a BOS token, as its chat template does too."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def causal_lm(folder, model_type="llama", seed=0, dtype=torch.float32, **overrides):
    """Save a two-layer model. Its weights are large, so that the answer depends on the whole prompt.

    An override of None leaves that setting to the architecture.
    """
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | overrides
    config = AutoConfig.for_model(model_type, **{k: v for k, v in shape.items() if v is not None})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    # Biases and norms start as constants, which would hide a path that ignores them.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def lora(base, folder, seed=0, auto_class=AutoModelForCausalLM, **options):
    """Save an adapter for the model in `base`, with every trainable tensor moved off its start."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    model = get_peft_model(auto_class.from_pretrained(base, dtype=torch.float32), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def chat_lora(base, folder):
    """Save an adapter that taught its base a new end token, with its own tokenizer and chat template.

    Returns the base with the grown vocabulary, onto which PEFT can load it.
    """
    grown, tokens = reference_model(base), tokenizer()
    tokens.add_special_tokens({"eos_token": "<|end|>"})
    tokens.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %} Answer:"
    torch.manual_seed(0)
    grown.resize_token_embeddings(len(tokens), mean_resizing=False)
    # So that some answers end with it.
    grown.get_output_embeddings().weight.data[tokens.eos_token_id] *= 3
    grown.save_pretrained(folder.with_name("grown"))
    tokens.save_pretrained(folder.with_name("grown"))
    lora(folder.with_name("grown"), folder, modules_to_save=["embed_tokens", "lm_head"])
    tokens.save_pretrained(folder)
    return folder.with_name("grown")


def reference_model(base, adapter=None, auto_class=AutoModelForCausalLM, dtype=torch.float32):
    model = auto_class.from_pretrained(base, dtype=dtype)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return model.eval()


def on_plain_4bit_kernels(model):
    """With AVX512-BF16, bitsandbytes repacks in place, which fails on small layers and misleads DoRA."""
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    return model


def reference_texts(base, prompts, max_tokens, adapter=None, **options):
    """What greedy `generate` answers in float32, for each prompt alone."""
    model, tokens = reference_model(base, adapter), AutoTokenizer.from_pretrained(base)
    texts = []
    for prompt in prompts:
        ids = tokens(prompt, return_tensors="pt").input_ids
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_tokens,
            do_sample=False,
            **options,
        )
        texts.append(tokens.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
    return texts


def logprob_drift(runtime, base, prompts, adapter=None, **options):
    """How far the served tokens' log-probabilities are, on average, from the float32 reference's."""
    model, tokens = reference_model(base, adapter), AutoTokenizer.from_pretrained(base)
    options = {"max_tokens": 12, "logprobs": 0, "ignore_eos": True} | options
    gaps = []
    for prompt, result in zip(
        prompts, runtime.predict([{"prompt": p} | options for p in prompts]), strict=True
    ):
        ids, served = tokens(prompt).input_ids, result["logprobs"]
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([ids + [each["token_id"] for each in served]])).logits
        expected = logits[0, len(ids) - 1 : -1].log_softmax(-1)
        gaps += [
            abs(row[each["token_id"]] - each["logprob"]) for row, each in zip(expected, served, strict=True)
        ]
    return float(sum(gaps) / len(gaps))


def prompts(count):
    """Prompts of mixed length, from one word to about two hundred tokens."""
    words = TEXT.split()
    return [" ".join(words[index % 7 : index % 7 + 1 + index * 13 % 60]) for index in range(count)]
