"""The fake starts `marula serve` from what was uploaded, as Vertex AI would start the container."""

import contextlib
import re

import requests
from google.auth.credentials import AnonymousCredentials

from tests import tiny
from tests.fake_vertex import PROJECT, REGION
from tests.servers import free_port, serve


class Container:
    def __init__(self, gcs, model):
        spec, copy = model["containerSpec"], "gs://tenant/123/artifacts"
        for uri, stored in list(gcs.objects.items()):
            if uri.startswith(f"{model['artifactUri']}/"):
                gcs.put(uri.replace(model["artifactUri"], copy), stored.content)
        # Vertex AI's own account reads that copy alone.
        gcs.private |= gcs.buckets - {"tenant"}
        variables = {
            "AIP_MODE": "PREDICTION",
            "AIP_STORAGE_URI": copy,
            "AIP_HTTP_PORT": free_port(),
            "AIP_HEALTH_ROUTE": spec["healthRoute"],
            "AIP_PREDICT_ROUTE": spec["predictRoute"],
        }

        def expand(text):
            return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables[found[1]] if found[1] else "$", text)

        variables |= {each["name"]: expand(each["value"]) for each in spec["env"]}
        command, *arguments = map(expand, spec["args"])
        assert command == "serve"
        self._stack = contextlib.ExitStack()
        self._server = self._stack.enter_context(serve(*arguments, env=variables, wait=False))
        self._server.predict_route = spec["predictRoute"]
        probe = spec["startupProbe"]["httpGet"]["path"]
        self._server.wait_until(lambda: self._server.answers(probe), "its startup probe passed")

    def answer(self, body):
        reply = self._server.post(body, headers={"Content-Type": "application/json"})
        return reply.status_code, reply.content, reply.headers["Content-Type"]

    def stop(self):
        self._stack.close()


class PlainSession(requests.Session):
    """For a dedicated endpoint, the SDK ignores its own settings and always writes https://."""

    def request(self, method, url, **options):
        return super().request(method, url.replace("https://", "http://"), **options)


def test_the_endpoint_gives_the_models_answer(deploy, marula, vertex, gcs, tiny_llama, tiny_adapters):
    from google.cloud import aiplatform

    vertex.start = lambda model, deployment: Container(gcs, model)
    # An adapter alone is enough.
    ran = deploy(
        tiny_adapters["one"], "--adapter", f"two={tiny_adapters['two']}", "--device", "cpu", "--json"
    )
    name = ran.json["endpoint"]

    connection = {"project": PROJECT, "location": REGION, "credentials": AnonymousCredentials()}
    aiplatform.init(**connection, api_endpoint=vertex.url, api_transport="rest")
    endpoint = aiplatform.Endpoint(name, **connection)
    endpoint.authorized_session = PlainSession()
    prompt, greedy = "The marula tree", {"max_tokens": 12, "temperature": 0}
    instances = [prompt, {"prompt": prompt, "adapter": "two"}, {"prompt": prompt, "adapter": "base"}]
    expected = [
        tiny.reference_texts(tiny_llama, [prompt], 12, adapter)[0]
        for adapter in (tiny_adapters["one"], tiny_adapters["two"], None)
    ]
    assert len(set(expected)) == 3

    dedicated = endpoint.predict(instances, greedy)
    assert [each["text"] for each in dedicated.predictions] == expected
    assert dedicated.deployed_model_id == ran.json["deployment"]

    asking = ("predict", prompt, "--endpoint", name, "-p", "max_tokens=12", "-p", "temperature=0")
    assert marula(*asking).out == marula(*asking, "--stream").out == f"{expected[0]}\n"
    assert "HTTP 400: instances[0].adapter: unknown adapter" in marula(*asking, "--adapter", "three").err

    # On a shared endpoint, the SDK sends max_tokens as 12.0.
    vertex.endpoints["chat"]["dedicatedEndpointEnabled"] = False
    shared = aiplatform.Endpoint(name, **connection).predict(instances, greedy)
    assert [each["text"] for each in shared.predictions] == expected
    assert "only a dedicated endpoint can stream" in marula(*asking, "--stream").err
