"""Options that several commands share."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A folder, a Hub id (org/name@revision), a gs:// prefix or a .mar."),
]
Task = Annotated[str | None, typer.Option(help="Read from the model's files when unset.")]
Precision = Annotated[str | None, typer.Option(help="auto, float32, bfloat16, float16, 8bit or 4bit.")]
Quantization = Annotated[
    str | None, typer.Option(help="fp8, int8, 8bit or 4bit. A quantized checkpoint selects its own mode.")
]
Adapters = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[NAME=]URI", help="A LoRA adapter; repeat for more. Without NAME, it is the default."
    ),
]
TrustRemoteCode = Annotated[
    bool | None, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")
]
Hooks = Annotated[
    str | None, typer.Option(metavar="FILE.py", help="Your own preprocess and postprocess functions.")
]
MaxShardSize = Annotated[str, typer.Option(metavar="SIZE", help="The largest shard, such as 5GB or 500MiB.")]
Include = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Also ship files that no loader reads; repeat for more."),
]
Parameters = Annotated[
    list[str] | None,
    typer.Option("--option", "-p", metavar="NAME=VALUE", help="Such as max_tokens=50; repeat for more."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace existing output.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")]


def adapter_flags(values: list[str] | None) -> dict[str, Any]:
    """Turn repeated `--adapter [NAME=]URI` into the flags `adapter` and `adapters`."""
    from ..settings import ADAPTER_NAME, DEFAULT_ADAPTER

    uris: dict[str, str] = {}
    for value in values or ():
        name, separator, uri = value.partition("=")
        if not (separator and ADAPTER_NAME.fullmatch(name)):
            name, uri = DEFAULT_ADAPTER, value
        if name in uris:
            raise UsageError(
                f"two adapters are named {name!r}; give each its own name with --adapter NAME=URI"
            )
        uris[name] = uri
    return {"adapter": uris.pop(DEFAULT_ADAPTER, None), "adapters": uris or None}


def parameters_of(values: list[str] | None) -> dict[str, Any]:
    """Repeated `-p NAME=VALUE` as an instance's options. A value that is not JSON is text."""
    parameters = {}
    for given in values or ():
        name, separator, value = given.partition("=")
        if not separator:
            raise UsageError(f"--option takes NAME=VALUE, such as max_tokens=50, and not {given!r}")
        try:
            parameters[name.strip()] = json.loads(value)
        except ValueError:
            parameters[name.strip()] = value
    return parameters


def fetching_environment() -> dict[str, str]:
    """The variables that say how to fetch a model, without those that say what to serve."""
    from ..settings import variables_of

    return {
        name: os.environ.get(name, "") for name in (*variables_of("hf_token"), *variables_of("cache_dir"))
    }


def read_lines(path: Path) -> list[str]:
    """The lines of a text file that an option names."""
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
