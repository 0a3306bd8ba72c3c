"""What the commands that run a model on Vertex AI share."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ..errors import UsageError
from ..messages import Json

if TYPE_CHECKING:
    from rich.console import Console

    from ..vertex.plan import Plan

Project = Annotated[str | None, typer.Option(help="The Google Cloud project's id.")]
Region = Annotated[str | None, typer.Option(help="Such as us-central1.")]
Image = Annotated[
    str | None, typer.Option(help="Marula's image in Artifact Registry. Unset, you are told how to make it.")
]
Device = Annotated[
    Literal["cuda", "cpu"] | None, typer.Option(case_sensitive=False, help="On Vertex AI, cuda when unset.")
]
Gpu = Annotated[str | None, typer.Option(help="Such as l4 or h100-80gb. Unset, the smallest that fits.")]
MachineType = Annotated[str | None, typer.Option(help="Such as g2-standard-8 or n2-standard-8.")]
Bucket = Annotated[
    str | None,
    typer.Option(metavar="gs://BUCKET", help="Where to stage files. Unset, Marula makes a bucket."),
]
ServiceAccount = Annotated[str | None, typer.Option(metavar="EMAIL", help="What the container runs as.")]
Variables = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="A variable for the container; repeat for more."),
]


def console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def with_pinned_image(plan: "Plan", has_image: bool) -> "Plan":
    from ..vertex.image import build_command, pin_image

    if not has_image:
        build = build_command(plan.image, plan.machine.device)
        raise UsageError(f"add --image {plan.image}\nTo make it, run this in Marula's checkout: {build}")
    image, cuda = pin_image(plan.image, plan.endpoint.region, plan.machine.device)
    return dataclasses.replace(plan, image=image, cuda=cuda)


def table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<10}{value}" for name, value in rows.items())


def show_plan(
    plan: "Plan", has_image: bool, rows: dict[str, str], resources: Json, commands: list[str], as_json: bool
) -> None:
    from ..vertex.image import build_command

    commands = commands if has_image else [build_command(plan.image, plan.machine.device), *commands]
    if as_json:
        print(json.dumps({"summary": rows, **resources, "commands": commands}, indent=2))
    else:
        # As comments, so that all of the output is a script.
        print(*(f"# {line}" for line in table(rows).splitlines()), "", *commands, sep="\n")
