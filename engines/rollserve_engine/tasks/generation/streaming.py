"""Turns `generate()`, which calls back, into an iterator, which is called."""

import queue
import threading
from collections.abc import Iterator, Sequence

from .completion import Prompt
from .generator import Generator


class Closed(Exception):
    """Unwinds `generate()` when nobody reads any more."""


def stream(generator: Generator, prompts: Sequence[Prompt], first: list[str] | None = None) -> Iterator[list[str]]:
    """Each step's new text for each prompt, after `first`. The model stays at most one step ahead of the reader."""
    if first:
        yield first
    completions = generator.start(prompts)
    sent = [0] * len(completions)
    steps: queue.SimpleQueue[list[str] | BaseException | None] = queue.SimpleQueue()
    go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def stepped() -> None:
        steps.put([completion.text[length:] for completion, length in zip(completions, sent, strict=True)])
        sent[:] = [len(completion.text) for completion in completions]
        if not go_on.get():
            raise Closed

    def work() -> None:
        try:
            generator.complete(completions, stepped)
            steps.put(None)
        except BaseException as error:
            steps.put(error)

    thread = threading.Thread(target=work, name="generate", daemon=True)
    thread.start()
    try:
        while (step := steps.get()) is not None:
            if isinstance(step, BaseException):
                raise step
            go_on.put(True)
            yield step
    finally:
        go_on.put(False)
        thread.join()
