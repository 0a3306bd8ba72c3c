"""A multimodal checkpoint loads whole, and answers text as its image-text class does."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny
from tests.quantization.checkpoints import changed_copy
from tests.tiny_multimodal import MODEL_TYPES, image_text_model


def assert_answers_as(auto_class, folder):
    model, tokenizer = (
        tiny.reference_model(folder, auto_class=auto_class),
        AutoTokenizer.from_pretrained(folder),
    )
    runtime, prompts = (
        Runtime(Settings(model=str(folder), precision="float32", device="cpu")),
        tiny.prompts(3),
    )
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    results = runtime.predict([{"prompt": each} | options for each in prompts])
    runtime.close()
    assert runtime.task.parameter_count == model.num_parameters()
    for prompt, result in zip(prompts, results, strict=True):
        ids, served = tokenizer(prompt).input_ids, [each["token_id"] for each in result["logprobs"]]
        best = (
            model(input_ids=torch.tensor([ids + served])).logits[0, len(ids) - 1 : -1].log_softmax(-1).max(-1)
        )
        assert served == best.indices.tolist()
        assert [each["logprob"] for each in result["logprobs"]] == pytest.approx(
            best.values.tolist(), abs=1e-3
        )


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_text_prompt_gets_the_image_text_classs_answer(model_type, tmp_path):
    assert_answers_as(AutoModelForImageTextToText, image_text_model(tmp_path, model_type, torch.bfloat16))


def test_a_checkpoint_saved_without_its_vision_tower_loads_as_its_text_class(tmp_path):
    def strip(tensors):
        for name in [name for name in tensors if ".visual." in name]:
            del tensors[name]

    whole = image_text_model(tmp_path / "whole", "qwen3_5")
    assert_answers_as(AutoModelForCausalLM, changed_copy(whole, tmp_path / "text", tensors=strip))
