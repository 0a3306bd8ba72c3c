from marula.runtime import Runtime
from marula.settings import Settings


def runtime_for(folder, **settings):
    return Runtime(Settings(model=str(folder), **{"precision": "float32"} | settings))


def texts_of(runtime, prompts, **options):
    return [each["text"] for each in runtime.predict([{"prompt": prompt} | options for prompt in prompts])]


def path_of(runtime):
    runner = getattr(runtime.task.engine, "runner", None)
    return (
        "generate" if runner is None else "graphs" if runner.graphs else "fused" if runner.fused else "paged"
    )
