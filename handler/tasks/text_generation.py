"""The text-generation task: decoder-only language models."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from ..adapters.bank import AdapterBank
from ..descriptions import TEXT_GENERATION
from ..engine.build import build_engine
from ..engine.sampling import SampledToken
from ..engine.sequence import Sequence
from ..errors import BadRequest
from ..messages import Event, Json
from ..models.loading import load_for
from ..text.generation_defaults import DEFAULT_MAX_TOKENS, GenerationDefaults
from ..text.grammar import GrammarMask
from ..text.prompting import Prompting
from .adapter_files import adapter_generation_config, adapter_tokenizer
from .answer import Answer
from .base import Job, ModelSpec, Task
from .engine_jobs import EngineJobs
from .generation_options import TextGenerationOptions
from .image_input import adapter_image_prompts, image_prompts
from .loading import load_tokenizer


@dataclass
class _Work:
    sequence: Sequence
    answer: Answer
    # The prompt's text, while it is still to be put before the answer.
    echo: str | None = None
    usage_details: bool = False

    def take(self, job: Job, sampled: list[SampledToken]) -> Event | None:
        sequence, answer = self.sequence, self.answer
        if self.echo is not None and sampled:
            answer.echo(self.echo, sequence.tokens[: sequence.prompt_length], sequence.prompt_logprobs)
            self.echo = None
        event = answer.extend(job, sampled)
        if event and event.result and self.usage_details:
            event.result["cached_tokens"] = sequence.cached_tokens
            event.result["reasoning_tokens"] = answer.reasoning_tokens()
        return event


class TextGeneration(Task):
    options = TextGenerationOptions
    prepare_threads = "many"
    warm_up_instance: ClassVar[Json] = {"prompt": "Hello"}

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        tokenizer = load_tokenizer(spec.folder, spec)
        loaded = load_for(TEXT_GENERATION, spec)
        model, self.parameter_count = loaded.model, loaded.parameter_count
        self.capacity = spec.settings.max_batch or (256 if spec.device.type == "cuda" else 64)
        defaults = GenerationDefaults(model.generation_config, tokenizer, spec.device, num_beams=1)
        sizes = (model.get_input_embeddings().num_embeddings, model.config.get_text_config().vocab_size)
        self._bank = AdapterBank(model, loaded.merged)
        self.engine = build_engine(model, self._bank, spec.settings, self.capacity, loaded.quantization)
        images = image_prompts(model, self.engine, spec)
        self._promptings: dict[str | None, Prompting] = {None: Prompting(tokenizer, defaults, *sizes, images)}
        self._jobs = EngineJobs(self.engine)
        self._answered: dict[Job, Json] = {}
        # Two tokens run prefill and decode. A cap on the whole length fits any context, unlike `max_tokens`.
        length = len(tokenizer.encode(self.warm_up_instance["prompt"])) + 2
        vars(self)["warm_up_instance"] = self.warm_up_instance | {"max_length": length}

    def describe(self) -> Json:
        chats = [prompting for prompting in self._promptings.values() if prompting.tokenizer.chat_template]
        return {
            "chat": bool(chats),
            "tools": any(prompting.template.prompt_with_tools for prompting in chats),
            "reasoning": any(prompting.format.reasoning for prompting in chats),
            "image_input": bool(chats) and not isinstance(self._promptings[None].images, str),
            "context_length": self.engine.context_length,
            "engine": self.engine.describe(),
        }

    def stats(self) -> dict[str, float]:
        return self._jobs.stats()

    def tokenizer_of(self, adapter: str | None) -> Any:
        return self._promptings[adapter].tokenizer

    def prepare(self, options: TextGenerationOptions) -> _Work | Json:
        """The work, or the result itself where the model is not needed."""
        prompting = self._promptings[options.adapter]
        defaults, tokenizer = prompting.defaults, prompting.tokenizer
        salt = options.salt(self._spec.settings.prefix_caching)
        prompt = prompting.encode(options, self.engine.context_length, salt)
        tokens = prompt.tokens
        if options.tokenize:
            return {"tokens": tokens}
        max_tokens = self._max_tokens(options, defaults, len(tokens))
        _check_controls(options, max_tokens, prompting.output_size)
        processors = defaults.processors(tokens, len(tokens), max_tokens)
        if grammar := prompting.grammar(options, prompt):
            if options.ignore_eos:
                raise BadRequest("an answer that follows a schema must be able to end", "ignore_eos")
            processors.append(grammar)
        ends = prompting.turn_ends if options.messages or grammar else defaults.stop_tokens
        spelled_ends = prompting.template.end_strings if options.messages and not options.ignore_eos else []
        answer = Answer(
            tokenizer,
            len(tokens),
            max_tokens,
            [*options.stop_token_ids, *(() if options.ignore_eos else ends)],
            defaults.stop_strings(options) + spelled_ends,
            context=tokens if options.prompt is not None or options.continue_final_message else (),
            parser=prompting.parser(options, prompt),
            skip_special_tokens=options.skip_special_tokens,
            min_tokens=options.min_tokens,
        )
        sampling = replace(
            defaults.sampling(options, processors),
            vocabulary=prompting.output_size,
            logit_bias=options.logit_bias,
            min_tokens=options.min_tokens,
            stop_tokens=answer.stop_tokens,
        )
        adapter = None if options.adapter is None else self._bank[options.adapter]
        sequence = Sequence(
            tokens,
            max(max_tokens, 1),
            sampling,
            adapter,
            cache_salt=salt,
            images=prompt.images,
            position_ids=prompt.position_ids,
        )
        echo = None
        if options.echo:
            echo = options.prompt if isinstance(options.prompt, str) else tokenizer.decode(tokens)
            if options.logprobs is not None:
                sequence.prompt_logprobs = list(map(SampledToken, tokens[1 : options.logprobs_from]))
        return _Work(sequence, answer, echo, options.usage_details)

    def _max_tokens(self, options: TextGenerationOptions, defaults: GenerationDefaults, prompt: int) -> int:
        context = self.engine.context_length
        if options.max_tokens is not None:
            if prompt + options.max_tokens > context:
                reason = (
                    f"{prompt} prompt tokens and {options.max_tokens} more exceed the context of {context}"
                )
                raise BadRequest(reason, "max_tokens")
            return options.max_tokens
        if options.max_length and options.max_length <= prompt:
            raise BadRequest(
                f"it is {options.max_length}, and the prompt alone has {prompt} tokens", "max_length"
            )
        wanted = options.max_length or prompt + (defaults.config.max_new_tokens or DEFAULT_MAX_TOKENS)
        return min(wanted, context) - prompt

    def places(self, job: Job) -> int:
        processors = job.work.sequence.sampling.processors if isinstance(job.work, _Work) else ()
        return 1 + int(self.capacity * sum(p.batch_share for p in processors if isinstance(p, GrammarMask)))

    def add(self, job: Job) -> None:
        if isinstance(job.work, _Work):
            self._jobs.add(job)
        else:
            self._answered[job] = job.work

    def remove(self, job: Job) -> None:
        if isinstance(job.work, _Work):
            self._jobs.remove(job)
        else:
            self._answered.pop(job, None)

    def step(self) -> list[Event]:
        if not self._answered:
            return self._jobs.step()
        answered, self._answered = self._answered, {}
        return [job.event(result=result) for job, result in answered.items()]

    def load_adapter(self, name: str, folder: Path) -> None:
        prompting = self._prompting_in(folder)
        adapter = self._bank.load(name, folder)
        prompting.input_size = adapter.input_size or prompting.input_size
        prompting.output_size = adapter.output_size or prompting.output_size
        base = self._promptings[None]
        # Sharing the base's also shares what was read of its vocabulary.
        self._promptings[name] = base if prompting == base else prompting
        self.engine.update_adapters()

    def unload_adapter(self, name: str) -> None:
        self._bank.unload(name)
        del self._promptings[name]
        self.engine.update_adapters()

    def _prompting_in(self, folder: Path) -> Prompting:
        """The base's, with whatever the adapter brings in its place."""
        base = self._promptings[None]
        tokenizer, defaults = adapter_tokenizer(folder, base.tokenizer, self._spec), base.defaults
        config = adapter_generation_config(folder, tokenizer, defaults.config, base.tokenizer)
        if config is not defaults.config:
            defaults = GenerationDefaults(config, tokenizer, self._spec.device, num_beams=1)
        images = adapter_image_prompts(folder, base.images, self._spec)
        return Prompting(tokenizer, defaults, base.input_size, base.output_size, images)


def _check_controls(options: TextGenerationOptions, max_tokens: int, vocabulary: int) -> None:
    if not max_tokens and not options.echo:
        raise BadRequest("it can be 0 only with echo", "max_tokens")
    if options.min_tokens > max_tokens:
        raise BadRequest(
            f"it is {options.min_tokens}, and the answer has room for {max_tokens}", "min_tokens"
        )
    for field in ("logit_bias", "stop_token_ids"):
        if (token := max(getattr(options, field), default=0)) >= vocabulary:
            raise BadRequest(f"it names token {token}, and the model knows only {vocabulary}", field)
