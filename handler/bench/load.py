"""Closed-loop HTTP load: each client sends its next request when its last one is answered."""

import asyncio
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import aiohttp

from ..messages import Json
from .figures import Sample

_LONGEST_ERROR = 300


def send_load(
    url: str,
    bodies: Sequence[Json],
    clients: int,
    headers: Mapping[str, str] | None = None,
    timeout: float = 600,
) -> list[Sample]:
    """POST every body to `url`. A request that fails gives a sample with an `error`."""
    # Encoded beforehand, so that the clients take as little as possible from a server on the same machine.
    pending = iter([(json.dumps(body).encode(), len(body.get("instances", [body]))) for body in bodies])
    samples: list[Sample] = []

    async def client(session: aiohttp.ClientSession) -> None:
        for payload, items in pending:
            samples.append(await _send(session, url, payload, items))

    async def run() -> None:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Content-Type": "application/json", **(headers or {})},
            timeout=aiohttp.ClientTimeout(total=timeout),
        ) as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    asyncio.run(run())
    return samples


async def _send(session: aiohttp.ClientSession, url: str, payload: bytes, items: int) -> Sample:
    sample = Sample(started=time.perf_counter(), items=items)
    try:
        async with session.post(url, data=payload) as response:
            if response.status != 200:
                sample.error = f"HTTP {response.status}: {await response.text(errors='replace')}"
            elif response.content_type == "text/event-stream":
                await _read_stream(response, sample)
            else:
                reply = json.loads(text := await response.read())
                # Searching every number of an embedding would count as the server's time.
                sample.tokens = sum(_token_counts(reply)) if b'"completion_tokens"' in text else 0
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        sample.error = f"{type(error).__name__}: {error}"
    sample.finished = time.perf_counter()
    sample.error = sample.error and sample.error[:_LONGEST_ERROR]
    return sample


async def _read_stream(response: aiohttp.ClientResponse, sample: Sample) -> None:
    unread = b""
    async for chunk in response.content.iter_any():
        now = time.perf_counter()
        *lines, unread = (unread + chunk).split(b"\n")
        events = [line[5:] for line in lines if line.startswith(b"data:") and b"{" in line]
        if events:
            sample.arrivals.append(now)
        # Inside a JSON string these quotes would be escaped, so most events need no parsing.
        for text in events:
            if b'"error"' in text or b'"completion_tokens"' in text:
                event = json.loads(text)
                sample.tokens += sum(_token_counts(event))
                if event.get("error"):
                    sample.error = f"in the stream: {json.dumps(event['error'])}"


def _token_counts(reply: Any) -> Iterator[int]:
    """Every `completion_tokens` in a reply, wherever its protocol puts it."""
    if isinstance(reply, dict) and "completion_tokens" in reply:
        yield int(reply["completion_tokens"])
    elif isinstance(reply, dict | list):
        for part in reply.values() if isinstance(reply, dict) else reply:
            yield from _token_counts(part)
