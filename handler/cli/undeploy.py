"""`marula undeploy`."""

import dataclasses
import json
import sys
from typing import Annotated

import typer

from ..errors import UsageError
from ..vertex.api import Vertex
from ..vertex.client import EndpointName
from ..vertex.removal import plan_removal, remove
from . import cloud
from .options import AsJson, DryRun, Yes


def command(
    endpoint: Annotated[str, typer.Argument(metavar="ENDPOINT", help="The endpoint's id or full name.")],
    project: Annotated[str | None, typer.Option(help="Needed with an id.")] = None,
    region: Annotated[str | None, typer.Option(help="Needed with an id.")] = None,
    deployment: Annotated[
        str | None, typer.Option(metavar="ID", help="Remove only this deployment, such as a canary.")
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove the deployments, staged files, models and endpoint that `marula deploy` made."""
    name = EndpointName.parse(endpoint, project, region)
    console = cloud.console()
    vertex = Vertex(name, console)
    removal = plan_removal(vertex, deployment)
    for title, items in (("To remove:", removal.items), ("To keep:", removal.kept)):
        if items:
            console.print(title, *items, sep="\n  ")
    acting = bool(removal.items) and not dry_run
    if acting:
        if not (yes or sys.stdin.isatty()):
            raise UsageError("nothing was removed, since there is no terminal to ask on; add --yes")
        if not yes:
            typer.confirm("Remove these?", abort=True, err=True)
        remove(vertex, removal)
    if as_json:
        print(json.dumps(dataclasses.asdict(removal) | {"removed": acting}, indent=2))
    else:
        print("Removed." if acting else "Nothing was removed.")
