"""A loopback Vertex AI and Artifact Registry, which keep the rules that their references state."""

import hashlib
import itertools
import json
import random
import re
from urllib.parse import unquote

from tests.loopback import Exchange, Loopback

Exchange.do_PATCH = Exchange.serve

PROJECT, REGION = "demo-project", "us-central1"
# Replies name a project by its number, whatever the request called it.
LOCATION = f"projects/123456/locations/{REGION}"
TYPES = "type.googleapis.com/google.cloud.aiplatform.v1beta1."
REPOSITORY = f"{REGION}-docker.pkg.dev/{PROJECT}/marula/marula"


class Refused(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class Replica:
    """Stands for a running container. Tests replace `FakeVertex.start` to run a real one."""

    def __init__(self, status=200, reply=None):
        self.status, self.reply = status, reply or {"predictions": [{"text": "Hi"}]}

    def answer(self, body):
        return self.status, json.dumps(self.reply).encode(), "application/json"

    def stop(self):
        pass


class FakeVertex(Loopback):
    def __init__(self):
        self.endpoints, self.models, self.replicas, self.operations, self.registry = {}, {}, {}, {}, {}
        # The name of each call that changes something, and the split after each change of traffic.
        self.changes, self.splits = [], []
        # Batch prediction jobs, and what does a job's work and returns the fields that it ends with.
        self.jobs, self.run_job = {}, None
        # For a method's name, what its next call is refused with.
        self.faults = {}
        self.start = lambda model, deployment: Replica()
        self._ids, self._chance = itertools.count(1001), random.Random(0)

    def redirect(self, patch):
        patch.setenv("MARULA_VERTEX_API", self.url)

    def stop(self):
        super().stop()
        for replica in self.replicas.values():
            replica.stop()

    def answer(self, exchange):
        try:
            _require("Authorization" not in exchange.headers, "A token was sent over plain HTTP.")
            reply = self._route(exchange.command, unquote(exchange.route), exchange.query, exchange.body)
        except Refused as refusal:
            reply = refusal.status, {"error": {"code": refusal.status, "message": refusal.message}}
        exchange.reply(*reply)

    def push_image(self, tag, device="cuda", architecture="amd64", index=False, cuda=None):
        """Returns the image's digest, which is new each time."""

        def put(kind, document):
            digest = "sha256:" + hashlib.sha256(json.dumps(document).encode()).hexdigest()
            self.registry[f"{kind}/{digest}"] = (document, digest)
            return digest

        labels = {"marula.device": device} | ({"marula.cuda": cuda} if cuda else {}) if device else None
        config = {"architecture": architecture, "config": {"Labels": labels}, "created": next(self._ids)}
        digest = put("manifests", {"config": {"digest": put("blobs", config)}})
        if index:
            entry = {"digest": digest, "platform": {"architecture": architecture}}
            digest = put("manifests", {"manifests": [entry, {"platform": {"architecture": "unknown"}}]})
        self.registry[f"manifests/{tag}"] = self.registry[f"manifests/{digest}"]
        return digest

    def add_foreign(self, endpoint_id, dedicated=True, model="theirs"):
        """Deploy as someone else would, with all the traffic. Returns the deployment's id."""
        if endpoint_id not in self.endpoints:
            self._add_endpoint(endpoint_id, {"displayName": "Theirs", "dedicatedEndpointEnabled": dedicated})
        self.models.setdefault(model, {"name": f"{LOCATION}/models/{model}", "containerSpec": {}})
        deployment = {"model": f"{LOCATION}/models/{model}", "displayName": "by hand"}
        return self._add_deployment(self.endpoints[endpoint_id], deployment, {"0": 100})["id"]

    def _route(self, verb, path, query, body):
        if image := re.fullmatch(f"/v2/{PROJECT}/marula/marula/(.+)", path):
            document, digest = _found(self.registry, image[1])
            return 200, document, {"Docker-Content-Digest": digest}
        rest = re.fullmatch(f"/v1(?:beta1)?/projects/(?:{PROJECT}|123456)/locations/{REGION}/(.+)", path)
        if not rest:
            raise Refused(403, f"Permission denied on resource {path}.")
        _require(b"minGpuDriverVersion" not in body or "/v1beta1/" in path, "Unknown field.")
        routes = {
            r"GET .*operations/(\d+)": self.get_operation,
            r"GET endpoints/([^/:]+)/operations": self.list_operations,
            r"GET endpoints/([^/:]+)": self.get_endpoint,
            r"GET models": self.list_models,
            r"POST endpoints/([^/:]+):(predict|rawPredict|streamRawPredict)": self.predict,
            r"POST endpoints": self.create_endpoint,
            r"PATCH endpoints/([^/:]+)": self.update_endpoint,
            r"DELETE endpoints/([^/:]+)": self.delete_endpoint,
            r"POST endpoints/([^/:]+):deployModel": self.deploy_model,
            r"POST endpoints/([^/:]+):mutateDeployedModel": self.mutate_deployed_model,
            r"POST endpoints/([^/:]+):undeployModel": self.undeploy_model,
            r"POST models:upload": self.upload_model,
            r"DELETE models/([^/:]+)": self.delete_model,
            r"GET batchPredictionJobs": self.list_jobs,
            r"GET batchPredictionJobs/(\d+)": self.get_job,
            r"POST batchPredictionJobs": self.create_job,
            r"DELETE batchPredictionJobs/(\d+)": self.delete_job,
        }
        for pattern, method in routes.items():
            if match := re.fullmatch(pattern, f"{verb} {rest[1]}"):
                if fault := self.faults.pop(method.__name__, None):
                    raise fault
                if method == self.predict:
                    return method(body, *match.groups())
                if verb != "GET":
                    self.changes.append(method.__name__)
                return 200, method(query, json.loads(body or "{}"), *match.groups())
        raise Refused(404, f"No route for {verb} {path}.")

    def get_operation(self, query, body, operation_id):
        """The work is done at the second poll."""
        entry = self.operations[operation_id]
        operation = entry["operation"]
        entry["polls"] += 1
        if entry["polls"] == 2:
            try:
                operation["response"] = entry["work"]()
            except Refused as refusal:
                operation["error"] = {"code": 9, "message": refusal.message}
            operation["done"] = True
        return operation

    def list_operations(self, query, body, endpoint_id):
        operations = [entry["operation"] for entry in self.operations.values()]
        return _page("operations", [op for op in operations if f"/{endpoint_id}/" in op["name"]], query)

    def get_endpoint(self, query, body, endpoint_id):
        return _found(self.endpoints, endpoint_id)

    def list_models(self, query, body):
        labels = dict(re.findall(r'labels\.([\w-]+)="([^"]*)"', query["filter"]))
        models = [
            model | {"deployedModels": self._users_of(model_id)}
            for model_id, model in self.models.items()
            if labels.items() <= model.get("labels", {}).items()
        ]
        return _page("models", models, query)

    def predict(self, body, endpoint_id, method):
        split = _found(self.endpoints, endpoint_id)["trafficSplit"]
        if not split:
            raise Refused(400, "The endpoint has no traffic split.")
        (deployment,) = self._chance.choices(list(split), list(split.values()))
        status, reply, content_type = self.replicas[deployment].answer(body)
        if method != "predict":
            return status, reply, {"X-Vertex-AI-Deployed-Model-Id": deployment, "Content-Type": content_type}
        return status, json.loads(reply) | {"deployedModelId": deployment}

    def create_endpoint(self, query, body):
        endpoint_id = query["endpointId"]
        _require(endpoint_id not in self.endpoints, "The endpoint already exists.", 409)
        work = lambda: {"@type": TYPES + "Endpoint"} | self._add_endpoint(endpoint_id, body)  # noqa: E731
        return self._operation(f"endpoints/{endpoint_id}", work)

    def update_endpoint(self, query, body, endpoint_id):
        _require(query["updateMask"] == "trafficSplit", "Only the traffic split may change.")
        self._set_split(self.endpoints[endpoint_id], body.get("trafficSplit", {}))
        return self.endpoints[endpoint_id]

    def delete_endpoint(self, query, body, endpoint_id):
        _require(not self.endpoints[endpoint_id]["deployedModels"], "The endpoint has deployed models.")
        return self._deletion(self.endpoints, endpoint_id)

    def deploy_model(self, query, body, endpoint_id):
        endpoint, deployment = _found(self.endpoints, endpoint_id), body["deployedModel"]
        _require(deployment["dedicatedResources"]["minReplicaCount"] >= 1, "Too few replicas.")

        def work():
            added = self._add_deployment(endpoint, deployment, body.get("trafficSplit"))
            return {"@type": TYPES + "DeployModelResponse", "deployedModel": added}

        stage = {"@type": TYPES + "DeployModelOperationMetadata", "deploymentStage": "STARTING_MODEL_SERVER"}
        return self._operation(f"endpoints/{endpoint_id}", work, metadata=stage)

    def mutate_deployed_model(self, query, body, endpoint_id):
        wanted = body["deployedModel"]
        (deployment,) = [
            each for each in self.endpoints[endpoint_id]["deployedModels"] if each["id"] == wanted["id"]
        ]
        for path in body["updateMask"].split(","):
            name = path.removeprefix("dedicatedResources.")
            _require(name in ("minReplicaCount", "maxReplicaCount", "autoscalingMetricSpecs"), "Immutable.")
            deployment["dedicatedResources"][name] = wanted["dedicatedResources"].get(name)
        return self._operation(
            f"endpoints/{endpoint_id}", lambda: {"@type": TYPES + "MutateDeployedModelResponse"}
        )

    def undeploy_model(self, query, body, endpoint_id):
        endpoint, leaving = self.endpoints[endpoint_id], body["deployedModelId"]
        _require(not endpoint["trafficSplit"].get(leaving), "The deployed model still has traffic.")

        def work():
            endpoint["deployedModels"] = [
                each for each in endpoint["deployedModels"] if each["id"] != leaving
            ]
            endpoint["trafficSplit"].pop(leaving, None)
            self.replicas.pop(leaving).stop()
            return {"@type": TYPES + "UndeployModelResponse"}

        return self._operation(f"endpoints/{endpoint_id}", work)

    def upload_model(self, query, body):
        model_id, model = body["modelId"], body["model"]
        container = model["containerSpec"]
        _require(model_id not in self.models, "The model already exists.", 409)
        _require(re.fullmatch(r"[a-z_][a-z0-9_-]{0,62}", model_id), "Bad model id.")
        _require(not any(each["name"].startswith("AIP_") for each in container.get("env", ())), "Reserved.")
        _require(int(container["deploymentTimeout"].removesuffix("s")) <= 7200, "The timeout is too long.")
        for text in itertools.chain(*model["labels"].items()):
            _require(re.fullmatch(r"[a-z0-9_-]{1,64}", text), f"Bad label {text}.")

        def work():
            self.models[model_id] = model | {"name": f"{LOCATION}/models/{model_id}"}
            return {"@type": TYPES + "UploadModelResponse", "model": f"{LOCATION}/models/{model_id}"}

        return self._operation(f"models/{model_id}", work)

    def delete_model(self, query, body, model_id):
        _require(not self._users_of(model_id), "The model is deployed.")
        return self._deletion(self.models, model_id)

    def list_jobs(self, query, body):
        jobs = [
            job for job in self.jobs.values() if query["filter"] == f'display_name="{job["displayName"]}"'
        ]
        return _page("batchPredictionJobs", jobs, query)

    def create_job(self, query, body):
        _found(self.models, body["model"].rpartition("/")[2])
        job_id = str(next(self._ids))
        self.jobs[job_id] = body | {
            "name": f"{LOCATION}/batchPredictionJobs/{job_id}",
            "state": "JOB_STATE_PENDING",
        }
        return self.jobs[job_id]

    def get_job(self, query, body, job_id):
        """The work is done at the second poll."""
        job = _found(self.jobs, job_id)
        if job["state"] == "JOB_STATE_RUNNING":
            job |= self.run_job(job)
        elif job["state"] == "JOB_STATE_PENDING":
            job["state"] = "JOB_STATE_RUNNING"
        return job

    def delete_job(self, query, body, job_id):
        _require(
            self.jobs[job_id]["state"] not in ("JOB_STATE_PENDING", "JOB_STATE_RUNNING"), "It still runs."
        )
        return self._deletion(self.jobs, job_id)

    def _users_of(self, model_id):
        return [
            {"endpoint": endpoint["name"], "deployedModelId": each["id"]}
            for endpoint in self.endpoints.values()
            for each in endpoint["deployedModels"]
            if each["model"].endswith(f"/{model_id}")
        ]

    def _add_endpoint(self, endpoint_id, endpoint):
        dedicated = endpoint.get("dedicatedEndpointEnabled")
        self.endpoints[endpoint_id] = endpoint | {
            "name": f"{LOCATION}/endpoints/{endpoint_id}",
            "createTime": "2026-01-01T00:00:00Z",
            "dedicatedEndpointDns": self.url.removeprefix("http://") if dedicated else "",
            "deployedModels": [],
            "trafficSplit": {},
        }
        return self.endpoints[endpoint_id]

    def _add_deployment(self, endpoint, deployment, split):
        model = _found(self.models, deployment["model"].rpartition("/")[2])
        deployment = deployment | {"id": str(next(self._ids)), "model": model["name"]}
        self.replicas[deployment["id"]] = self.start(model, deployment)
        endpoint["deployedModels"].append(deployment)
        if split:
            self._set_split(endpoint, {deployment["id"] if key == "0" else key: split[key] for key in split})
        return deployment

    def _set_split(self, endpoint, split):
        _require(not split or sum(split.values()) == 100, "The traffic split must add up to 100.")
        _require(set(split) <= {each["id"] for each in endpoint["deployedModels"]}, "Unknown deployed model.")
        endpoint["trafficSplit"] = dict(split)
        self.splits.append(dict(split))

    def _operation(self, resource, work, **fields):
        operation_id = str(next(self._ids))
        operation = {
            "name": "/".join(filter(None, [LOCATION, resource, "operations", operation_id]))
        } | fields
        self.operations[operation_id] = {"operation": operation, "work": work, "polls": 0}
        return operation

    def _deletion(self, resources, resource_id):
        def work():
            del resources[resource_id]
            return {"@type": "type.googleapis.com/google.protobuf.Empty"}

        return self._operation("", work)


def _require(condition, message, status=400):
    if not condition:
        raise Refused(status, message)


def _found(resources, key):
    _require(key in resources, f"{key} was not found.", 404)
    return resources[key]


def _page(field, items, query):
    """One item a page, so that a caller who ignores paging fails."""
    start = int(query.get("pageToken") or 0)
    return {field: items[start : start + 1], "nextPageToken": str(start + 1) if items[start + 1 :] else ""}
