"""`python -m rollserve_engine.worker FD` serves the front end at the other end of that socket."""

import logging
import socket
import sys

from ..protocol.messages import Load, LoadFailed, LoadProgress
from .channel import Channel

log = logging.getLogger("rollserve_engine.worker")


def main(descriptor: int) -> None:
    # The front end reads the level off the start of each line.
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(message)s", stream=sys.stderr)
    logging.getLogger("rollserve_engine").setLevel(logging.INFO)
    channel = Channel(socket.socket(fileno=descriptor))
    channel.send([LoadProgress("importing torch")])
    try:
        from ..backends import load_backend
        from ..generation.backend import LoadError
        from .loop import follow, serve
    except ImportError as error:
        channel.send([LoadFailed(f"the worker's environment is incomplete: {error}")])
        return

    request = channel.inbox.get()
    assert isinstance(request, Load)
    if request.rank:  # It would only repeat what rank 0 says.
        logging.getLogger("rollserve_engine").setLevel(logging.ERROR)
    try:
        backend = load_backend(request, lambda progress: channel.send([progress]))
    except LoadError as error:
        channel.send([LoadFailed(str(error))])
    except Exception as error:
        log.exception("The load failed")
        channel.send([LoadFailed(f"{type(error).__name__}: {error}")])
    else:
        if request.rank:
            follow(channel, backend)
        serve(channel, backend, request)


if __name__ == "__main__":
    main(int(sys.argv[1]))
