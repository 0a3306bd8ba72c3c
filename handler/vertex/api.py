"""The calls that Marula makes with the Vertex AI SDK. Resources go in and come out as the REST API's JSON."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import requests
from google.api_core import exceptions, retry
from google.auth.transport.requests import AuthorizedSession
from google.protobuf.json_format import MessageToDict
from rich.console import Console
from rich.text import Text

from ..errors import MarulaError, import_extra
from ..messages import Json
from .client import EndpointName, api_url, credentials_for, explained_failures

CALL_SECONDS = 120
# Vertex AI ends a deployment after two hours.
WAIT_SECONDS = 3 * 3600
LONGEST_POLL_SECONDS = 15

# Only this version of the API can ask for a GPU driver.
_VERSION = "v1beta1"
_PASSING = (exceptions.ServerError, exceptions.TooManyRequests, requests.ConnectionError, requests.Timeout)
_RETRY = retry.Retry(retry.if_exception_type(*_PASSING), timeout=CALL_SECONDS)
# For the calls that are safe to repeat.
_REPEATED = {"timeout": CALL_SECONDS, "retry": _RETRY}


class VertexError(MarulaError):
    status = 502


class Rejected(VertexError):
    """Google Cloud refused the call or gave it up. After any other error, the work may go on."""


@contextmanager
def calling(step: str) -> Iterator[None]:
    """Turn what Google's clients raise into one line that names the step."""
    try:
        with explained_failures():
            yield
    except exceptions.GoogleAPICallError as error:
        # Over REST, the message starts with the request's method and URL.
        message = str(error.message)
        cause = message.partition(": ")[2] if message.partition(" ")[2].startswith("http") else message
        kind = Rejected if isinstance(error, exceptions.ClientError) else VertexError
        raise kind(f"{step} failed: {' '.join(cause.split())}") from error
    except exceptions.RetryError as error:
        raise VertexError(f"{step} failed: Google Cloud did not answer; check the network") from error


class Vertex:
    """One endpoint, and the models and batch prediction jobs of its region."""

    def __init__(self, name: EndpointName, console: Console) -> None:
        self._sdk = import_extra(
            f"google.cloud.aiplatform_{_VERSION}", "google-cloud-aiplatform", "Vertex AI"
        )
        self.name = name
        self._console = console
        self._url = api_url(name.region)
        with explained_failures():
            credentials = credentials_for(self._url)
        self._session = AuthorizedSession(credentials)
        connection = {
            "credentials": credentials,
            "transport": "rest",
            "client_options": {"api_endpoint": self._url},
        }
        self._endpoints = self._sdk.EndpointServiceClient(**connection)
        self._models = self._sdk.ModelServiceClient(**connection)
        self._jobs = self._sdk.JobServiceClient(**connection)

    def endpoint(self) -> Json | None:
        with calling(f"Reading {self.name}"):
            try:
                return _to_json(self._endpoints.get_endpoint(name=str(self.name), **_REPEATED))
            except exceptions.NotFound:
                return None

    def traffic(self) -> dict[str, int]:
        return dict((self.endpoint() or {}).get("trafficSplit", {}))

    def deployments(self) -> list[Json]:
        return list((self.endpoint() or {}).get("deployedModels", []))

    def models(self, labels: dict[str, str]) -> list[Json]:
        """The models that carry all of these labels."""
        wanted = " AND ".join(f'labels.{key}="{value}"' for key, value in labels.items())
        with calling("Listing the models"):
            pages = self._models.list_models({"parent": self.name.location, "filter": wanted}, **_REPEATED)
            return [_to_json(model) for model in pages]

    def wait_until_idle(self) -> None:
        """Let the operations of an earlier run end, so that its deployment is not made twice."""
        token = None
        with calling("Listing the endpoint's operations"):
            while token != "":
                page = self._get(f"{self.name}/operations", pageToken=token)
                for operation in page.get("operations", ()):
                    self._finish("Waiting for an earlier operation", operation)
                token = page.get("nextPageToken", "")

    def create_endpoint(self, endpoint: Json) -> None:
        request = {
            "parent": self.name.location,
            "endpoint_id": self.name.id,
            "endpoint": self._from_json("Endpoint", endpoint),
        }
        self._run("Creating the endpoint", self._endpoints, "create_endpoint", request)

    def upload_model(self, model_id: str, model: Json) -> None:
        request = {
            "parent": self.name.location,
            "model_id": model_id,
            "model": self._from_json("Model", model),
        }
        self._run("Uploading the model", self._models, "upload_model", request)

    def deploy(self, deployment: Json, traffic: dict[str, int]) -> str:
        """The new deployment's id. In `traffic`, "0" stands for it; an empty one leaves the split alone."""
        request = {
            "endpoint": str(self.name),
            "deployed_model": self._from_json("DeployedModel", deployment),
            "traffic_split": traffic,
        }
        done = self._run("Deploying the model", self._endpoints, "deploy_model", request)
        return str(done["response"]["deployedModel"]["id"])

    def rescale(self, deployment: Json) -> None:
        fields = ("min_replica_count", "max_replica_count", "autoscaling_metric_specs")
        request = {
            "endpoint": str(self.name),
            "deployed_model": self._from_json("DeployedModel", deployment),
            "update_mask": {"paths": [f"dedicated_resources.{field}" for field in fields]},
        }
        self._run("Changing the replicas", self._endpoints, "mutate_deployed_model", request)

    def set_traffic(self, traffic: dict[str, int]) -> None:
        request = {
            "endpoint": {"name": str(self.name), "traffic_split": traffic},
            "update_mask": {"paths": ["traffic_split"]},
        }
        with calling("Moving the traffic"):
            self._endpoints.update_endpoint(request, **_REPEATED)

    def undeploy(self, deployment_id: str) -> None:
        """Only a deployment without traffic can go."""
        request = {"endpoint": str(self.name), "deployed_model_id": deployment_id}
        self._run(f"Removing deployment {deployment_id}", self._endpoints, "undeploy_model", request)

    def delete_model(self, name: str) -> None:
        self._run(f"Deleting {name}", self._models, "delete_model", {"name": name})

    def delete_endpoint(self) -> None:
        self._run("Deleting the endpoint", self._endpoints, "delete_endpoint", {"name": str(self.name)})

    def jobs(self, display_name: str) -> list[Json]:
        request = {"parent": self.name.location, "filter": f'display_name="{display_name}"'}
        with calling("Listing the jobs"):
            return [_to_json(job) for job in self._jobs.list_batch_prediction_jobs(request, **_REPEATED)]

    def job(self, name: str) -> Json:
        with calling(f"Reading {name}"):
            return _to_json(self._jobs.get_batch_prediction_job(name=name, **_REPEATED))

    def create_job(self, job: Json) -> Json:
        request = {
            "parent": self.name.location,
            "batch_prediction_job": self._from_json("BatchPredictionJob", job),
        }
        with calling("Creating the job"):
            return _to_json(self._jobs.create_batch_prediction_job(request, timeout=CALL_SECONDS))

    def delete_job(self, name: str) -> None:
        self._run(f"Deleting {name}", self._jobs, "delete_batch_prediction_job", {"name": name})

    def _from_json(self, kind: str, resource: Json) -> Any:
        return getattr(self._sdk, kind).from_json(json.dumps(resource))

    def _run(self, step: str, client: Any, method: str, request: Json) -> Json:
        with calling(step):
            started = getattr(client, method)(request, timeout=CALL_SECONDS).operation
            self._console.print(f"{step}...")
            done = self._finish(step, MessageToDict(started))
            if "error" in done:
                raise exceptions.ClientError(done["error"].get("message", "no cause was given"))
            return done

    def _finish(self, step: str, operation: Json) -> Json:
        """Poll until the operation ends. The SDK's own wait shows nothing, and stops after 15 minutes."""
        started, stage = time.monotonic(), None
        with self._console.status(Text(step)) as status:
            while not operation.get("done"):
                waited = time.monotonic() - started
                if waited > WAIT_SECONDS:
                    raise VertexError(f"{step} has not ended after {WAIT_SECONDS // 3600} hours")
                status.update(Text(f"{step}: {int(waited) // 60} min {int(waited) % 60} s"))
                time.sleep(min(waited / 4, LONGEST_POLL_SECONDS) + 0.02)
                operation = self._get(operation["name"])
                if (current := operation.get("metadata", {}).get("deploymentStage")) not in (None, stage):
                    stage = current
                    self._console.print(f"  {stage}".replace("_", " ").lower())
        return operation

    def _get(self, name: str, **query: str | None) -> Json:
        """Reads operations by the documented route. The SDK would use one under /ui, which is not."""

        def attempt() -> Json:
            reply = self._session.get(f"{self._url}/{_VERSION}/{name}", params=query, timeout=CALL_SECONDS)
            if not reply.ok:
                raise exceptions.from_http_response(reply)
            return dict(reply.json())

        return dict(_RETRY(attempt)())


def _to_json(resource: Any) -> Json:
    return dict(json.loads(type(resource).to_json(resource, use_integers_for_enums=False)))
