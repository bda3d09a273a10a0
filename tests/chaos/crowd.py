"""How promptly /ping answers beside a thousand open streams, and beside the largest bodies that a client may send."""

import asyncio
import json
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from urllib.parse import urlsplit

import httpx

from tests.support.scripted import expected_text
from tests.support.server import TIMEOUT, Server, body, scripted_model

from .storm import Report
from .traffic import Call, perform_all

PROMPT_PING = 0.5  # seconds; SageMaker allows 2
LARGEST = 64 << 20


def heavy_bodies():
    fill = LARGEST - 200_000
    return [
        b'{"inputs": [' + b"0," * (fill // 2),
        b'{"inputs": [' + b'"",' * (fill // 3),
        b'{"inputs": "' + b'\\"' * (fill // 2) + b'"}',
        b'{"inputs": "' + b'\\"abc' * 12_999_000 + b'"}',
        b'{"inputs": "a", "x": [' + b",".join([b"9" * 4000] * (fill // 4001)) + b"]}",
        json.dumps(body("é" * (fill // 2)), ensure_ascii=False).encode(),
        json.dumps(body(["é" * (fill // 512)] * 256), ensure_ascii=False).encode(),
        json.dumps(body("\u2028" * 5_999_999, 1, truncate=4, return_full_text=True, details=True)).encode(),
    ]


def send_heavy_bodies(url):
    for data in heavy_bodies():
        httpx.post(f"{url}/invocations", content=data, timeout=TIMEOUT, trust_env=False)


def ping_until(server, work):
    times = []
    while not work.done():
        started = time.monotonic()
        server.client.get("/ping").raise_for_status()
        times.append(time.monotonic() - started)
        time.sleep(0.02)
    work.result()
    return times


def describe(times):
    return f"median {statistics.median(times) * 1000:.1f}, worst {max(times) * 1000:.0f}, of {len(times)}"


def run_crowd(home, streams):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    scripted_model(home / "models/m", {"option.max_rolling_batch_size": streams, "option.step_time": 0.1})
    calls = [Call(str(index), "stream", f"{index}>", 100, {}, 0) for index in range(streams)]
    with Server(home) as server, ThreadPoolExecutor(1) as pool:
        server.ready()
        work = pool.submit(asyncio.run, perform_all(calls, urlsplit(server.url).port, streams, []))
        server.wait_for_metric("running_sequences", streams)
        crowded = ping_until(server, work)
        # In a process of its own, or handling such bodies would hold up the pings on this side.
        with ProcessPoolExecutor(1, get_context("spawn")) as sender:
            heavy = ping_until(server, sender.submit(send_heavy_bodies, server.url))
    return Report(
        {
            "open streams": streams,
            "/ping among them, ms": describe(crowded),
            "/ping beside 64 MiB bodies, ms": describe(heavy),
        },
        {
            "every stream got its text": [
                call for call in calls if call.text != expected_text(call.prompt, call.length)
            ],
            f"/ping took under {PROMPT_PING} s": [seconds for seconds in crowded + heavy if seconds > PROMPT_PING],
        },
    )
