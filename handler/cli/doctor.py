"""`marula doctor`."""

import json
from dataclasses import asdict

import typer

from ..doctor import examine
from .options import AsJson


def command(as_json: AsJson = False) -> None:
    """Say what this machine can do: Java, versions, extras, disk and devices. Exits with 1 on an error."""
    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            print(f"{finding.severity:<9}{finding.place:<20}{finding.detail}")
            if finding.remedy:
                print(f"{'':<29}{finding.remedy}")
    if as_json:
        print(json.dumps({"findings": [asdict(finding) for finding in findings]}, indent=2))
    if any(finding.severity == "error" for finding in findings):
        raise typer.Exit(1)
