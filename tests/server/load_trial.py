"""Mixed load and overload against a running server. The tests run them small, and scripts/trials large."""

import asyncio
import contextlib
import http.client
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp

from tests import tiny
from tests.servers import PATIENCE, parse_events, wait_for

MALFORMED = [
    b'{"instances": ["a"',
    b"\xff\x00\x01",
    b'{"instances": [7]}',
    b'{"instances": [{"prompt": "a", "max_tokens": -1}]}',
    b'{"instances": ["a", {"prompt": "a", "adapter": "nobody", "stream": true}]}',
    b'{"instances": ["' + b"word " * 2000 + b'"]}',
]


def reference_cases(base, adapters, max_tokens):
    """Instances over the base and each adapter, each with what transformers and PEFT answer to it alone."""
    prompts, cases = tiny.prompts(16), []
    for name, folder in ({"base": None} | adapters).items():
        options = {"adapter": name, "max_tokens": max_tokens, "temperature": 0}
        texts = tiny.reference_texts(base, prompts, max_tokens, folder)
        cases += [({"prompt": prompt} | options, text) for prompt, text in zip(prompts, texts, strict=True)]
    random.Random(0).shuffle(cases)
    return cases


@contextlib.contextmanager
def open_request(server, body):
    """Send a request and read nothing. Leaving the block hangs up."""
    with contextlib.closing(
        http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)
    ) as client:
        client.request("POST", server.predict_route, json.dumps(body), server.headers)
        yield client


def memory_mb(server):
    """The resident memory of the gateway and all that it started."""
    processes = server.descendants()
    return round(sum(each.memory_info().rss for each in [processes[0].parent(), *processes]) / 1e6)


def _session(server):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(PATIENCE)
    return aiohttp.ClientSession(server.url, connector=connector, timeout=timeout, headers=server.headers)


async def _is_answered_rightly(session, chosen, stream):
    body = {"instances": [instance for instance, _ in chosen], "parameters": {"stream": stream}}
    async with session.post("/predict", json=body, raise_for_status=True) as response:
        data = await response.read()
    expected = [text for _, text in chosen]
    if not stream:
        return [each["text"] for each in json.loads(data)["predictions"]] == expected
    *events, end = parse_events(data.splitlines())
    texts = [""] * len(chosen)
    for event in events:
        texts[event["index"]] += event.get("delta", {}).get("text", "")
    return (texts, end) == (expected, "[DONE]")


async def _one_of_the_mix(session, cases, dice):
    kind, stream = dice.random(), dice.random() < 0.5
    if kind < 0.1:
        async with session.post("/predict", data=dice.choice(MALFORMED)) as response:
            return (
                "malformed" if (await response.json())["error"]["code"] == response.status == 400 else "wrong"
            )
    if kind < 0.2:
        instance = dice.choice(cases)[0] | {"max_tokens": 250, "ignore_eos": True, "stream": stream}
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(dice.random() * 0.05),
                session.post("/predict", json={"instances": [instance]}) as response,
            ):
                await response.read()
        return "abandoned"
    return (
        "right"
        if await _is_answered_rightly(session, dice.sample(cases, dice.randint(1, 2)), stream)
        else "wrong"
    )


def mixed_load(server, cases, count, clients):
    """Streams and plain requests over every adapter, with a tenth malformed and a tenth abandoned."""
    outcomes = Counter(dict.fromkeys(["right", "malformed", "abandoned", "lost", "wrong"], 0))

    async def send(seeds):
        async def client():
            for seed in seeds:
                try:
                    outcomes[await _one_of_the_mix(session, cases, random.Random(seed))] += 1
                except (aiohttp.ClientError, TimeoutError, KeyError):
                    outcomes["lost"] += 1

        async with _session(server) as session:
            await asyncio.gather(*(client() for _ in range(clients)))

    started, warm_up = time.monotonic(), count // 5
    asyncio.run(send(iter(range(warm_up))))
    warm = memory_mb(server)
    asyncio.run(send(iter(range(warm_up, count))))
    seconds = round(time.monotonic() - started, 1)
    wait_for(lambda: server.metric("marula_instances_running") == 0, "abandoned work to stop")
    return {
        "sent": outcomes.total(),
        **outcomes,
        "seconds": seconds,
        "memory_warm_mb": warm,
        "memory_end_mb": memory_mb(server),
        "preemptions": int(server.metric("marula_preemptions_total")),
        "kv_blocks_held": int(server.metric("marula_kv_blocks_used")),
    }


def overload(server, cases, count):
    """Send `count` requests at once, and ask for health until they are over."""
    outcomes = Counter(dict.fromkeys(["right", "refused", "lost", "wrong", "unhealthy"], 0))
    seconds = {"refusal": [0], "health": [0]}

    async def send(session, case):
        started = time.monotonic()
        try:
            outcomes["right" if await _is_answered_rightly(session, [case], False) else "wrong"] += 1
        except aiohttp.ClientResponseError as error:
            outcomes["refused" if error.status == 429 and "Retry-After" in error.headers else "lost"] += 1
            seconds["refusal"].append(time.monotonic() - started)
        except (aiohttp.ClientError, TimeoutError):
            outcomes["lost"] += 1

    async def burst():
        async with _session(server) as session:
            await asyncio.gather(*(send(session, cases[n % len(cases)]) for n in range(count)))

    # On another thread, so that health does not queue behind the burst's own event loop.
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(asyncio.run, burst())
        while not sending.done():
            started = time.monotonic()
            outcomes["unhealthy"] += server.get("/health").status_code != 200
            seconds["health"].append(time.monotonic() - started)
            time.sleep(0.05)
        sending.result()
    return {"sent": count, **outcomes} | {
        f"slowest_{name}_s": round(max(all), 2) for name, all in seconds.items()
    }


def small_beside_huge(server, cases):
    """Ask one small question while a request of 4,000 long instances runs."""
    (instance, text), huge = cases[0], {"prompt": "a", "max_tokens": 400, "ignore_eos": True}
    with open_request(server, {"instances": [huge] * 4000}):
        wait_for(lambda: server.metric("marula_instances_waiting"), "the huge request")
        started = time.monotonic()
        right = server.predict([instance])[0]["text"] == text
        seconds = round(time.monotonic() - started, 2)
        return {
            "wrong": int(not right),
            "starved": int(not server.metric("marula_instances_waiting")),
            "small_s": seconds,
        }
