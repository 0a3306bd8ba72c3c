import base64
import io
import threading

import pytest
import torch
from PIL import Image

from marula.engine import diffusion
from marula.errors import BadRequest, MarulaError
from marula.messages import Request
from tests import tiny_diffusion
from tests.tasks.text_to_image.support import INSTANCE, PROMPT, distance, draw, reference, serve
from tests.tiny_diffusion import pixels, reference_image, reference_pipeline


@pytest.fixture(scope="module")
def runtimes(bases):
    return {name: serve(folder) for name, folder in bases.items()}


@pytest.fixture(scope="module")
def pipelines(bases):
    return {name: reference_pipeline(folder, dpm_solver=name != "flux") for name, folder in bases.items()}


@pytest.fixture
def runtime(runtimes):
    return runtimes["sd"]


@pytest.fixture
def before_unet(runtime):
    """Call a function with the UNet's input, each time that it runs."""
    handles = []
    yield lambda hook: handles.append(
        runtime.task.model.denoiser.conv_in.register_forward_pre_hook(lambda _, inputs: hook(inputs[0]))
    )
    for handle in handles:
        handle.remove()


def finish(runtime):
    events = []
    while runtime.busy:
        events += runtime.step()
    return events


@pytest.mark.parametrize("name", ["sd", "xl", "flux"])
def test_the_image_is_the_one_that_diffusers_draws(runtimes, pipelines, name):
    options = {"width": 48, "guidance_scale": 3}
    assert distance(draw(runtimes[name], **options), reference(pipelines[name], **options)) <= 1


def test_the_defaults_are_25_dpm_solver_steps_at_the_models_size_as_jpeg(runtime, pipelines):
    [result] = runtime.predict([{"prompt": PROMPT}])
    assert sorted(result) == ["image", "mime_type", "seed"]
    assert result["mime_type"] == "image/jpeg"
    assert Image.open(io.BytesIO(base64.b64decode(result["image"]))).format == "JPEG"
    [again] = runtime.predict([{"prompt": PROMPT, "seed": float(result["seed"]), "format": "PNG"}])
    assert distance(pixels(again["image"]), reference_image(pipelines["sd"], PROMPT, result["seed"], 25)) <= 1


def test_one_side_alone_is_honoured(runtime):
    assert draw(runtime, width=None, height=48).shape == (48, 32, 3)


@pytest.mark.parametrize("name", ["sd", "xl"])
def test_a_seeded_image_is_the_same_in_any_company(runtimes, pipelines, name):
    company = [
        {"seed": 1},
        {"seed": 2, "negative_prompt": ""},
        {"seed": 3, "prompt": "an elephant"},
        {"seed": 4, "negative_prompt": "fog"},
        {"seed": 5, "steps": 2},
        {"seed": 6, "width": 16},
        {"seed": 7, "guidance_scale": 1},
    ]
    results = runtimes[name].predict([INSTANCE | each for each in company])
    for options, result in zip(company, results, strict=True):
        assert distance(pixels(result["image"]), reference(pipelines[name], **options)) <= 1


def test_compatible_requests_share_a_batch(runtime, before_unet):
    rows = []
    before_unet(lambda latents: rows.append(len(latents) // 2))
    for name, steps in (("a", 1), ("b", 2), ("c", 1)):
        runtime.submit(Request(name, [INSTANCE | {"steps": steps}]))
    assert [event.request_id for event in finish(runtime)] == ["a", "c", "b"]
    assert rows == [2, 1, 1]


@pytest.mark.parametrize("stayers", [0, 1])
def test_steps_return_during_a_render_which_stops_when_its_last_client_leaves(runtime, before_unet, stayers):
    calls, started, go_on = [], threading.Event(), threading.Event()

    def hold(latents):
        calls.append(len(latents) // 2)
        started.set()
        assert go_on.wait(60)

    before_unet(hold)
    for name in ["leaver", "stayer"][: 1 + stayers]:
        runtime.submit(Request(name, [INSTANCE | {"steps": 6}]))
    while not started.is_set():
        assert runtime.step() == []
    runtime.abort("leaver")
    go_on.set()
    runtime.submit(Request("next", [INSTANCE | {"steps": 1}]))
    assert [event.request_id for event in finish(runtime)] == ["stayer"] * stayers + ["next"]
    assert calls == ([2] * 6 + [1] if stayers else [1, 1])


def test_a_failed_render_fails_only_its_own_batch(runtime, before_unet, caplog):
    def fail_if_wide(latents):
        if latents.shape[-1] == 48:
            raise RuntimeError(PROMPT)

    before_unet(fail_if_wide)
    runtime.submit(Request("wide", [INSTANCE | {"width": 96}]))
    runtime.submit(Request("fine", [INSTANCE]))
    failed, fine = finish(runtime)
    assert "RuntimeError while drawing" in str(failed.error)
    assert PROMPT not in caplog.text + str(failed.error)
    assert fine.result["seed"] == 7


def test_values_that_are_not_finite_are_an_error_and_no_black_image(runtime, before_unet):
    before_unet(lambda latents: latents * torch.nan)
    with pytest.raises(MarulaError, match="not finite"):
        draw(runtime)


def test_with_little_memory_images_are_drawn_singly_and_in_tiles(runtime, bases, before_unet, monkeypatch):
    rows = []
    before_unet(lambda latents: rows.append(len(latents) // 2))
    monkeypatch.setattr(diffusion, "free_memory", lambda device: 1000)
    results = runtime.predict([INSTANCE | {"width": 64}] * 2)
    tiling = reference_pipeline(bases["sd"])
    whole = reference(tiling, width=64)
    tiling.vae.enable_tiling()
    assert set(rows) == {1}
    assert distance(pixels(results[1]["image"]), reference(tiling, width=64)) <= 1
    assert distance(pixels(results[1]["image"]), whole) > 1
    monkeypatch.undo()
    assert distance(draw(runtime, width=64), whole) <= 1


def test_out_of_memory_it_splits_the_batch_then_tiles_then_slices(runtime, pipelines, before_unet):
    model, tried = runtime.task.model, []

    def need_slices(latents):
        sliced = "Sliced" in str(model.denoiser.attn_processors)
        tried.append((len(latents) // 2, model.pipeline.vae.use_tiling, sliced))
        if not sliced or latents.shape[-1] > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")

    before_unet(need_slices)
    results = runtime.predict([INSTANCE | {"steps": 1}] * 2)
    assert tried == [(2, False, False), *[(1, False, False), (1, True, False), (1, True, True)] * 2]
    assert distance(pixels(results[0]["image"]), reference(pipelines["sd"], steps=1)) <= 1
    with pytest.raises(MarulaError, match="out of memory at 64x32"):
        draw(runtime, width=64)
    assert "Sliced" not in str(model.denoiser.attn_processors)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sd", {"width": 2056}, "width: .* 2048"),
        ("sd", {"height": 36}, "height: 36 is not a multiple of 8"),
        ("sd", {"steps": 151}, "steps: .* 150"),
        ("sd", {"steps": 0}, "steps"),
        ("sd", {"format": "gif"}, "format"),
        ("sd", {"prompt": "a" * 76}, "prompt: it has 78 tokens, and the model reads 77"),
        ("sd", {"prompt": "a" * 20_001}, "prompt: .* 20000"),
        ("sd", {"prompt": "\ud800"}, "prompt"),
        ("xl", {"negative_prompt": "a" * 80}, "negative_prompt: it has 82 tokens"),
        ("flux", {"prompt": "z" * 600}, "prompt: it has 601 tokens, and the model reads 512"),
        ("flux", {"negative_prompt": "fog"}, "negative_prompt: a FluxPipeline has no use for it"),
    ],
)
def test_what_is_past_a_limit_is_refused(runtimes, name, options, message):
    with pytest.raises(BadRequest, match=message):
        draw(runtimes[name], **options)


def test_a_long_prompt_is_cut_only_on_request(runtime, pipelines):
    assert (
        distance(draw(runtime, prompt="ab" * 60, truncate=True), reference(pipelines["sd"], "ab" * 60)) <= 1
    )


@pytest.mark.parametrize("unsafe", [True, False])
def test_a_safety_checker_stays_on(tmp_path, unsafe):
    [result] = serve(tiny_diffusion.stable_diffusion(tmp_path, unsafe=unsafe)).predict([INSTANCE])
    assert result.get("blocked", False) is unsafe
    assert pixels(result["image"]).any() != unsafe
