"""Embeddings of mixed lengths from 16 clients, against sentence-transformers at its best batch size."""

import base64
import json
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pydoc_data.topics import topics
from queue import SimpleQueue
from typing import Any

import numpy

from benchmarks.contenders.http_server import MODEL_NAME
from benchmarks.contenders.rollserve import Rollserve
from benchmarks.drivers.sentence_encoder import encode
from benchmarks.harness import Run, record, running_order
from benchmarks.records import Sample
from benchmarks.workspace import BenchmarkError

PART = "embeddings"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEER = "sentence-transformers"
OURS = {"rollserve, 1 text a request": 1, "rollserve, 8 texts a request": 8}
CLIENTS, TEXTS = 16, 384
WORDS = (4, 180)  # from a query to a passage that fills the model's 256 tokens
BATCH_SIZES = (4, 8, 16, 32, 64)
MIN_COSINE = 0.999
_SETTLE_SECONDS = 0.3  # The other contender's threads spin for a moment after its last forward.


def draw_texts(seed: int, count: int) -> list[str]:
    """Passages of Python's documentation, with as many of 4 to 8 words as of 90 to 180."""
    words = [word for name in sorted(topics) for word in topics[name].split() if any(map(str.isalpha, word))]
    chance, (shortest, longest) = random.Random(seed), WORDS
    lengths = [round(shortest * (longest / shortest) ** chance.random()) for _ in range(count)]
    return [" ".join(words[(start := chance.randrange(len(words) - length)) : start + length]) for length in lengths]


def measure(run: Run, model: str = MODEL, count: int = TEXTS) -> None:
    server = Rollserve("rollserve-embeddings", [f"option.model_id={model}"], "default settings", run.workspace)
    server.start()
    try:
        server.wait_until_loaded()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
            trial = draw_texts(0, count)
            best = min(BATCH_SIZES, key=lambda size: peer.submit(encode, model, trial, size).result()[0])
            _embed(server, trial[: 4 * CLIENTS], 1)
            results: dict[tuple[int, str], tuple[float, Any]] = {}
            for number, name in running_order([*OURS, PEER], run.rounds):
                texts = draw_texts(number, count)
                time.sleep(_SETTLE_SECONDS)
                results[number, name] = (
                    _embed(server, texts, OURS[name])
                    if name in OURS
                    else peer.submit(encode, model, texts, best).result()
                )
    finally:
        server.stop()
    for (number, name), (seconds, vectors) in results.items():
        cosine = _lowest_cosine(vectors, results[number, PEER][1])
        if not cosine > MIN_COSINE:
            raise BenchmarkError(f"{name}: a vector's cosine with that of {PEER} is {cosine:.5f}")
        figures = {"batch_size": float(best)} if name == PEER else {"cosine": cosine}
        record(run.results, Sample(MODEL, PART, name, number, {"texts_per_second": count / seconds, **figures}))


def _lowest_cosine(first: Any, second: Any) -> float:
    lengths = numpy.linalg.norm(first, axis=1) * numpy.linalg.norm(second, axis=1)
    return float(((first * second).sum(1) / lengths).min())


def _embed(server: Rollserve, texts: list[str], at_once: int) -> tuple[float, Any]:
    """The clients share the server's cores, so they are the lightest that Python has."""
    connections: SimpleQueue[HTTPConnection] = SimpleQueue()
    for _ in range(CLIENTS):
        connections.put(HTTPConnection(server.endpoint.host, server.endpoint.port, timeout=300))

    def ask(start: int) -> list[Any]:
        body = {"model": MODEL_NAME, "input": texts[start : start + at_once], "encoding_format": "base64"}
        connection = connections.get()
        try:
            connection.request("POST", "/v1/embeddings", json.dumps(body).encode())
            with closing(connection.getresponse()) as reply:
                document = json.load(reply)
        finally:
            connections.put(connection)
        if "data" not in document:
            raise BenchmarkError(f"the server answered {reply.status}: {document}")
        return [numpy.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in document["data"]]

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        vectors = [vector for reply in clients.map(ask, range(0, len(texts), at_once)) for vector in reply]
    seconds = time.perf_counter() - began
    while not connections.empty():
        connections.get().close()
    return seconds, numpy.stack(vectors)
