"""Loads a handler: imports the entry point, and makes the warm-up call."""

import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ...handlers import service
from ...handlers.context import context
from ...handlers.djl.inputs import WarmUpInput
from ...handlers.djl.outputs import Output
from ...handlers.djl.sessions import SessionManager
from ...handlers.entry_point import EntryPoint, load_entry_point
from ...handlers.errors import OUT_OF_MEMORY, HandlerError, describe, status_of
from ...handlers.replies import reply_of
from ...protocol.config import EngineConfig, HandlerConfig
from ...protocol.control import LoadProgress, Ready
from ..channel import Channel
from ..formatted_jobs import FormattedJobs
from ..process import log_as_djl_does
from ..startup import StartupError, start_backend
from .async_calls import AsyncCalls
from .calls import Calls, SerialCalls, traceback_if_stuck
from .interleaved_calls import InterleavedCalls

if TYPE_CHECKING:
    from ...generation.backend import Backend

log = logging.getLogger(__name__)

TOO_LATE = "in rolling mode the service must be initialized in the warm-up call, for which inputs.is_empty() is true"


class EngineStarter:
    """In rolling mode the back end is loaded when a service is initialized, with what the user's code gave it."""

    def __init__(self, channel: Channel, config: EngineConfig) -> None:
        self._channel, self._config = channel, config
        self.backend: Backend | None = None
        self.too_late = False

    def __call__(self, properties: Mapping[str, Any]) -> Any:
        if self.backend is None:
            if self.too_late:
                raise HandlerError(TOO_LATE)
            path = str(properties.get("model_id") or self._config.model_path)
            if not Path(path).exists() and not self._config.backend_class:
                from huggingface_hub import snapshot_download

                self._channel.send([LoadProgress(f"downloading {path}")])
                path = snapshot_download(path, revision=properties.get("revision"))
            adapter = properties.get("adapter_path")
            self.backend = start_backend(self._channel, replace(self._config, model_path=path, adapter_path=adapter))
        context.tokenizer = self.backend.tokenizer
        return self.backend.tokenizer.original


def _join_ranks(channel: Channel, config: EngineConfig) -> object:
    """What torchrun would set up. The store is ours, since torch's own would listen on every interface."""
    from ...backends.deepspeed.group import interface_of, open_store

    store: Any = open_store(config, lambda rendezvous: channel.send([rendezvous]))
    os.environ.setdefault("LOCAL_RANK", str(config.rank))
    os.environ.update(RANK=str(config.rank), WORLD_SIZE=str(config.ranks), MASTER_ADDR=config.host)
    os.environ.update(MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface_of(config.host))
    return store


def _warm_up_input(config: EngineConfig, handling: HandlerConfig) -> WarmUpInput:
    inputs = WarmUpInput()
    device = config.device.removeprefix("cuda:") if config.device != "cpu" else "-1"
    inputs.properties.update(handling.properties, model_dir=handling.directory, device_id=device)
    inputs.properties.setdefault("handler", handling.function or "handle")
    if handling.distributed:
        inputs.properties["tensor_parallel_degree"] = config.ranks
    elif inputs.properties.get("tensor_parallel_degree") == "max":
        inputs.properties["tensor_parallel_degree"] = str(1 + len(config.split_over))
    if "://" in inputs.properties.get("model_id", ""):  # The server has downloaded it.
        inputs.properties["model_id"] = config.adapter_path or config.model_path
    context.configured = dict(inputs.properties)
    if handling.has_checkpoint:
        context.fetched = {"model_id": config.model_path, "adapter_path": config.adapter_path}
    return inputs


def _warm_up(calls: Calls, entry: EntryPoint, handling: HandlerConfig, inputs: WarmUpInput) -> None:
    function = entry.function_for(inputs)
    try:
        result = calls.wait_for(function(inputs))
        if isinstance(result, Output) and result.code >= 300:
            reason = reply_of(0, result).error or result.message
            raise StartupError(
                f"the handler answered its warm-up call with {result.code}: {reason}",
                out_of_memory=result.code == OUT_OF_MEMORY,
            )
    except Exception as error:
        # DJL makes no warm-up call to an async handler that stands before its own, so many do not expect one.
        unexpected = not inputs.recognized and (inputs.body_read or handling.falls_through)
        out_of_memory = error.out_of_memory if isinstance(error, StartupError) else status_of(error) == OUT_OF_MEMORY
        if out_of_memory or not (unexpected and inspect.iscoroutinefunction(function)):
            raise
        log.warning("The handler took the empty warm-up call for a request, and failed: %s", describe(error))
    if handling.falls_through:
        service.handle(inputs)


def _startup_error(error: BaseException, doing: str) -> StartupError:
    if isinstance(error, HandlerError) or type(error).__name__ == "LoadError":  # Its module would import torch.
        return StartupError(str(error))
    log.error("The handler failed while %s", doing, exc_info=error)
    reason = describe(error).removeprefix(f"{type(error).__name__}: ")
    message = f"the handler raised {type(error).__name__} while {doing}: {reason}"
    return StartupError(message, out_of_memory=status_of(error) == OUT_OF_MEMORY)


def _calls_class(handling: HandlerConfig) -> type[Calls]:
    if handling.mode == "async":
        return AsyncCalls
    # A user's code is promised one call at a time, on the main thread.
    return InterleavedCalls if handling.mode == "plain" and not handling.entry else SerialCalls


def load_handler(channel: Channel, config: EngineConfig, handling: HandlerConfig) -> Callable[[], NoReturn]:
    os.environ.setdefault("OMP_NUM_THREADS", str(config.threads))
    if handling.entry:
        log_as_djl_does()
    else:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Torch's idle threads would spin on our kernels' cores.
    starter = EngineStarter(channel, config)
    context.start_engine = starter if handling.mode == "rolling" else None
    context.built_in_only = not handling.entry
    SessionManager.configured = handling.sessions
    calls = _calls_class(handling)(channel, config, handling)
    calls.store = _join_ranks(channel, config) if handling.distributed else None
    doing = f"importing {Path(handling.entry).name}" if handling.entry else "loading the model"
    try:
        channel.send([LoadProgress(doing)])
        with traceback_if_stuck(handling.load_timeout if handling.function else None):
            calls.entry = entry = load_entry_point(handling)
            context.input_formatter, context.output_formatter = entry.input_formatter, entry.output_formatter
            channel.send([LoadProgress(doing := "making the warm-up call" if entry.own else "loading the model")])
            _warm_up(calls, entry, handling, _warm_up_input(config, handling))
    except StartupError:
        raise
    except (Exception, SystemExit) as error:
        raise _startup_error(error, doing) from error
    if starter.backend:
        return partial(_serve_with_engine, channel, config, starter.backend, calls)
    starter.too_late = True
    if context.start_engine and config.ranks > 1:  # The other ranks start only with the service.
        raise StartupError(TOO_LATE)
    if entry.output_formatter and not entry.own:
        log.warning("The output formatter has no effect: it is for rolling mode, and this model is in plain mode")
    what = f"the handler of {Path(handling.entry or '').name}" if entry.own else service.service.description
    ready = Ready(f"{handling.mode} mode, {what}", input_limit=0 if entry.own else service.service.input_limit)
    return partial(_serve_calls, channel, calls, ready)


def _serve_calls(channel: Channel, calls: Calls, ready: Ready) -> NoReturn:
    channel.deliver = calls.take
    channel.send([ready])
    calls.run()


def _serve_with_engine(channel: Channel, config: EngineConfig, backend: "Backend", calls: Calls) -> NoReturn:
    """The handler keeps the main thread, as DJL promises it."""
    from ..loop import follow, serve

    if config.rank:
        follow(channel, backend)
    calls.sends_heartbeats = False
    calls.formatted = FormattedJobs(calls.handling.async_style)
    if context.output_formatter:
        calls.formatted.convention_of(context.output_formatter)

    def step() -> None:
        try:
            serve(channel, backend, config, calls.take, calls.formatted)
        except BaseException:
            log.exception("The worker cannot go on")
            sys.stderr.flush()
            os._exit(1)

    threading.Thread(target=step, name="steps", daemon=True).start()
    calls.run()
