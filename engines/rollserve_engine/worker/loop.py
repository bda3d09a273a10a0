"""The step loop: it takes messages, runs the engine's steps, and sends their events. Tokenizing is on side threads."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import Empty
from typing import TYPE_CHECKING, NoReturn

import torch

from ..generation.backend import Backend
from ..generation.engine import Engine
from ..generation.guide import GrammarError
from ..generation.input_processor import InvalidPrompt, PromptTooLong, tokenize_request
from ..grammars.compiler import GrammarCompiler, opens_thinking
from ..protocol.base import Message
from ..protocol.config import EngineConfig
from ..protocol.control import Ready, SetThreads
from ..protocol.generate import Cancel, Failed, Generate, Tokenize
from .adapter_cache import AdapterCache
from .channel import Channel
from .pending_jobs import GuidedGenerate, GuidedJobs
from .process import trim_memory

if TYPE_CHECKING:
    from .formatted_jobs import FormattedJobs

log = logging.getLogger(__name__)

TOKENIZER_THREADS = 4  # so that a huge prompt does not hold up the small ones behind it
COMPILER_THREADS = 4  # the same for grammars, which must not hold up the prompts that have none


def _tokenize(request: Tokenize, backend: Backend, grammars: GrammarCompiler) -> Message:
    try:
        answer = tokenize_request(request, backend)
        answer.thinking = opens_thinking(request.parameters, answer.prompt_ids[0], backend.tokenizer)
        if request.parameters.constraint:
            grammars.check(request.parameters, answer.prompt_ids[0])
        return answer
    except (InvalidPrompt, GrammarError) as error:
        return Failed(request.id, str(error), bad_request=True, too_long=isinstance(error, PromptTooLong))
    except Exception as error:
        log.exception("Tokenizing failed")
        return Failed(request.id, f"tokenizing failed: {error}")


@torch.inference_mode()
def serve(
    channel: Channel,
    backend: Backend,
    config: EngineConfig,
    intercept: Callable[[Message], bool] = lambda message: False,
    formatted: "FormattedJobs | None" = None,
) -> NoReturn:
    """With a user's handler, `intercept` takes its messages, and `formatted` applies its output formatter."""
    engine = Engine(backend, config.max_batch_size, config.prefix_caching)
    tokenizers = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer")
    compilers, grammars = ThreadPoolExecutor(COMPILER_THREADS, "compiler"), GrammarCompiler(backend)

    def deliver(message: Message) -> None:
        """On the channel's thread."""
        if isinstance(message, Tokenize):
            threads = compilers if message.parameters.constraint else tokenizers
            threads.submit(lambda: channel.send([_tokenize(message, backend, grammars)]))
        elif not intercept(message):
            channel.inbox.put(message)

    def apply(message: Message) -> None:
        # The grammar is awaited first, then the adapter, which could be evicted while its job waited.
        if guided.take(message) or (adapters and adapters.take(message)):
            return
        match message:
            case Generate():
                engine.add(message, message.guide if isinstance(message, GuidedGenerate) else None)
                if formatted and message.id in engine.jobs:
                    formatted.add(message, engine)
            case Cancel():
                engine.cancel(message.id)
            case SetThreads():
                backend.set_threads(message.threads)
            case _:
                raise TypeError(f"unexpected message {message!r}")

    guided = GuidedJobs(grammars, channel.inbox.put, apply, channel.send)
    adapters = None
    if config.lora:
        adapters = AdapterCache(engine, config.max_cpu_loras, channel.inbox.put, apply, channel.send)
    channel.deliver = deliver
    trim_memory()
    capacity = backend.capacity
    sizes = capacity.max_length, capacity.blocks * capacity.block_size
    channel.send([Ready(backend.description, *sizes, backend.mapped_from, backend.mapped_bytes, bool(backend.images))])

    while True:
        while not channel.inbox.empty():
            apply(channel.inbox.get())
        # First, since a formatter that fails takes its job out of the next step.
        events = formatted.apply(engine.take_events(), engine) if formatted else []
        chunks = engine.schedule()
        # One frame holds the last step's tokens and what this step starts.
        channel.send([*events, *engine.take_events(), engine.take_status()])
        if engine.jobs:
            engine.run(chunks)
            continue
        try:
            apply(channel.inbox.get(timeout=config.heartbeat))
        except Empty:
            backend.keep_alive()
            if adapters:
                adapters.evict_and_preload()


@torch.inference_mode()
def follow(channel: Channel, backend: Backend) -> NoReturn:
    """The loop of every rank but the first."""
    trim_memory()
    channel.send([Ready(backend.description, mapped_from=backend.mapped_from, mapped_bytes=backend.mapped_bytes)])
    while True:
        while not channel.inbox.empty():
            if isinstance(message := channel.inbox.get(), SetThreads):
                backend.set_threads(message.threads)
        backend.follow()
