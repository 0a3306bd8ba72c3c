"""`marula deploy`."""

import dataclasses
import json
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ..descriptions import describe
from ..errors import UsageError
from ..messages import Json
from . import cloud, options

if TYPE_CHECKING:
    from ..vertex.plan import Plan
    from ..vertex.rollout import Outcome


def command(
    model: options.Model,
    project: cloud.Project = None,
    region: cloud.Region = None,
    image: cloud.Image = None,
    endpoint: Annotated[
        str | None, typer.Option(help="The endpoint's id or full name. Unset, it is named after MODEL.")
    ] = None,
    task: options.Task = None,
    precision: options.Precision = None,
    quantization: options.Quantization = None,
    adapter: options.Adapters = None,
    trust_remote_code: options.TrustRemoteCode = None,
    include: options.Include = None,
    hooks: options.Hooks = None,
    device: cloud.Device = None,
    gpu: cloud.Gpu = None,
    machine_type: cloud.MachineType = None,
    min_replicas: Annotated[int, typer.Option(min=1)] = 1,
    max_replicas: Annotated[int | None, typer.Option(min=1, help="--min-replicas when unset.")] = None,
    target_utilization: Annotated[
        int, typer.Option(min=1, max=100, metavar="PERCENT", help="The CPU or GPU use that adds a replica.")
    ] = 60,
    canary: Annotated[
        int | None,
        typer.Option(
            min=1, max=99, metavar="PERCENT", help="Take only this much traffic, and retire nothing."
        ),
    ] = None,
    bucket: cloud.Bucket = None,
    stage: Annotated[bool, typer.Option("--stage", help="Stage public Hub models too.")] = False,
    service_account: cloud.ServiceAccount = None,
    env: cloud.Variables = None,
    test_instance: Annotated[
        str | None, typer.Option(metavar="JSON", help="What the model must answer before it takes traffic.")
    ] = None,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
) -> None:
    """Check a model, deploy it to a Vertex AI endpoint, and test it. Running it again is safe."""
    from ..settings import load_settings
    from ..vertex.bundle import origins_of, read_bundle
    from ..vertex.client import EndpointName
    from ..vertex.commands import equal_commands, summary
    from ..vertex.image import parse_image, suggested_image
    from ..vertex.machines import choose_machine
    from ..vertex.plan import Plan, default_endpoint_id
    from ..vertex.rollout import Rollout
    from ..vertex.variables import parse_variables

    variables = parse_variables(env or [])
    flags: Json = {"model": model, "task": task, "precision": precision, "quantization": quantization}
    flags |= {"trust_remote_code": trust_remote_code, "hooks": hooks} | options.adapter_flags(adapter)
    # This shell's other variables are for servers on this machine, and must not leak into the cloud's.
    settings = load_settings(flags, environ=variables | options.fetching_environment())
    name = EndpointName.parse(endpoint or default_endpoint_id(origins_of(settings)), project, region)
    if image:
        parse_image(image, name.region)
    instance = _instance(test_instance) if test_instance else None

    bundle = read_bundle(settings, stage, include or ())
    if bundle.has_hooks and not instance:
        test = json.dumps(bundle.test_instance)
        print(f"The hooks must take the test instance {test}; else give --test-instance.", file=sys.stderr)
    machine = choose_machine(bundle, device, machine_type, gpu)
    plan = Plan(
        endpoint=name,
        bundle=dataclasses.replace(bundle, test_instance=instance or bundle.test_instance),
        image=image or suggested_image(name, machine.device),
        machine=machine,
        variables=variables,
        min_replicas=min_replicas,
        max_replicas=max_replicas or min_replicas,
        target_utilization=target_utilization,
        canary=canary,
        service_account=service_account,
        given_bucket=bucket,
    )
    if dry_run:
        resources = {
            "endpoint": plan.endpoint_resource,
            "model": plan.model_resource,
            "deployment": plan.deployment_resource,
        }
        cloud.show_plan(plan, bool(image), summary(plan), resources, equal_commands(plan), as_json)
        return
    plan = cloud.with_pinned_image(plan, bool(image))
    print(cloud.table(summary(plan)), file=sys.stderr)
    outcome = Rollout(plan, cloud.console()).run()
    print(json.dumps(dataclasses.asdict(outcome), indent=2) if as_json else _report(plan, outcome))


def _instance(text: str) -> Json:
    try:
        instance = json.loads(text)
    except ValueError:
        instance = None
    if not isinstance(instance, dict):
        raise UsageError("""--test-instance takes a JSON object, such as '{"prompt": "Hello"}'""")
    return instance


def _report(plan: "Plan", outcome: "Outcome") -> str:
    from ..vertex.commands import curl_command

    answer = json.dumps(outcome.prediction)
    rows = {
        "Deployed": f"{outcome.deployment} on {outcome.endpoint}",
        "Traffic": ", ".join(f"{share}% to {deployment}" for deployment, share in outcome.traffic.items()),
        "Answer": answer if len(answer) <= 200 else f"{answer[:200]}...",
        "Retired": ", ".join(outcome.retired),
        "Idle": outcome.idle
        and f"{', '.join(outcome.idle)}: not made by Marula, so still running and billed",
    }
    saving = ["--output", "image.png"] if describe(plan.bundle.task).output == "image" else []
    asked = ["FILE", "--file"] if describe(plan.bundle.task).media else ["Hello"]
    removal = f"marula undeploy {outcome.endpoint}"
    return "\n".join(
        [
            cloud.table({name: str(value) for name, value in rows.items() if value}),
            "\nCall it:",
            "  " + shlex.join(["marula", "predict", *asked, "--endpoint", outcome.endpoint, *saving]),
            "  " + curl_command(f"{outcome.url}:rawPredict", {"instances": [plan.bundle.test_instance]}),
            *(
                [
                    "To give it all the traffic, deploy again without --canary. To drop it:",
                    f"  {removal} --deployment {outcome.deployment}",
                ]
                if plan.canary
                else ["It costs money until you run:", f"  {removal}"]
            ),
        ]
    )
