"""Loads the model, keeps its batch full, and writes each result in its turn."""

import asyncio
import logging
import signal
import time
from contextlib import aclosing
from itertools import islice

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ...api.djl.batch_transform import run_lines
from ...api.inference import InferenceRequest
from ...artifacts.locations import Source
from ...config.properties import ConfigError
from ...config.server import ServerConfig
from ...errors import LoadFailed, ServingError
from ...http.body import Body
from ...http.context import RequestContext
from ...metrics import Metrics
from ...models.model import Model, Origin, ServerContext
from ...models.store import locate, startup_sources
from ...replicas.launcher import Launcher
from ...replicas.ray.connection import connect
from .requests import RequestsFile
from .results import ResultsFile

log = logging.getLogger("rollserve.batch")

SOME_FAILED = 3
LOG_INTERVAL = 10  # where there is no terminal to draw a bar on


def choose_source(config: ServerConfig, wanted: str | None) -> Source:
    sources: list[Source] = []
    if (config.home / config.settings.model_store).is_dir() or not wanted:
        sources, findings = startup_sources(config, ["ALL"], on_demand=False)
        for finding in findings if sources or not wanted else ():
            log.log(finding.level, "%s", finding)
    if wanted:
        return next((source for source in sources if source.name == wanted), None) or locate(wanted, config.home)
    if len(sources) != 1:
        names = ", ".join(source.name for source in sources) or "none"
        raise ConfigError(f"name a model with -m: a directory, a hub id, or one of the store's ({names})")
    return sources[0]


async def _run_requests(model: Model, requests: RequestsFile, results: ResultsFile) -> None:
    await model.load()
    own_handler = (await model.spec()).plan.has_own_handler
    total, tokens = sum(1 for _ in requests.lines(own_handler)), 0
    results.begin()
    if results.done:
        log.info("Resuming after %d of %d request(s)", results.done, total)
    inference = InferenceRequest(Body(b""), RequestContext("batch"), {"accept": "application/json"})
    lines = islice(requests.lines(own_handler), results.done, None)
    console, started = Console(stderr=True), time.monotonic()
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar, logged_at = progress.add_task("", total=total, completed=results.done), started
        async with aclosing(run_lines(model, inference, lines)) as finished:
            async for result in finished:
                results.write(result.line)
                tokens, now = tokens + result.tokens, time.monotonic()
                state = f"{results.failed} failed" + (f", {tokens / (now - started):.0f} tokens/s" if tokens else "")
                progress.update(bar, advance=1, description=state)
                if progress.disable and now - logged_at > LOG_INTERVAL:
                    log.info("%d of %d done, %s", results.done, total, state)
                    logged_at = now


async def run_batch(config: ServerConfig, source: Source, requests: RequestsFile, results: ResultsFile) -> int:
    """The exit status."""
    launcher = await connect(config.settings.ray_address) if config.settings.ray_address else Launcher()
    model = Model(source, Origin.STARTUP, ServerContext(config, launcher, Metrics(), lambda: None))
    running, signals = asyncio.create_task(_run_requests(model, requests, results)), []

    def interrupt(number: int) -> None:
        signals.append(number)
        running.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    try:
        await running
    except (asyncio.CancelledError, ServingError, OSError) as error:
        why = (
            "Interrupted" if signals else "The model failed" if isinstance(error, LoadFailed) else f"Stopped ({error})"
        )
        log.error("%s after %d request(s); the same command, without --overwrite, carries on", why, results.done)
        return 128 + signals[0] if signals else 1
    finally:
        await model.close("the batch has ended", 0)
    results.finish()
    log.info("%d request(s) done, of which %d failed", results.done, results.failed)
    return SOME_FAILED if results.failed else 0
