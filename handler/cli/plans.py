"""What the commands that delete share: showing a plan, and asking before they act on it."""

import sys
from collections.abc import Collection, Sequence

import typer

from ..errors import UsageError


def print_rows(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Print plain aligned columns, quickly enough for a plan of many thousand lines."""
    cells = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = ((cell.rjust if at in right else cell.ljust)(widths[at]) for at, cell in enumerate(row))
        print("  ".join(padded).rstrip())


def ask(question: str, yes: bool) -> None:
    """Return only if the user agrees."""
    if yes:
        return
    sys.stdout.flush()
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("nothing was deleted, since there is no terminal to ask at. Add --yes to go ahead.")
    typer.confirm(question, abort=True, err=True)
