"""OpenVINO GenAI as a peer. It runs in its own virtual environment."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import openvino_genai as genai
from peer import Call, Step, main


def _config(call: Call, **more: Any) -> genai.GenerationConfig:
    count = call.options["max_tokens"]
    return genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, apply_chat_template=False, **more)


def _batching(model: str, scheduler: dict[str, Any], properties: dict[str, Any]) -> Any:
    config = genai.SchedulerConfig()
    for name, value in scheduler.items():
        setattr(config, name, value)
    return genai.ContinuousBatchingPipeline(model, config, "CPU", properties)


def _continuous(pipeline: Any, **more: Any) -> Step:
    numbers = itertools.count()

    def step(live: list[Call]) -> None:
        for call in live:
            if call.handle is None:
                call.handle = pipeline.add_request(
                    next(numbers), call.options["prompt"], _config(call, **more)
                )
        pipeline.step()
        for call in live:
            while call.handle.can_read():
                call.receive(sum(len(output.generated_ids) for output in call.handle.read().values()))

    return step


def _by_adapter(pipeline: Any, adapters: dict[str, Any]) -> Step:
    """A batch can have only one adapter, so each step takes every call that shares the oldest one's."""

    def step(live: list[Call]) -> None:
        name = live[0].options.get("adapter")
        batch = [call for call in live if call.options.get("adapter") == name]
        chosen = genai.AdapterConfig([adapters[name]] if name else [])
        pipeline.generate(
            [call.options["prompt"] for call in batch], [_config(call, adapters=chosen) for call in batch]
        )
        for call in batch:
            call.receive(call.options["max_tokens"], streamed=False)

    return step


def _one_by_one(pipeline: Any) -> Step:
    class Counter(genai.StreamerBase):
        def __init__(self, call: Call) -> None:
            super().__init__()
            self.call = call

        def write(self, tokens: int | list[int]) -> genai.StreamingStatus:
            self.call.receive(len(tokens) if isinstance(tokens, list) else 1)
            return genai.StreamingStatus.RUNNING

        def end(self) -> None:
            pass

    return lambda live: pipeline.generate(live[0].options["prompt"], _config(live[0]), Counter(live[0]))


def load(
    model: str,
    adapters: Sequence[str],
    way: str,
    scheduler: dict[str, Any] | None = None,
    properties: dict[str, Any] | None = None,
) -> Step:
    scheduler, properties = scheduler or {}, properties or {}
    if way == "stateful":
        return _one_by_one(genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **properties))
    if way == "lookup":
        pipeline = _batching(model, scheduler, properties | {"prompt_lookup": True})
        return _continuous(pipeline, num_assistant_tokens=5, max_ngram_size=3)
    if not adapters:
        return _continuous(_batching(model, scheduler, properties))
    loaded = {Path(path).name: genai.Adapter(Path(path) / "adapter_model.safetensors") for path in adapters}
    known = {"adapters": genai.AdapterConfig(list(loaded.values()))}
    # Each adapter has its own system prompt, so no adapter meets a prefix that another one cached.
    return _by_adapter(
        _batching(model, scheduler | {"enable_prefix_caching": True}, properties | known), loaded
    )


if __name__ == "__main__":
    main(load)
