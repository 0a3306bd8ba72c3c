"""`marula batch`."""

import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import UsageError
from ..messages import Json
from . import cloud, options

if TYPE_CHECKING:
    from ..offline.batch import BatchReport, Host
    from ..offline.instances import Reading
    from ..storage import Fetcher
    from ..vertex.plan import Plan


def command(
    model: options.Model,
    source: Annotated[
        str, typer.Argument(metavar="IN", help="A .jsonl, .csv, .tsv or .txt file, local or in a bucket.")
    ],
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT.jsonl", help="Local or in a bucket.")],
    option: options.Parameters = None,
    prompt_column: Annotated[str, typer.Option(help="The column that holds the prompt.")] = "prompt",
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt through the chat template.")] = False,
    task: options.Task = None,
    precision: options.Precision = None,
    quantization: options.Quantization = None,
    adapter: options.Adapters = None,
    trust_remote_code: options.TrustRemoteCode = None,
    hooks: options.Hooks = None,
    max_batch: Annotated[int | None, typer.Option(help="How many rows run together.")] = None,
    project: cloud.Project = None,
    region: cloud.Region = None,
    image: cloud.Image = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="Machines for the job; 1 when unset.")] = None,
    device: cloud.Device = None,
    gpu: cloud.Gpu = None,
    machine_type: cloud.MachineType = None,
    bucket: cloud.Bucket = None,
    include: options.Include = None,
    service_account: cloud.ServiceAccount = None,
    env: cloud.Variables = None,
    dry_run: options.DryRun = False,
    force: Annotated[bool, typer.Option("--force", help="Start again, in place of resuming.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Answer each row of a file, here or, with --project and --region, as a Vertex AI job. It resumes."""
    from ..logs import configure_logging
    from ..offline.batch import run_batch
    from ..offline.instances import Reading
    from ..settings import load_settings

    reading = Reading(options.parameters_of(option), prompt_column, chat)
    flags: Json = {"model": model, "task": task, "precision": precision, "quantization": quantization}
    flags |= {"trust_remote_code": trust_remote_code, "hooks": hooks} | options.adapter_flags(adapter)
    host: Host
    if project or region:
        from ..vertex.bundle import origins_of, read_bundle
        from ..vertex.client import EndpointName
        from ..vertex.image import suggested_image
        from ..vertex.jobs import VertexHost
        from ..vertex.machines import choose_machine
        from ..vertex.plan import Plan, default_endpoint_id
        from ..vertex.variables import parse_variables

        if not (project and region):
            raise UsageError("a job on Vertex AI needs both --project and --region")
        variables = parse_variables([*(env or ()), *([f"MARULA_MAX_BATCH={max_batch}"] if max_batch else ())])
        settings = load_settings(flags, environ=variables | options.fetching_environment())
        # Model Garden's name for a task would select its dialect, whose predictions have less in them.
        settings = settings.model_copy(update={"task": settings.task_name})
        name = EndpointName.parse(f"batch-{default_endpoint_id(origins_of(settings))}", project, region)
        bundle = read_bundle(settings, include=include or ())
        if bundle.has_hooks:
            raise UsageError("a job on Vertex AI cannot run hooks; leave --project and --region out")
        machine = choose_machine(bundle, device, machine_type, gpu)
        plan = Plan(
            endpoint=name,
            bundle=dataclasses.replace(bundle, variables=bundle.variables | {"TASK": bundle.task}),
            image=image or suggested_image(name, machine.device),
            machine=machine,
            variables=variables,
            max_replicas=replicas or 1,
            service_account=service_account,
            given_bucket=bucket,
        )
        if dry_run:
            _show_job(plan, source, reading, settings.fetcher(), bool(image), as_json)
            return
        host = VertexHost(cloud.with_pinned_image(plan, bool(image)), cloud.console())
    else:
        from ..offline.local import LocalHost

        if any((image, replicas, gpu, machine_type, bucket, include, service_account, env, dry_run)):
            raise UsageError("an option of a job on Vertex AI was given; add --project and --region")
        flags |= {"max_batch": max_batch, "device": device}
        configure_logging(settings := load_settings(flags))
        host = LocalHost(flags)
    report = run_batch(host, source, output, reading, settings.fetcher(), force)
    if project:
        print(f"The model stays for the next job. To remove it: marula undeploy {name}", file=sys.stderr)
    print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else _words(report))
    if report.failed:
        raise typer.Exit(1)


def _words(report: "BatchReport") -> str:
    earlier = f", {report.resumed:,} of them in an earlier run" if report.resumed else ""
    lines = [f"Wrote {report.rows:,} rows to {report.output}{earlier}."]
    if report.carried_columns:
        lines.append(f"Carried along, as they are no options: {', '.join(map(repr, report.carried_columns))}")
    if report.failed:
        lines.append(f"{report.failed:,} failed. The first is {report.first_error}")
    return "\n".join(lines)


def _show_job(
    plan: "Plan", source: str, reading: "Reading", fetcher: "Fetcher", has_image: bool, as_json: bool
) -> None:
    from ..descriptions import TASKS
    from ..errors import BadRequest
    from ..offline.batch import count_rows
    from ..offline.instances import Instances
    from ..offline.rows import Rows
    from ..vertex.commands import job_commands, summary
    from ..vertex.jobs import job_resource

    rows = Rows(source, fetcher, reading.input_columns)
    total, instances, refused = count_rows(rows), Instances(TASKS.load(plan.bundle.task), reading, rows), 0
    for row in rows:
        try:
            instances.check(instances.of(row))
        except BadRequest:
            refused += 1
    table = {name: value for name, value in summary(plan).items() if name not in ("Endpoint", "Traffic")}
    table |= {"Replicas": str(plan.max_replicas), "Rows": f"{total:,}, of which {refused:,} are refused"}
    job = job_resource(plan, plan.endpoint.id)
    resources = {"model": plan.model_resource, "job": job}
    cloud.show_plan(plan, has_image, table, resources, job_commands(plan, job), as_json)
