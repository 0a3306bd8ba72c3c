"""Whether a server stops and samples as a generation config says, which greedy answers seldom show."""

import math
from collections.abc import Callable
from typing import Any

from ...messages import Json

Predict = Callable[[list[Json]], list[Json]]

# What transformers takes for a setting that a config leaves out.
_USUAL = {"temperature": 1, "top_p": 1, "top_k": 50, "min_p": 0, "repetition_penalty": 1}
_USUAL_OTHERS = {"num_beams": 1, "length_penalty": 1, "typical_p": 1, "num_return_sequences": 1}
_USUAL_OTHERS |= {"min_length": 0, "max_length": 20, "no_repeat_ngram_size": 0}
# Settings that change no answer, or that are compared in another form.
_PASSED_OVER = {
    *("transformers_version", "_from_model_config", "use_cache", "cache_implementation"),
    *("bos_token_id", "pad_token_id", "eos_token_id"),
}
_SEEDS = 3
_TOKENS = 16


def generation_defaults(config: Any) -> Json:
    """The settings that differ from transformers' own, by their names in a message."""
    usual = _USUAL | _USUAL_OTHERS
    return {
        f"default {name}": value
        for name, value in config.to_diff_dict().items()
        if name not in _PASSED_OVER and value is not False and value not in (None, usual.get(name))
    }


def probe_sampling(predict: Predict, instance: Json, config: Any) -> str | None:
    """With one seed, a request that leaves the settings out must get what one that spells them out gets."""
    spelled = {name: _USUAL[name] if (value := getattr(config, name)) is None else value for name in _USUAL}
    if not config.do_sample:
        spelled = {"temperature": 0, "repetition_penalty": spelled["repetition_penalty"]}
    bare = {name: value for name, value in instance.items() if name not in _USUAL}
    bare |= {"max_tokens": _TOKENS, "ignore_eos": True}
    seeds = range(_SEEDS if config.do_sample else 1)
    answers = predict([bare | settings | {"seed": seed} for seed in seeds for settings in ({}, spelled)])
    for first, second in zip(answers[::2], answers[1::2], strict=True):
        steps = zip(first["logprobs"], second["logprobs"], strict=False)
        parting = next((pair for pair in steps if pair[0]["token_id"] != pair[1]["token_id"]), None)
        # Where rounding gave the two rows other logits, another token proves nothing.
        if parting and all(
            math.isclose(one["logprob"], other["logprob"], abs_tol=1e-4)
            for one, other in zip(parting[0]["top"], parting[1]["top"], strict=True)
        ):
            listed = ", ".join(f"{name}={value}" for name, value in spelled.items())
            return f"a request without sampling options is not answered with the source's defaults ({listed})"
    return None


def probe_stop_tokens(predict: Predict, forced: list[tuple[Json, int]]) -> str | None:
    """Each instance is made to begin its answer with a token at which it must stop."""
    options = {"max_tokens": 2, "temperature": 0, "logprobs": 0}
    instances = [instance | options | {"logit_bias": {str(token): 100}} for instance, token in forced]
    for (instance, token), answer in zip(forced, predict(instances) if instances else [], strict=True):
        tokens = [step["token_id"] for step in answer["logprobs"]]
        # A minimum length keeps the token out.
        if tokens[0] == token and len(tokens) > 1:
            kind = "chat" if "messages" in instance else "prompt"
            return f"the answer to a {kind} goes on after token {token}, where the source's stops"
    return None
