"""The worker's end of the socket."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from ..protocol.base import Message
from ..protocol.frames import FrameReader, encode

log = logging.getLogger(__name__)


class Channel:
    """Reads on a thread of its own, so that the worker notices the front end's death even in a load or a long step.

    With nobody left to serve, the process ends at once.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        connection.setblocking(True)
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        self.deliver: Callable[[Message], object] = self.inbox.put
        self._connection = connection
        self._sending = threading.Lock()
        threading.Thread(target=self._read, name="channel", daemon=True).start()

    def send(self, messages: Sequence[Message]) -> None:
        frame = encode(messages)
        with self._sending:
            try:
                self._connection.sendall(frame)
            except ConnectionError:
                os._exit(0)

    def _read(self) -> None:
        reader = FrameReader()
        try:
            while data := self._connection.recv(1 << 16):
                for message in reader.feed(data):
                    self.deliver(message)
        except ConnectionError:
            pass
        except Exception:
            log.exception("Could not read from the front end")
            os._exit(1)
        os._exit(0)
