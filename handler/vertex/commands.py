"""A plan in words, and as the shell commands that would do the same on a new endpoint."""

import json
import shlex

from ..messages import Json
from ..storage import FolderSource, Source
from ..storage.gcs import GcsSource
from ..storage.progress import abridge, format_size
from .client import api_url
from .machines import memory_needed
from .plan import DEPLOYMENT_SECONDS, HEALTH_ROUTE, PORT, PREDICT_ROUTE, SHARED_MEMORY_MB, Plan
from .staging import object_uri

_AUTHORIZED = (
    '-H "Authorization: Bearer $(gcloud auth print-access-token)" -H "Content-Type: application/json"'
)


def summary(plan: Plan) -> dict[str, str]:
    bundle, machine = plan.bundle, plan.machine
    staged = ", ".join(f"{source.uri} ({format_size(source.size)})" for source in bundle.parts.values())
    left_out = [name for source in bundle.parts.values() for name in source.skipped]
    return {
        "Endpoint": str(plan.endpoint),
        "Model": f"{bundle.facts.architecture}, {bundle.facts.parameters:,} parameters, {bundle.task}",
        "Files": f"{staged}, staged in {plan.staging_uri}"
        if staged
        else "from the Hub, at their present commit",
        **({"Left out": json.dumps(abridge(left_out, 10), ensure_ascii=False)[1:-1]} if left_out else {}),
        "Image": plan.image,
        "Machine": str(machine),
        "Memory": f"about {format_size(memory_needed(bundle, machine))} of {format_size(machine.memory)}",
        "Replicas": f"{plan.min_replicas} to {plan.max_replicas}, scaled at {plan.target_utilization}% use",
        "Traffic": f"{plan.canary}%, as a canary" if plan.canary else "all",
    }


def curl_command(url: str, body: object) -> str:
    return f"curl {_AUTHORIZED} -d {shlex.quote(json.dumps(body))} {shlex.quote(url)}"


def equal_commands(plan: Plan) -> list[str]:
    endpoint = plan.endpoint
    deploying = ["gcloud", "beta", "ai", "endpoints", "deploy-model", endpoint.id]
    return [
        "# gcloud cannot make a dedicated endpoint.",
        curl_command(
            f"{api_url(endpoint.region)}/v1/{endpoint.location}/endpoints?endpointId={endpoint.id}",
            plan.endpoint_resource,
        ),
        *_model_commands(plan, needs_bucket=bool(plan.staging_uri)),
        *(
            ["# Replace EARLIER with the id of the deployment that has the traffic now."]
            if plan.canary
            else []
        ),
        _wrapped(deploying, [*_where(plan), *_deploy_flags(plan)]),
    ]


def job_commands(plan: Plan, job: Json) -> list[str]:
    (rows,) = job["inputConfig"]["gcsSource"]["uris"]
    return [
        *_model_commands(plan, needs_bucket=True),
        f'# Each line of this file is an instance, with a "{job["instanceConfig"]["keyField"]}" of its own.',
        shlex.join(["gcloud", "storage", "cp", rows.rpartition("/")[2], rows]),
        curl_command(
            f"{api_url(plan.endpoint.region)}/v1beta1/{plan.endpoint.location}/batchPredictionJobs", job
        ),
    ]


def _where(plan: Plan) -> list[str]:
    return [f"--project={plan.endpoint.project}", f"--region={plan.endpoint.region}"]


def _model_commands(plan: Plan, needs_bucket: bool) -> list[str]:
    lines = []
    if needs_bucket and not plan.given_bucket:
        private = ["--uniform-bucket-level-access", "--public-access-prevention"]
        place = [f"--project={plan.endpoint.project}", f"--location={plan.endpoint.region}"]
        lines.append(shlex.join(["gcloud", "storage", "buckets", "create", plan.bucket, *place, *private]))
    for folder, source in plan.bundle.parts.items():
        lines += _staging(source, f"{plan.staging_uri}/{folder}")
    lines.append("# gcloud cannot set HTTP probes, so Vertex AI's default checks of the same route apply.")
    return [*lines, _wrapped(["gcloud", "ai", "models", "upload"], [*_where(plan), *_model_flags(plan)])]


def _staging(source: Source, uri: str) -> list[str]:
    lines = []
    if isinstance(source, GcsSource):
        origins = {name: f"{object_uri(source, name)}#{source.generations[name]}" for name in source.files}
    elif isinstance(source, FolderSource):
        origins = {name: str(source.root.absolute() / name) for name in source.files}
    else:
        folder = source.pinned_uri.replace("/", "--")
        lines.append(shlex.join(["marula", "fetch", source.pinned_uri, folder]))
        origins = {name: f"{folder}/{name}" for name in source.files}
    by_folder: dict[str, list[str]] = {}
    for name, origin in origins.items():
        by_folder.setdefault(f"{uri}/{name}".rpartition("/")[0], []).append(origin)
    return lines + [
        _wrapped(["gcloud", "storage", "cp"], [*files, f"{to}/"]) for to, files in by_folder.items()
    ]


def _model_flags(plan: Plan) -> list[str]:
    model = plan.model_resource
    return [
        f"--model-id={plan.model_id}",
        f"--display-name={model['displayName']}",
        f"--labels={_listed([f'{name}={value}' for name, value in model['labels'].items()])}",
        *([f"--artifact-uri={plan.staging_uri}"] if plan.staging_uri else []),
        f"--container-image-uri={plan.image}",
        f"--container-args={_listed(model['containerSpec']['args'])}",
        f"--container-env-vars={_listed([f'{name}={value}' for name, value in plan.environment.items()])}",
        f"--container-ports={PORT}",
        f"--container-predict-route={PREDICT_ROUTE}",
        f"--container-health-route={HEALTH_ROUTE}",
        f"--container-deployment-timeout-seconds={DEPLOYMENT_SECONDS}",
        f"--container-shared-memory-size-mb={SHARED_MEMORY_MB}",
    ]


def _deploy_flags(plan: Plan) -> list[str]:
    machine = plan.machine
    metrics = ["cpu-usage", "gpu-duty-cycle"] if machine.gpu else ["cpu-usage"]
    flags = [f"--model={plan.model_id}", f"--display-name={plan.model_id}", f"--machine-type={machine.type}"]
    if machine.gpu:
        kind = machine.gpu.accelerator_type.lower().replace("_", "-")
        flags.append(f"--accelerator=type={kind},count={machine.gpu_count}")
        flags.append(f"--min-gpu-driver-version={plan.machine_spec['minGpuDriverVersion']}")
    if plan.service_account:
        flags.append(f"--service-account={plan.service_account}")
    return [
        *flags,
        "--enable-container-logging",
        f"--min-replica-count={plan.min_replicas}",
        f"--max-replica-count={plan.max_replicas}",
        "--autoscaling-metric-specs=" + ",".join(f"{each}={plan.target_utilization}" for each in metrics),
        f"--traffic-split=0={plan.canary},EARLIER={100 - plan.canary}"
        if plan.canary
        else "--traffic-split=0=100",
    ]


def _listed(items: list[str]) -> str:
    """gcloud splits a list at commas, unless it starts with another separator between two carets."""
    if not any("," in item for item in items):
        return ",".join(items)
    separator = ";:"
    while any(separator in item for item in items):
        separator += ":"
    return f"^{separator}^{separator.join(items)}"


def _wrapped(command: list[str], arguments: list[str]) -> str:
    return " \\\n  ".join([shlex.join(command), *map(shlex.quote, arguments)])
