from marula.runtime import Runtime
from marula.settings import Settings


def runtime_for(folder, **settings):
    return Runtime(Settings(model=str(folder), **{"precision": "float32", "max_batch": 16} | settings))


def texts_of(runtime, prompts, **options):
    return [each["text"] for each in runtime.predict([{"prompt": prompt} | options for prompt in prompts])]


def path_of(runtime):
    runner = getattr(runtime.task.engine, "runner", None)
    if runner is None:
        return "generate"
    if runtime.device.type == "cuda":
        assert runner.paged.backend.__name__.endswith("cuda.operations")
        assert bool(runner.graphs) == bool(runner.fused)
    return "fused" if runner.fused else "paged"
