"""The `marula` command. Each command is a module with a `command` (a function or a Typer app), imported
only when it runs, so that help and the file tools start quickly."""

import importlib
import sys
from typing import Any

import typer

from .. import __version__
from ..errors import MarulaError, UsageError

COMMANDS = {
    "serve": "Serve a model or an archive.",
    "predict": "Ask a local server or a Vertex AI endpoint.",
    "eval": "Rank checkpoints on held-out data.",
    "batch": "Answer each row of a file, here or on Vertex AI.",
    "pack": "Write a model and its adapters to a .mar.",
    "verify": "Prove that a .mar is whole and answers as the trained model does.",
    "shard": "Split or re-split safetensors.",
    "fetch": "Download a model from the Hub or a bucket.",
    "push": "Upload a file or folder to a bucket.",
    "inspect": "Say what a model is and what it needs.",
    "doctor": "Say what this machine can do.",
    "export": "Merge, convert or quantize a model.",
    "deploy": "Deploy a model to Vertex AI.",
    "undeploy": "Remove what `marula deploy` made.",
    "prune": "Remove old training checkpoints.",
    "cache": "Show, trim or sync the model caches.",
    "bench": "Load-test a running endpoint.",
}
_HELP = ["--help", "-h"]


def _overview() -> str:
    rows = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return f"Usage: marula COMMAND [ARGS]...\n\nCommands:\n{rows}\n\nRun `marula COMMAND --help` for more."


def parser_of(name: str) -> Any:
    if name not in COMMANDS:
        raise UsageError(f"unknown command {name!r}; choose from: {', '.join(COMMANDS)}")
    app = command = importlib.import_module(f".{name}", __name__).command
    if not isinstance(command, typer.Typer):
        app = typer.Typer(add_completion=False)
        app.command()(command)
    return typer.main.get_command(app)


def main(arguments: list[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in (*_HELP, "help"):
            print(_overview())
        elif name == "--version":
            print(f"marula {__version__}")
        else:
            parser_of(name).main(rest, prog_name=f"marula {name}", help_option_names=_HELP)
    except MarulaError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
