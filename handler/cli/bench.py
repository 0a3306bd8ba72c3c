import itertools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import requests
import typer
from rich.console import Console
from yarl import URL

from ..bench.figures import Figures, print_table, summarize
from ..bench.load import send_load
from ..bench.traffic import Traffic
from ..descriptions import TEXT_GENERATION
from ..errors import MarulaError, UsageError, import_extra
from ..messages import Json
from ..protocols.routes import INFO_ROUTE, NATIVE_ROUTE, PREDICT_ROUTE
from . import options

MAX_CLIENTS = 1000
MAX_REQUESTS = 100_000
_COLUMNS = (
    *("tokens_per_s", "requests_per_s", "ttft_p50_ms", "ttft_p99_ms", "gap_p99_ms"),
    *("latency_p50_ms", "latency_p90_ms", "latency_p99_ms", "errors"),
)


def command(
    url: Annotated[str, typer.Option(help="A running server, or one route of it.")] = "http://127.0.0.1:8080",
    clients: Annotated[str, typer.Option(help="How many clients at each level.")] = "1,2,4,8,16",
    count: Annotated[
        int | None,
        typer.Option(
            "--requests", min=1, max=MAX_REQUESTS, help="At each level; 4 for each client when unset."
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The length of each answer.")] = 64,
    words: Annotated[int | None, typer.Option(min=1, max=100_000, help="The length of each prompt.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A UTF-8 file of your own prompts, one a line.")
    ] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(help="An adapter's name; repeat to mix several.")
    ] = None,
    parameters: Annotated[str, typer.Option(help='Options for each request, such as {"steps": 4}.')] = "{}",
    task: Annotated[str | None, typer.Option(help="Asked of the server when unset.")] = None,
    openai: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Use OpenAI's completions route, with this model.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds that one request may take.")] = 600,
    plot: Annotated[Path | None, typer.Option(help="Draw the figures in this .png, .svg or .pdf.")] = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Load-test a running endpoint. MARULA_API_KEY, if set, is sent as a bearer token."""
    levels, address = _levels(clients), _address(url)
    if prompts and words:
        raise UsageError("give either --prompts or --words")
    draw = _plotter(plot, force) if plot else None
    own_prompts, extra = _read_prompts(prompts) if prompts else [], _read_parameters(parameters)
    key = os.environ.get("MARULA_API_KEY", "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}

    served = (
        {"task": task or TEXT_GENERATION.name} if task or openai else _ask_what_is_served(address, headers)
    )
    if address.path == "/":
        # Replies in Model Garden's dialect do not count their tokens.
        route = NATIVE_ROUTE if served.get("dialect") == "garden" else PREDICT_ROUTE
        address = address.with_path(route if openai is None else "/v1/completions")
    bodies = Traffic(served["task"], max_tokens, own_prompts, words, adapter or (), extra, openai).bodies()

    results: dict[int, Figures] = {}
    failures = []
    with Console(stderr=True).status("Warming up") as status:
        if error := send_load(str(address), [next(bodies)], 1, headers, timeout)[0].error:
            raise MarulaError(f"the first request failed with {error}")
        for level in levels:
            batch = list(itertools.islice(bodies, count or 4 * level))
            status.update(f"{len(batch)} requests from {level} clients")
            samples = send_load(str(address), batch, level, headers, timeout)
            results[level] = summarize(samples)
            failures += [sample.error for sample in samples if sample.error]
    if as_json:
        rows = [{"clients": level} | figures for level, figures in results.items()]
        print(json.dumps({"task": served["task"], "levels": rows}, indent=2))
    else:
        print_table("clients", {str(level): figures for level, figures in results.items()}, _COLUMNS)
    if draw:
        draw(results)
    if failures:
        raise MarulaError(f"{len(failures)} requests failed, the first with {failures[0]}")


def _levels(clients: str) -> list[int]:
    words = clients.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 1 <= int(word[:9]) <= MAX_CLIENTS for word in words):
        raise UsageError(f"--clients takes numbers from 1 to {MAX_CLIENTS}, such as 1,4,16")
    return sorted(set(map(int, words)))


def _address(url: str) -> URL:
    try:
        return URL(url if "://" in url else f"http://{url}")
    except ValueError as error:
        raise UsageError(f"--url is not a URL: {error}") from None


def _read_prompts(path: Path) -> list[str]:
    lines = options.read_lines(path)
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise UsageError(f"{path} holds no prompts; put one on each line")
    return prompts


def _read_parameters(text: str) -> Json:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise UsageError("--parameters takes a JSON object, such as '{\"temperature\": 0.7}'") from None


def _plotter(path: Path, force: bool) -> Callable[[Mapping[int, Figures]], None]:
    """Whatever would stop the plot is found before the load test, which takes minutes."""
    import_extra("matplotlib", "matplotlib", "--plot")
    from ..bench.plot import SUFFIXES, plot

    if path.suffix.lower() not in SUFFIXES:
        raise UsageError("--plot needs the name of a picture, such as load.png")
    if path.exists() and not force:
        raise UsageError(f"{path} exists; add --force to replace it")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}; name a file in a folder that you can write to")
    return lambda levels: plot(levels, path)


def _ask_what_is_served(address: URL, headers: Mapping[str, str]) -> Json:
    try:
        sent = {name: value.encode() for name, value in headers.items()}
        response = requests.get(str(address.with_path(INFO_ROUTE)), headers=sent, timeout=60)
    except (requests.RequestException, ValueError):
        raise MarulaError(f"no answer from {address.host}; start `marula serve`, or give its --url") from None
    remedies = {401: "set MARULA_API_KEY", 429: "try again", 503: "wait until it is healthy"}
    try:
        served: Json = response.json()
        return served | {"task": served["task"]}
    except (ValueError, KeyError, TypeError):
        remedy = remedies.get(response.status_code, "give --task, or --openai MODEL")
        raise MarulaError(
            f"the server did not say what it serves (HTTP {response.status_code}); {remedy}"
        ) from None
