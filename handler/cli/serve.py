import logging
from typing import Annotated

import typer

from ..errors import MarulaError
from . import options


def command(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A folder, a Hub id (org/name@revision), a gs:// prefix or a .mar. "
            "Unset, it comes from AIP_STORAGE_URI or MODEL_ID.",
        ),
    ] = None,
    task: options.Task = None,
    precision: options.Precision = None,
    quantization: options.Quantization = None,
    adapter: options.Adapters = None,
    trust_remote_code: options.TrustRemoteCode = None,
    hooks: options.Hooks = None,
    adapter_root: Annotated[
        str | None,
        typer.Option(metavar="URI", help="A folder or gs:// prefix of adapters that requests may name."),
    ] = None,
    max_loaded_adapters: Annotated[
        int | None, typer.Option(help="How many of those stay loaded; 32 when unset.")
    ] = None,
    max_batch: Annotated[int | None, typer.Option(help="How many instances run together.")] = None,
    max_model_len: Annotated[
        int | None, typer.Option(help="Serve a shorter context than the model's.")
    ] = None,
    truncate: Annotated[
        bool | None, typer.Option("--truncate", help="Cut texts that are too long to embed or classify.")
    ] = None,
    backend: Annotated[
        str | None, typer.Option(help="auto, torchserve or embedded. auto takes TorchServe if Java is there.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on; 127.0.0.1 when unset.")] = None,
    port: Annotated[int | None, typer.Option(help="8080 when unset. 0 takes any free port.")] = None,
) -> None:
    """Serve a model or an archive over HTTP. Every other setting is a variable: see docs/settings.md."""
    from ..logs import configure_logging, wants_json
    from ..server.start import serve
    from ..settings import load_settings

    flags = {
        "model": model,
        "task": task,
        "precision": precision,
        "quantization": quantization,
        "trust_remote_code": trust_remote_code,
        "hooks": hooks,
        "adapter_root": adapter_root,
        "max_loaded_adapters": max_loaded_adapters,
        "max_batch": max_batch,
        "max_model_len": max_model_len,
        "truncate": truncate,
        "backend": backend,
        "host": host,
        "port": port,
    } | options.adapter_flags(adapter)
    settings = load_settings(flags)
    configure_logging(settings)
    try:
        serve(settings, flags)
    except MarulaError as error:
        if not wants_json(settings):
            raise
        logging.getLogger(__name__).critical("%s", error)
        raise typer.Exit(error.exit_code) from None
