"""The playground in headless Chromium, against real servers."""

import json
import os
import shlex
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests import tiny, tiny_classifiers, tiny_diffusion

MARKUP = "<img src=x onerror=\"document.title='run'\"> it's <b>bold</b>"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("the playground's tests need Chromium")
    assert chromium, "CI needs Debian's chromium on PATH"
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    offline += ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *offline])


@pytest.fixture
def visit(browser):
    """Opens a server's page. No page may throw, or ask for anything that its server does not have."""
    context = browser.new_context(http_credentials={"username": "", "password": "sesame"})
    context.set_default_timeout(120_000)
    faults = []

    def open_page(server):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith((server.url, "data:")) or faults.append(sent.url))
        page.goto(server.url)
        expect(page.locator("#send")).to_be_enabled()
        return page

    yield open_page
    context.close()
    assert not faults


def send(page, prompt, **settings):
    """Returns the finished answer's card."""
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))
    card = page.locator(".answer").nth(page.locator(".answer").count())
    page.fill("#prompt", prompt)
    page.press("#prompt", "Enter")
    expect(card).to_have_attribute("aria-busy", "false")
    return card


def visible_settings(page):
    return [field.get_attribute("name") for field in page.locator("#settings [name]:visible").all()]


def test_chat_keeps_its_history_and_switches_adapters(visit, text_server, tiny_llama, tiny_adapters):
    page = visit(text_server)
    assert visible_settings(page) == ["adapter", "system", "max_tokens", "temperature", "top_p", "seed"]
    assert page.locator("[name=adapter] option").all_text_contents() == ["base", "one", "two"]
    first = send(page, "Hello", temperature=0, max_tokens=8).locator(".text").text_content()
    transcript = "[user] Hello\n[assistant] "
    assert [first] == tiny.reference_texts(tiny_llama, [transcript], 8)

    page.select_option("[name=adapter]", "two")
    second = send(page, "Go on").locator(".text").text_content()
    longer = f"{transcript}{first}\n[user] Go on\n[assistant] "
    assert [second] == tiny.reference_texts(tiny_llama, [longer], 8, tiny_adapters["two"])

    page.click("#clear")
    again = send(page, "Hello").locator(".text").text_content()
    assert [again] == tiny.reference_texts(tiny_llama, [transcript], 8, tiny_adapters["two"])


def test_model_text_shows_as_text(visit, text_server):
    page = visit(text_server)

    def bind_to_markup(route):
        body = route.request.post_data_json | {"parameters": {"json_schema": {"const": MARKUP}}}
        route.continue_(post_data=json.dumps(body))

    page.route("**/predict", bind_to_markup)
    card = send(page, MARKUP, max_tokens=200)
    assert json.loads(card.locator(".text").text_content()) == MARKUP
    assert page.locator(".asked").text_content() == MARKUP
    assert (page.locator("#log img, #log b").count(), page.title()) == (0, "Marula")
    body = shlex.split(page.locator("#curl").text_content())[-1]
    assert json.loads(body)["instances"][0]["messages"] == [{"role": "user", "content": MARKUP}]


def test_a_stream_shows_as_it_comes_and_a_broken_one_says_so(visit, text_server):
    page = visit(text_server)
    body = f"data: {json.dumps({'index': 0, 'delta': {'text': MARKUP}})}\n\n"
    page.route("**/predict", lambda route: route.fulfill(content_type="text/event-stream", body=body))
    card = send(page, "Hello")
    assert card.locator(".text").text_content() == MARKUP
    assert card.get_by_role("alert").text_content() == "the reply broke off"


def test_a_refusal_is_shown_and_the_prompt_comes_back(visit, text_server):
    page = visit(text_server)
    assert "512" in send(page, "word " * 600).get_by_role("alert").text_content()
    assert page.input_value("#prompt") == "word " * 600


def test_stop_gives_up_the_request(visit, text_server):
    page = visit(text_server)
    page.route("**/predict", lambda route: None)
    page.fill("#prompt", "Hello")
    page.get_by_role("button", name="Send").click()
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Stop").click()
    expect(page.locator(".answer footer")).to_contain_text("stopped")


def test_a_classifier_shows_score_bars_in_either_dialect(visit, classifier_server, classifier_folder):
    page = visit(classifier_server)
    assert visible_settings(page) == ["text_pair"]
    card = send(page, "The fruit is ripe")
    (expected,) = tiny_classifiers.reference_scores(classifier_folder, [{"prompt": "The fruit is ripe"}])
    ranked = sorted(expected, key=expected.get, reverse=True)
    assert card.locator(".scores span").all_text_contents() == ranked
    scores = pytest.approx([expected[label] for label in ranked], abs=0.01)
    assert [float(text) for text in card.locator("output").all_text_contents()] == scores
    widths = "bars => bars.map(bar => bar.firstChild.offsetWidth / bar.offsetWidth)"
    assert card.locator(".bar").evaluate_all(widths) == scores


def test_an_image_model_shows_its_image(visit, image_server):
    card = send(visit(image_server), "a tree", steps=2, seed=4, width=48, height=32)
    image = card.get_by_alt_text("a tree")
    assert image.evaluate("image => [image.naturalWidth, image.naturalHeight]") == [48, 32]
    (expected,) = image_server.predict(["a tree"], steps=2, seed=4, width=48, height=32)
    shown = tiny_diffusion.pixels(image.get_attribute("src").partition(",")[2])
    assert np.array_equal(shown, tiny_diffusion.pixels(expected["image"]))
