"""What a user does in the playground, for its tests."""

import json
import os
import shlex
import subprocess

from playwright.sync_api import expect

from marula.runtime import Runtime
from marula.settings import Settings
from marula.worker.frames import WorkerRequest
from marula.worker.service import Service


def answer_with(page, model, **settings):
    """From now on, the page's requests go to a `Service` in this process."""
    runtime = Runtime(Settings(model=str(model), precision="float32", **settings), owns_process=False)
    service = Service(runtime)

    def relay(route):
        name = "/" + route.request.url.rpartition("/")[2]
        chunks = service.take(WorkerRequest("only", name, route.request.post_data_buffer or b""))
        while service.busy:
            chunks += service.step()
        body = b"".join(chunk.data for chunk in chunks)
        route.fulfill(status=chunks[0].status, content_type=chunks[0].content_type, body=body)

    page.route("**/{info,predict}", relay)
    return runtime


def send(page, prompt=None, **settings):
    """Returns the first of the finished answers' cards."""
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))
    card = page.locator(".answer").nth(page.locator(".answer").count())
    if prompt is None:
        page.click("#send")
    else:
        page.fill("#prompt", prompt)
        page.press("#prompt", "Enter")
    expect(card).to_have_attribute("aria-busy", "false")
    expect(page.locator("#send")).to_be_enabled()
    return card


def sent_messages(page):
    """Those of the last request, as (role, content)."""
    (instance,) = json.loads(shlex.split(page.locator("#curl").text_content())[-1])["instances"]
    return [(message["role"], message["content"]) for message in instance["messages"]]


def run_copied_command(page, **env):
    page.locator("#last").evaluate("fold => fold.open = true")
    page.click("#copy")
    command = page.evaluate("navigator.clipboard.readText()")
    env = os.environ | {"no_proxy": "*"} | env
    return subprocess.run(["bash"], input=command, env=env, capture_output=True, text=True, check=True).stdout


def visible_settings(page):
    return [field.get_attribute("name") for field in page.locator("[name]:visible").all()]


def attach(page, name, mime_type, data):
    with page.expect_file_chooser() as asked:
        page.click("#attach")
    asked.value.set_files({"name": name, "mimeType": mime_type, "buffer": data})
    expect(page.get_by_label(f"Remove {name}")).to_be_visible()


def shown_scores(card):
    """The name and the score beside each bar, from the top."""
    names, scores = (card.locator(f".scores {tag}").all_text_contents() for tag in ("span", "output"))
    return list(zip(names, map(float, scores), strict=True))


def as_shown(scores):
    """What `shown_scores` should give for a mapping of names to scores."""
    return [(name, round(scores[name], 3)) for name in sorted(scores, key=scores.get, reverse=True)]
