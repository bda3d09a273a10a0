"""`python -m rollserve_engine.worker FD` serves the front end at the other end of that socket."""

import logging
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from ..metadata.machine import is_out_of_memory
from ..protocol.config import EngineConfig, Preload
from ..protocol.control import StartupFailed
from .channel import Channel
from .process import guard_process_group, start_logging
from .startup import StartupError, preload, start_backend

log = logging.getLogger("rollserve_engine.worker")


def _load(channel: Channel, config: EngineConfig) -> Callable[[], NoReturn]:
    """Gives the loop to run from then on."""
    if config.handling:
        from .invoke.startup import load_handler

        return load_handler(channel, config, config.handling)
    backend = start_backend(channel, config)
    from .loop import follow, serve

    return partial(follow, channel, backend) if config.rank else partial(serve, channel, backend, config)


def main(descriptor: int) -> None:
    start_logging()
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # Transformers would download code that nobody has named, and run it.
    channel = Channel(socket.socket(fileno=descriptor))
    guard_process_group()
    config = channel.inbox.get()
    if isinstance(config, Preload):
        preload()
        config = channel.inbox.get()
    assert isinstance(config, EngineConfig)
    if config.rank:  # It would only repeat what rank 0 says.
        logging.getLogger("rollserve_engine").setLevel(logging.ERROR)
    try:
        run = _load(channel, config)
    except StartupError as error:
        channel.send([StartupFailed(str(error), error.out_of_memory)])
    except Exception as error:
        if not is_out_of_memory(error):  # Where it ran out tells nothing.
            log.exception("The load failed")
        channel.send([StartupFailed(f"{type(error).__name__}: {error}", is_out_of_memory(error))])
    else:
        try:
            run()
        except SystemExit as error:
            log.exception("The handler ended the process")
            os._exit(error.code if isinstance(error.code, int) else 1)
        except BaseException:
            log.exception("The worker cannot go on")
    os._exit(1)  # Python would wait for whatever threads a library has started.


if __name__ == "__main__":
    main(int(sys.argv[1]))
