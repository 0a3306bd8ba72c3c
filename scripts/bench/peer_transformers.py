"""transformers and PEFT as peers: `generate` in batches, continuous batching, and Model Garden's way."""

import atexit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from peer import Call, Step, main

from marula.devices import choose_device, choose_dtype

_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")
_BITSANDBYTES = {
    "8bit": {"load_in_8bit": True},
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"},
}


class _Counter:
    """A streamer. `generate` shows it the prompts first, and then one token for each row."""

    def __init__(self, batch: list[Call]) -> None:
        self.batch, self.past_prompt = batch, False

    def put(self, _: torch.Tensor) -> None:
        for call in self.batch:
            call.receive(int(self.past_prompt))
        self.past_prompt = True

    def end(self) -> None:
        pass


def _lengths(batch: list[Call]) -> dict[str, Any]:
    longest = max(call.options["max_tokens"] for call in batch)
    return {"max_new_tokens": longest, "min_new_tokens": longest, "streamer": _Counter(batch)}


def _generate(model: Any, tokenizer: Any, adapters: Sequence[str]) -> Step:
    """Every call in flight goes in one padded batch, with its own adapter if it has one."""
    if adapters:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapters[0], Path(adapters[0]).name)
        for path in adapters[1:]:
            model.load_adapter(path, Path(path).name)

    @torch.inference_mode()
    def step(live: list[Call]) -> None:
        first = live[0].options
        options = {name: first[name] for name in _SAMPLING if name in first} if first["temperature"] else {}
        if adapters:
            options["adapter_names"] = [call.options.get("adapter", "__base__") for call in live]
        inputs = tokenizer([call.options["prompt"] for call in live], padding=True, return_tensors="pt")
        ids = model.generate(
            **inputs.to(model.device), do_sample=bool(first["temperature"]), **options, **_lengths(live)
        )
        tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :])

    return step


def _garden(model: Any, tokenizer: Any) -> Step:
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    return lambda live: pipeline(live[0].options["prompt"], do_sample=True, top_k=10, **_lengths(live[:1]))


def _continuous(model: Any, tokenizer: Any) -> Step:
    # On a CPU its attention spans the whole packed batch, and its default cache takes 60% of free memory.
    on_cpu = {"page_size": 32, "num_blocks": 512, "max_batch_tokens": 256}
    on_gpu = {"use_cuda_graph": True, "max_batch_tokens": 1024, "max_memory_percent": 0.5}
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**on_cpu if model.device.type == "cpu" else on_gpu),
    )
    manager.start()
    atexit.register(manager.stop)

    def step(live: list[Call]) -> None:
        for call in live:
            if call.handle is None:
                ids, count = tokenizer(call.options["prompt"]).input_ids, call.options["max_tokens"]
                call.handle = manager.add_request(ids, max_new_tokens=count, streaming=True)
        output = manager.get_result(timeout=600)
        if output is None or output.error:
            raise RuntimeError(output and output.error)
        for call in live:
            if call.handle == output.request_id:
                call.receive(len(output.generated_tokens) - call.tokens)

    return step


def load(model: str, adapters: Sequence[str], way: str, precision: str = "auto") -> Step:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device, options = choose_device("auto"), {}
    if precision in _BITSANDBYTES:
        options["quantization_config"] = transformers.BitsAndBytesConfig(**_BITSANDBYTES[precision])
    dtype = choose_dtype("auto" if options else precision, device, None)
    network = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, device_map=device, **options
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if way == "generate":
        return _generate(network, tokenizer, adapters)
    return _garden(network, tokenizer) if way == "garden" else _continuous(network, tokenizer)


if __name__ == "__main__":
    main(load)
