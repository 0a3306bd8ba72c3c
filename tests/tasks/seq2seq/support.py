from marula.runtime import Runtime
from marula.settings import Settings


def serve(folder, **settings):
    return Runtime(Settings(**{"model": str(folder), "precision": "float32", "device": "cpu"} | settings))


def answers(runtime, prompts, **options):
    """In the form of `tiny_seq2seq.reference_answers`."""
    results = runtime.predict([{"prompt": prompt} | options for prompt in prompts])
    return [(result["text"], result["completion_tokens"]) for result in results]
