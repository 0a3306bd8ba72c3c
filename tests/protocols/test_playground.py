"""The playground in headless Chromium. Models that have no shared server answer from this process."""

import json
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests import (
    tiny,
    tiny_chat,
    tiny_classifiers,
    tiny_diffusion,
    tiny_encoders,
    tiny_media,
    tiny_multimodal,
    tiny_seq2seq,
)
from tests.protocols.playground import (
    answer_with,
    as_shown,
    attach,
    run_copied_command,
    send,
    sent_messages,
    shown_scores,
    visible_settings,
)

MARKUP = "<img src=x onerror=\"document.title='run'\"> it's <b>bold</b>"
expect.set_options(timeout=30_000)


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
    context.grant_permissions(["clipboard-read"])
    context.set_default_timeout(30_000)
    faults = []

    def open_page(server, prepare=lambda page: None, path="/"):
        page = context.new_page()
        prepare(page)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith((server.url, "data:")) or faults.append(sent.url))
        page.goto(server.url + path)
        expect(page.locator("#send")).to_be_enabled()
        return page

    yield open_page
    context.close()
    assert not faults


@pytest.fixture
def host(visit, text_server):
    """Opens the page for a model in this process. Returns the page and the runtime."""
    runtimes = []

    def open_page(model, **settings):
        page = visit(text_server, lambda page: runtimes.append(answer_with(page, model, **settings)))
        return page, runtimes[-1]

    yield open_page
    for runtime in runtimes:
        runtime.close()


def test_chat_keeps_its_history_and_switches_adapters(visit, text_server, tiny_llama, tiny_adapters):
    page = visit(text_server)
    assert visible_settings(page) == [
        "adapter",
        "compare",
        "system",
        "max_tokens",
        "temperature",
        "top_p",
        "seed",
    ]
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
    assert sent_messages(page) == [("user", MARKUP)]


def test_a_stream_shows_as_it_comes_and_a_broken_one_says_so(visit, text_server):
    page = visit(text_server)
    body = f"data: {json.dumps({'index': 0, 'delta': {'text': MARKUP}})}\n\n"
    page.route("**/predict", lambda route: route.fulfill(content_type="text/event-stream", body=body))
    card = send(page, "Hello")
    assert card.locator(".text").text_content() == MARKUP
    assert card.get_by_role("alert").text_content() == "The reply broke off."


def test_a_refusal_is_shown_and_the_prompt_comes_back(visit, text_server):
    page = visit(text_server)
    refusal = send(page, "word " * 600).get_by_role("alert").text_content()
    assert refusal.startswith("Your message has ") and "512" in refusal
    assert page.input_value("#prompt") == "word " * 600


def test_stop_gives_up_the_request(visit, text_server):
    page = visit(text_server)
    page.route("**/predict", lambda route: None)
    page.fill("#prompt", "Hello")
    with page.expect_request("**/predict"):
        page.get_by_role("button", name="Send").click()
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Stop").click()
    expect(page.locator(".answer footer")).to_contain_text("stopped")
    page.unroute("**/predict")
    send(page, "Again", max_tokens=2)
    assert sent_messages(page) == [("user", "Again")]


def test_a_second_press_of_send_stops_nothing(visit, text_server):
    page, held = visit(text_server), []
    page.route("**/predict", lambda route: held.append(route))
    page.fill("[name=max_tokens]", "2")
    for press in (page.dblclick, page.click):
        page.fill("#prompt", "Hello")
        with page.expect_request("**/predict"):
            press("#send")
        page.keyboard.press("Space")
        expect(page.locator(".answer").last).to_have_attribute("aria-busy", "true")
        held.pop().continue_()
        expect(page.locator(".answer footer").last).to_contain_text("2 tokens")
        expect(page.locator("#send")).to_be_enabled()
    assert (page.locator(".answer").count(), page.input_value("#prompt")) == (2, " ")


def test_a_full_chat_blames_its_history(visit, text_server):
    page = visit(text_server)
    half = "\u00e9" * 140
    assert not send(page, half, max_tokens=4, temperature=0).get_by_role("alert").count()
    assert "The chat is full. Its history" in send(page, half).get_by_role("alert").text_content()
    page.click("#clear")
    assert not send(page, half).get_by_role("alert").count()


def test_two_adapters_answer_side_by_side_and_a_reload_keeps_both_histories(
    visit, text_server, tiny_llama, tiny_adapters
):
    page = visit(text_server)
    page.select_option("[name=compare]", "two")
    send(page, "Hello", temperature=0, max_tokens=8)
    page.fill("#prompt", "Go on")
    page.reload()
    expect(page.locator("#prompt")).to_have_value("Go on")
    send(page, "Go on")
    for lane, name in enumerate(("base", "two")):
        cards = page.locator(f".lane:nth-of-type({lane + 1}) .answer")
        assert cards.locator("h2").all_text_contents() == [name, name]
        texts, opening = cards.locator(".text").all_text_contents(), "[user] Hello\n[assistant] "
        prompts = [opening, f"{opening}{texts[0]}\n[user] Go on\n[assistant] "]
        assert texts == tiny.reference_texts(tiny_llama, prompts, 8, tiny_adapters.get(name))
    left, right = (card.bounding_box() for card in page.locator(".turn").last.locator(".answer").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]


def test_a_chat_too_large_to_keep_loses_its_oldest_turns_and_says_so(visit, text_server):
    page = visit(text_server)
    page.evaluate("sessionStorage.setItem('filler', 'x'.repeat(5 * 2**20 - 3000))")
    send(page, "word " * 800)
    send(page, "Hello", max_tokens=2)
    page.reload()
    expect(page.locator(".asked")).to_have_text(["Hello"])
    assert "1 earlier turn" in page.locator("#log > .note").text_content()


@pytest.mark.skipif(not shutil.which("curl"), reason="it runs the copied command")
def test_the_copied_command_runs_with_the_key_and_does_not_hold_it(visit, text_server):
    page = visit(text_server)
    text = send(page, MARKUP + " $HOME `id`", temperature=0, max_tokens=4).locator(".text").text_content()
    assert "sesame" not in page.content()
    last_event = run_copied_command(page, MARULA_API_KEY="sesame").split("data: ")[-2]
    assert json.loads(last_event)["prediction"]["text"] == text
    # Too long for one argument of a command.
    send(page, "word " * 30_000)
    assert "tokens" in json.loads(run_copied_command(page, MARULA_API_KEY="sesame"))["error"]["message"]


def test_the_page_says_when_the_server_is_away_and_follows_the_next_model(
    visit, text_server, classifier_folder
):
    page = visit(text_server)
    send(page, "Hello", max_tokens=2)
    page.context.set_offline(True)
    assert "cannot be reached" in send(page, "Anyone?").get_by_role("alert").text_content()
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")

    answer_with(page, classifier_folder)
    page.context.set_offline(False)
    expect(page.locator("#model")).to_have_text(str(classifier_folder))
    expect(page.get_by_role("status")).to_be_hidden()
    assert (visible_settings(page), page.locator(".turn").count()) == (["text_pair", "truncate"], 0)

    # A swap between two looks shows when a prompt is sent, and the prompt is held back.
    page.unroute("**/{info,predict}")
    page.fill("#prompt", "For the classifier")
    page.press("#prompt", "Enter")
    expect(page.locator(".asked")).to_have_text(["Hello", "Anyone?"])
    expect(page.locator("#prompt")).to_have_value("For the classifier")


def test_the_page_works_behind_a_path_prefix(visit, text_server):
    def proxy(route):
        if "/team/model/" not in route.request.url:
            return route.fulfill(status=404)
        url = route.request.url.replace("/team/model/", "/")
        return route.fulfill(response=route.fetch(url=url, headers=text_server.headers))

    page = visit(text_server, lambda page: page.route("**/*", proxy), "/team/model/")
    assert "2 tokens" in send(page, "Hello", max_tokens=2, temperature=0).locator("footer").text_content()
    assert f"{text_server.url}/team/model/predict" in page.locator("#curl").text_content()
    expect(page.locator("body")).to_have_css("display", "grid")
    page.unroute_all(behavior="ignoreErrors")


def test_the_key_may_be_given_in_the_address(browser, text_server):
    with browser.new_page() as page:
        page.goto(text_server.url.replace("//", "//any:sesame@"))
        expect(page.locator("#send")).to_be_enabled()
        expect(page.locator("body")).to_have_css("display", "grid")


def test_the_files_are_guarded_as_the_page_is(text_server):
    for route in ("/", "/playground/main.js", "/playground/style.css", "/playground/access.json"):
        assert "script-src 'self';" in text_server.get(route).headers["Content-Security-Policy"]
        assert text_server.get(route, {"Authorization": ""}).status_code == 401
    for name in ("__init__.py", "..%2Fguard.py", "none.js"):
        assert text_server.get(f"/playground/{name}").status_code == 404


def test_an_adapter_is_chosen_from_the_root_by_its_path(host, tiny_llama, tiny_adapters):
    page, _ = host(tiny_llama, adapter_root=str(tiny_adapters["one"].parent))
    send(page, "Hello", adapter="one", compare="three", temperature=0, max_tokens=8)
    expected = tiny.reference_texts(tiny_llama, ["[user] Hello\n[assistant] "], 8, tiny_adapters["one"])
    assert page.locator(".text").all_text_contents() == [*expected, ""]
    assert page.get_by_role("alert").text_content().startswith("Adapter: there is no adapter 'three'")
    send(page, "Go on")
    assert page.locator("#adapters option").all_text_contents() == ["base", "one"]


def test_a_merged_adapter_offers_no_base(host, tiny_llama, tmp_path):
    adapter = tiny.lora(tiny_llama, tmp_path, init_lora_weights="pissa")
    page, _ = host(tiny_llama, adapter=str(adapter))
    assert page.locator("[name=adapter] option").all_text_contents() == ["default"]
    assert "compare" not in visible_settings(page)


@pytest.mark.parametrize(("kind", "shown"), [("t5", []), ("nllb", ["source_lang", "target_lang"])])
def test_only_a_model_with_languages_has_their_fields(host, tmp_path, kind, shown):
    page, _ = host(tiny_seq2seq.seq2seq_lm(tmp_path, kind))
    assert [name for name in visible_settings(page) if name.endswith("_lang")] == shown


def test_reasoning_is_folded_and_a_tool_call_is_answered_by_hand(host, agent_folder):
    page, _ = host(agent_folder)
    page.fill("[name=tools]", "[{")
    page.fill("#prompt", "Hello")
    page.press("#prompt", "Enter")
    assert "must be JSON" in page.locator("[name=tools]").evaluate("field => field.validationMessage")

    card = send(page, tiny_chat.QUESTION["content"], tools=json.dumps(tiny_chat.WEATHER), temperature=0)
    thought = card.get_by_text(tiny_chat.CALLING["reasoning_content"])
    expect(thought).to_be_hidden()
    card.get_by_text("Reasoning").click()
    expect(thought).to_be_visible()
    calls = card.locator(".call code").all_text_contents()
    assert calls == ['weather({"city": "Harare"})', 'weather({"city": "Maun"})']
    for field, result in zip(card.get_by_label("Result of weather").all(), tiny_chat.RESULTS, strict=True):
        field.fill(result["content"])
    # Sent again, the results replace the answer that they led to.
    for _ in range(2):
        with page.expect_response("**/predict"):
            card.get_by_role("button", name="Send results").click()
        expect(page.locator("#send")).to_be_enabled()
        expect(page.locator(".answer .text")).to_have_text(["", tiny_chat.ANSWER["content"]])
        assert sent_messages(page)[1:] == [("assistant", ""), ("tool", "21"), ("tool", "38")]


def test_a_classifier_shows_score_bars_in_either_dialect(visit, classifier_server, classifier_folder):
    page = visit(classifier_server)
    assert visible_settings(page) == ["text_pair", "truncate"]
    card = send(page, "The fruit is ripe")
    (expected,) = tiny_classifiers.reference_scores(classifier_folder, [{"prompt": "The fruit is ripe"}])
    ranked = sorted(expected, key=expected.get, reverse=True)
    assert card.locator(".scores span").all_text_contents() == ranked
    scores = pytest.approx([expected[label] for label in ranked], abs=0.01)
    assert [float(text) for text in card.locator("output").all_text_contents()] == scores
    widths = "bars => bars.map(bar => bar.firstChild.offsetWidth / bar.offsetWidth)"
    assert card.locator(".bar").evaluate_all(widths) == scores
    assert "MARULA_API_KEY" not in page.locator("#curl").text_content()

    refusal = send(page, "word " * 600).get_by_role("alert").text_content()
    assert refusal.startswith("The text has ") and refusal.endswith("tick “Cut long text”.")
    page.check("[name=truncate]")
    assert send(page, "word " * 600).locator(".bar").count() == 3


def test_an_image_model_shows_its_image(visit, image_server):
    card = send(visit(image_server), "a tree", steps=2, seed=4, width=48, height=32)
    image = card.get_by_alt_text("a tree")
    assert image.evaluate("image => [image.naturalWidth, image.naturalHeight]") == [48, 32]
    (expected,) = image_server.predict(["a tree"], steps=2, seed=4, width=48, height=32)
    shown = tiny_diffusion.pixels(image.get_attribute("src").partition(",")[2])
    assert np.array_equal(shown, tiny_diffusion.pixels(expected["image"]))


def test_an_attached_image_reaches_the_model_and_stays_in_the_history(host, tmp_path):
    page, runtime = host(tiny_multimodal.seeing_model(tmp_path, "llava"))
    attach(page, "wrong.png", "image/png", tiny_media.picture(2))
    page.get_by_label("Remove wrong.png").click()
    attach(page, "<b>.png", "image/png", tiny_media.picture(1))
    text = send(page, "What is it?", temperature=0, max_tokens=6).locator(".text").text_content()
    url = f"data:image/png;base64,{tiny_media.encoded(tiny_media.picture(1))}"
    messages = tiny_multimodal.chat(url, "What is it?")
    assert text == runtime.predict([{"messages": messages, "temperature": 0, "max_tokens": 6}])[0]["text"]

    page.reload()
    expect(page.get_by_alt_text("<b>.png")).to_have_js_property("naturalWidth", 48)
    attach(page, "broken.png", "image/png", b"not an image")
    with page.expect_request("**/predict") as sent:
        assert send(page, "And this?").get_by_role("alert").text_content().startswith("The image")
    assert sent.value.post_data_json["instances"][0]["messages"][0] == messages[0]
    expect(page.get_by_label("Remove broken.png")).to_be_visible()


def test_an_image_is_classified(host, tmp_path):
    page, runtime = host(tiny_media.vit(tmp_path))
    expect(page.locator("#prompt")).to_be_hidden()
    attach(page, "a.png", "image/png", tiny_media.picture(1))
    (expected,) = runtime.predict([{"image": tiny_media.encoded(tiny_media.picture(1))}])
    assert shown_scores(send(page)) == as_shown(expected["scores"])


def test_a_recording_can_be_played_and_is_transcribed(host, tmp_path):
    page, runtime = host(tiny_media.whisper(tmp_path))
    recording = tiny_media.recording(tiny_media.sound(1), codec="pcm_s16le")
    instance = {"audio": tiny_media.encoded(recording), "language": "de", "max_tokens": 12}
    plain, timed = runtime.predict([instance, instance | {"timestamps": True}])
    attach(page, "a.wav", "audio/wav", recording)
    assert send(page, language="de", max_tokens=12).locator(".text").text_content() == plain["text"]
    expect(page.locator(".asked audio")).to_have_js_property("duration", 1)
    page.check("[name=timestamps]")
    attach(page, "a.wav", "audio/wav", recording)
    shown = send(page).locator(".segments span:not(.note)").all_text_contents()
    assert shown == [segment["text"].strip() for segment in timed["segments"]] != []


@pytest.mark.parametrize("prediction", [{"scores": MARKUP}, None])
def test_a_hooks_own_shape_shows_as_json(visit, text_server, prediction):
    page = visit(text_server)
    page.route("**/predict", lambda route: route.fulfill(json={"predictions": [prediction]}))
    assert json.loads(send(page, "Hello").locator(".text").text_content()) == prediction


def test_entities_are_marked_in_the_text(host, tmp_path):
    page, runtime = host(tiny_encoders.tagger(tmp_path))
    # The first takes two of JavaScript's string indexes, and one of the server's.
    text = "\U0001f333 The <b>fruit</b> is ripe in the summer"
    card, (expected,) = send(page, text), runtime.predict([{"prompt": text}])
    marks = card.locator("mark").evaluate_all(
        "marks => marks.map(mark => [mark.textContent, mark.dataset.label])"
    )
    assert marks == [[each["text"], each["label"]] for each in expected["entities"]] != []
    assert card.locator(".marked").text_content() == text


def test_an_answer_is_marked_in_its_passage(host, tmp_path):
    page, runtime = host(tiny_encoders.reader(tmp_path))
    passage = "\U0001f333 The fruit is ripe in the summer"
    card = send(page, "When?", context=passage)
    (expected,) = runtime.predict([{"question": "When?", "context": passage}])
    assert card.locator(".found, mark").all_text_contents() == [expected["answer"]] * 2
    assert card.locator(".marked").text_content() == passage


def test_embeddings_are_compared_with_the_first(host, tmp_path):
    page, runtime = host(tiny_encoders.embedder(tmp_path))
    texts = ["The fruit is ripe", "See you at noon", "The fruit is sour"]
    card = send(page, "\n\n".join(texts))
    first, *others = (each["embedding"] for each in runtime.predict([{"prompt": text} for text in texts]))
    assert shown_scores(card) == as_shown(dict(zip(texts[1:], np.dot(others, first), strict=True)))
    assert f"{len(first)} dimensions" in card.locator("footer").text_content()


def test_documents_are_ranked(host, tmp_path):
    page, runtime = host(tiny_classifiers.classifier(tmp_path, labels=("relevant",)))
    documents = ["See you at noon", "<b>Ripe</b>", "The fruit is sour"]
    card = send(page, "Which fruit?", documents="\n".join(documents))
    results = runtime.predict([{"query": "Which fruit?", "prompt": each} for each in documents])
    scores = {each: result["relevance_score"] for each, result in zip(documents, results, strict=True)}
    assert shown_scores(card) == as_shown(scores)


def test_an_entailment_model_takes_the_users_labels(host, tmp_path):
    page, runtime = host(tiny_classifiers.classifier(tmp_path, labels=("contradiction", "entailment")))
    page.check("[name=multi_label]")
    assert send(page, "Ripe").get_by_role("alert").text_content().endswith("only with “Labels”.")
    card = send(page, "The fruit is ripe", candidate_labels="food, travel,")
    instance = {"prompt": "The fruit is ripe", "candidate_labels": ["food", "travel"], "multi_label": True}
    assert shown_scores(card) == as_shown(runtime.predict([instance])[0]["scores"])
