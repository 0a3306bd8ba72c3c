import base64
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import requests
import typer

from ..errors import MarulaError, UsageError
from ..messages import Json
from ..vertex.client import CONNECT_SECONDS, REQUEST_SECONDS, call_endpoint, failure_of, kept_alive
from . import options

DEFAULT_URL = "http://127.0.0.1:8080"


def command(
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The prompt, or - to read it from stdin.")],
    url: Annotated[str | None, typer.Option(help=f"A running server; {DEFAULT_URL} when unset.")] = None,
    endpoint: Annotated[str | None, typer.Option(help="A Vertex AI endpoint's id or full name.")] = None,
    project: Annotated[str | None, typer.Option(help="The project of --endpoint.")] = None,
    region: Annotated[str | None, typer.Option(help="The region of --endpoint.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send TEXT through the model's chat template.")
    ] = False,
    file: Annotated[bool, typer.Option("--file", help="TEXT names an image or a recording to send.")] = False,
    adapter: Annotated[str | None, typer.Option(help="The name of one of the server's adapters.")] = None,
    option: options.Parameters = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print the text as it is written.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Where to save an image.")] = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Ask a local server or a Vertex AI endpoint. MARULA_API_KEY, if set, is sent to --url."""
    if endpoint and url:
        raise UsageError("give either --url or --endpoint")
    if not endpoint and (project or region):
        raise UsageError("--project and --region go with --endpoint")
    if output and output.exists() and not force:
        raise UsageError(f"{output} exists; add --force to replace it")
    text = _encoded_file(Path(text)) if file else _read_stdin() if text == "-" else text
    instance: Json = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    instance |= options.parameters_of(option)
    instance |= {name: value for name, value in {"adapter": adapter, "stream": stream}.items() if value}
    body = {"instances": [instance]}
    try:
        if endpoint:
            response = call_endpoint(endpoint, body, project=project, region=region, stream=stream)
        else:
            response = _call_server(url or DEFAULT_URL, body)
        _show(_events(response), output, as_json)
    except requests.RequestException as error:
        raise MarulaError(f"the reply broke off or is not JSON ({type(error).__name__})") from None


def _encoded_file(path: Path) -> str:
    try:
        return base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _read_stdin() -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise UsageError("the prompt on stdin is not UTF-8 text; save it as UTF-8") from None


def _call_server(url: str, body: Json) -> requests.Response:
    url = url if "://" in url else f"http://{url}"
    key = os.environ.get("MARULA_API_KEY", "").strip()
    try:
        address = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/predict"
        response = kept_alive(requests.Session()).post(
            address,
            json=body,
            headers={"Authorization": f"Bearer {key}".encode()} if key else {},
            stream=True,
            timeout=(CONNECT_SECONDS, REQUEST_SECONDS),
        )
    except (requests.RequestException, ValueError) as error:
        raise MarulaError(
            f"no answer from {url} ({type(error).__name__}); start `marula serve`, or give its --url"
        ) from None
    if not response.ok:
        raise MarulaError(f"the server answered {failure_of(response)}")
    return response


def _events(response: requests.Response) -> Iterator[Json]:
    """A stream's events. A plain reply is one event."""
    if response.headers.get("Content-Type", "").startswith("text/event-stream"):
        for line in response.iter_lines(chunk_size=2**20):
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))
    elif isinstance(reply := response.json(), dict):
        yield {"prediction": reply["predictions"][0]} if reply.get("predictions") else reply


def _show(events: Iterator[Json], output: Path | None, as_json: bool) -> None:
    printed = thinking = False
    for event in events:
        if "error" in event:
            raise MarulaError(event["error"]["message"])
        if "prediction" in event:
            print("" if printed else _words(event["prediction"], output, as_json))
            return
        if not as_json and (reasoning := event.get("delta", {}).get("reasoning_content")):
            print(reasoning, end="", file=sys.stderr, flush=True)
            thinking = True
        if not as_json and (text := event.get("delta", {}).get("text")):
            if thinking and not printed:
                print(file=sys.stderr)
            print(text, end="", flush=True)
            printed = True
    raise MarulaError("the reply ended without a prediction")


def _words(prediction: Any, output: Path | None, as_json: bool) -> str:
    # In Model Garden's dialect, a prediction is the bare text, class index or image.
    fields = prediction if isinstance(prediction, dict) else {"image" if output else "text": prediction}
    if output:
        try:
            output.write_bytes(base64.b64decode(fields["image"], validate=True))
        except (KeyError, TypeError, ValueError):
            raise UsageError("--output is for images, and this model makes none") from None
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from None
    if as_json:
        return json.dumps(prediction, indent=2, ensure_ascii=False)
    if output:
        return f"Saved {output}"
    if "image" in fields:
        raise UsageError("the answer is an image; add --output FILE to save it")
    if "label" in fields:
        return f"{fields['label']} ({fields['scores'][fields['label']]:.4f})"
    return str(fields["text"]) if "text" in fields else json.dumps(prediction, ensure_ascii=False)
