"""What a deployment will be, as the API's resources. Nothing here reads a file or calls a service."""

import hashlib
import json
import re
import shlex
from dataclasses import dataclass, field

from packaging.version import Version

from ..errors import UsageError
from ..messages import Json
from ..storage.secrets import holds_secret
from .bundle import Bundle
from .client import REQUEST_SECONDS, EndpointName
from .image import DEFAULT_CUDA, minimum_driver, parse_image
from .machines import Machine
from .ownership import is_marula_deployment, labels_of, model_id_of, resource_id, staging_uri_of

PORT = 8080
PREDICT_ROUTE = "/predict"
HEALTH_ROUTE = "/health"
# The most that Vertex AI allows. A model that cannot load ends its container long before.
DEPLOYMENT_SECONDS = 7200
SHARED_MEMORY_MB = 1024
# Vertex AI wants the period below the timeout.
PROBE_PERIOD_SECONDS, PROBE_TIMEOUT_SECONDS = 9, 10
_METRICS = {
    "cpu": "aiplatform.googleapis.com/prediction/online/cpu/utilization",
    "cuda": "aiplatform.googleapis.com/prediction/online/accelerator/duty_cycle",
}


@dataclass(frozen=True)
class Plan:
    endpoint: EndpointName
    bundle: Bundle
    image: str
    machine: Machine
    # The version of CUDA that the image's torch was built for.
    cuda: str = DEFAULT_CUDA
    variables: dict[str, str] = field(default_factory=dict)
    min_replicas: int = 1
    max_replicas: int = 1
    target_utilization: int = 60
    canary: int | None = None
    service_account: str | None = None
    # Where to stage files. Without one, Marula uses a bucket of its own.
    given_bucket: str | None = None

    def __post_init__(self) -> None:
        parse_image(self.image, self.endpoint.region)
        if self.max_replicas < self.min_replicas:
            raise UsageError(
                f"--max-replicas {self.max_replicas} is below --min-replicas {self.min_replicas}"
            )
        if self.given_bucket and not re.fullmatch(r"gs://[a-z0-9][a-z0-9._-]+(/.*)?", self.given_bucket):
            raise UsageError(
                f"--bucket must look like gs://BUCKET or gs://BUCKET/FOLDER, not {self.given_bucket!r}"
            )
        if self.service_account and not re.fullmatch(r"\S+@\S+\.gserviceaccount\.com", self.service_account):
            raise UsageError(
                f"--service-account takes the account's email address, not {self.service_account!r}"
            )
        if holds_secret(json.dumps(self.bundle.test_instance).encode()):
            raise UsageError("--test-instance holds a secret, which anyone who can view the model could read")
        gpu = self.machine.gpu
        if gpu and Version(self.cuda) < Version(gpu.oldest_cuda):
            raise UsageError(
                f"the {gpu.name} needs CUDA {gpu.oldest_cuda} or newer, and the image has {self.cuda}; "
                "build it without --torch-index, or choose another --gpu"
            )
        root = self.variables.get("MARULA_ADAPTER_ROOT", "")
        if root.startswith("gs://") and not self.service_account:
            raise UsageError(
                f"the container has to read {root}, which Vertex AI's own account cannot. "
                "Add --service-account with an account that can"
            )

    @property
    def bucket(self) -> str:
        project = re.sub(r"[.:]", "-", self.endpoint.project)
        return (self.given_bucket or f"gs://{project}-marula-{self.endpoint.region}").rstrip("/")

    @property
    def staging_uri(self) -> str | None:
        """Named by the base's content, so that versions never mix, and adapters of one base share it."""
        if not self.bundle.parts:
            return None
        return staging_uri_of(self.bucket, self.endpoint, self.bundle.base_fingerprint)

    @property
    def environment(self) -> dict[str, str]:
        # Naming the device turns a GPU that torch cannot use into an error, not into a slow server.
        variables = self.bundle.variables | self.variables | {"MARULA_DEVICE": self.machine.device}
        variables["MARULA_TEST_INSTANCE"] = json.dumps(self.bundle.test_instance)
        # Vertex AI expands $(NAME), and reads $$ as a plain $.
        return {name: value.replace("$", "$$") for name, value in sorted(variables.items())}

    @property
    def endpoint_resource(self) -> Json:
        return {
            "displayName": self.endpoint.id,
            "labels": labels_of(self.endpoint),
            "dedicatedEndpointEnabled": True,
            "clientConnectionConfig": {"inferenceTimeout": f"{REQUEST_SECONDS}s"},
        }

    @property
    def model_resource(self) -> Json:
        probe = {
            "httpGet": {"path": HEALTH_ROUTE, "port": PORT},
            "periodSeconds": PROBE_PERIOD_SECONDS,
            "timeoutSeconds": PROBE_TIMEOUT_SECONDS,
        }
        return {
            "displayName": self.endpoint.id,
            "labels": labels_of(self.endpoint) | ({"marula-staged": "true"} if self.staging_uri else {}),
            **({"artifactUri": self.staging_uri} if self.staging_uri else {}),
            "containerSpec": {
                "imageUri": self.image,
                "args": ["serve", *self.bundle.arguments],
                "env": [{"name": name, "value": value} for name, value in self.environment.items()],
                "ports": [{"containerPort": PORT}],
                "predictRoute": PREDICT_ROUTE,
                "healthRoute": HEALTH_ROUTE,
                "deploymentTimeout": f"{DEPLOYMENT_SECONDS}s",
                "sharedMemorySizeMb": SHARED_MEMORY_MB,
                "startupProbe": probe | {"failureThreshold": DEPLOYMENT_SECONDS // PROBE_PERIOD_SECONDS},
                "healthProbe": probe | {"failureThreshold": 3},
            },
        }

    @property
    def model_id(self) -> str:
        """Equal for two runs exactly when their containers would be."""
        described = json.dumps([self.model_resource, self.bundle.base_fingerprint], sort_keys=True)
        return model_id_of(hashlib.sha256(described.encode()).hexdigest())

    @property
    def model_name(self) -> str:
        return f"{self.endpoint.location}/models/{self.model_id}"

    @property
    def machine_spec(self) -> Json:
        driver = {"minGpuDriverVersion": minimum_driver(self.cuda)} if self.machine.gpu else {}
        return self.machine.resource | driver

    @property
    def deployment_resource(self) -> Json:
        # With a GPU, Vertex AI watches both it and the CPU.
        metrics = dict.fromkeys([_METRICS["cpu"], _METRICS[self.machine.device]])
        return {
            "model": self.model_name,
            "displayName": self.model_id,
            "serviceAccount": self.service_account or "",
            "enableContainerLogging": True,
            "dedicatedResources": {
                "machineSpec": self.machine_spec,
                "minReplicaCount": self.min_replicas,
                "maxReplicaCount": self.max_replicas,
                "autoscalingMetricSpecs": [
                    {"metricName": metric, "target": self.target_utilization} for metric in metrics
                ],
            },
        }

    def is_served_by(self, deployment: Json) -> bool:
        """Whether a deployment matches in all that cannot be changed in place."""
        machine = deployment.get("dedicatedResources", {}).get("machineSpec", {})
        return (
            is_marula_deployment(deployment)
            and resource_id(deployment["model"]) == self.model_id
            and deployment.get("serviceAccount", "") == (self.service_account or "")
            and self.machine_spec.items() <= machine.items()
        )

    def is_scaled_like(self, deployment: Json) -> bool:
        resources = deployment["dedicatedResources"]
        targets = {each["target"] for each in resources.get("autoscalingMetricSpecs", ())}
        replicas = (resources["minReplicaCount"], resources["maxReplicaCount"])
        return replicas == (self.min_replicas, self.max_replicas) and targets == {self.target_utilization}

    @property
    def logs_command(self) -> str:
        query = (
            'resource.type="aiplatform.googleapis.com/Endpoint" AND '
            f'resource.labels.endpoint_id="{self.endpoint.id}"'
        )
        return shlex.join(
            ["gcloud", "logging", "read", query, f"--project={self.endpoint.project}", "--limit=50"]
        )


def default_endpoint_id(origins: list[str]) -> str:
    """A name from the first origin, with a hash of all, so that two folders called `final` never meet."""
    words = re.findall(r"[a-z0-9]+", origins[0].rstrip("/").rpartition("/")[2].lower().removesuffix(".mar"))
    name = "-".join(words if words and words[0][0].isalpha() else ["model", *words])
    digest = hashlib.sha256(json.dumps(origins).encode()).hexdigest()
    return f"{name[:40].rstrip('-')}-{digest[:6]}"
