"""`python -m ...node ROLE` is one process of `rollserve swarm`: the bootstrap peer, a server, or a survey.

It reads one line of JSON, its order, and lives until its input closes. Its reports are lines of JSON.
"""

import asyncio
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NoReturn

from ...generation.backend import LoadError
from . import shims
from .swarm import Unreachable

FAREWELL_SECONDS = 3


class Parent:
    """Plain descriptors, since Petals forks, and a child would inherit the lock of a buffered file."""

    def __init__(self) -> None:
        self.farewell: Callable[[], object] = lambda: None
        self._reports = os.dup(1)
        os.dup2(2, 1)
        self._order, self._ordered = b"", threading.Event()
        threading.Thread(target=self._listen, args=(os.dup(0),), daemon=True).start()

    def order(self) -> Any:
        self._ordered.wait()
        return json.loads(self._order)

    def tell(self, **report: object) -> None:
        with open(self._reports, "w", closefd=False) as pipe:
            print(json.dumps(report), file=pipe)

    def _listen(self, descriptor: int) -> None:
        while data := os.read(descriptor, 1 << 16):
            self._order += data
            if data.endswith(b"\n"):
                self._ordered.set()
        farewell = threading.Thread(target=self.farewell, daemon=True)
        farewell.start()
        farewell.join(FAREWELL_SECONDS)
        _end()


def _end() -> NoReturn:
    """With all that it has started. Petals' own shutdown can hang, and can leave its daemons behind."""
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


async def _bootstrap(parent: Parent) -> None:
    from hivemind.dht import DHTNode

    order = parent.order()
    node = await DHTNode.create(host_maddrs=[order["listen"]], identity_path=order["identity"], **shims.NO_NAT_OR_RELAY)
    parent.tell(addresses=[str(address) for address in await node.get_visible_maddrs()])
    await node.p2p._child.wait()
    raise LoadError("its libp2p daemon has ended")


async def _survey(parent: Parent) -> None:
    from .network import PetalsNetwork

    order = parent.order()
    network = PetalsNetwork(order["peers"], order["timeout"])
    await network.join()
    models = {}
    for prefix, blocks in (await network.models()).items():
        models[prefix] = {"blocks": blocks, "servers": list(map(asdict, await network.holders(prefix, blocks)))}
    await network.leave()
    parent.tell(models=models)


def _serve(parent: Parent) -> None:
    from .server import serve

    def on_ready(peer: str, go_offline: Callable[[], object]) -> None:
        parent.farewell = go_offline
        parent.tell(peer=peer)

    serve(parent.order(), lambda block: parent.tell(loading=block), on_ready)


def main(role: str) -> None:
    parent = Parent()
    logging.basicConfig(format="%(levelname)s %(message)s")
    try:
        shims.apply("INFO")
        if role == "server":
            _serve(parent)
        else:
            asyncio.run({"bootstrap": _bootstrap, "survey": _survey}[role](parent))
    except (LoadError, Unreachable) as error:
        parent.tell(error=str(error))
    except Exception as error:
        logging.exception("The node failed")
        parent.tell(error=f"{type(error).__name__}: {error}")
    _end()


if __name__ == "__main__":
    main(sys.argv[1])
