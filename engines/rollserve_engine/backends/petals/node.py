"""`python -m ...node ROLE` is one process of `rollserve swarm`: the bootstrap peer, a server, a lookup, or the
forward of today's transformers that the servers are checked against.

It reads its arguments as one line of JSON, and lives until its input closes. Its reports are lines of JSON.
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
from pathlib import Path
from typing import Any, NoReturn

from ...generation.backend import LoadError
from . import shims
from .swarm import Unreachable

EXIT_TIMEOUT = 3


class Parent:
    """Pipes to `rollserve swarm`. Not buffered files: Petals forks, and a child would inherit their locks."""

    def __init__(self) -> None:
        self.on_exit: Callable[[], object] = lambda: None
        self._reports = os.dup(1)
        os.dup2(2, 1)
        self._arguments, self._received = b"", threading.Event()
        threading.Thread(target=self._listen, args=(os.dup(0),), daemon=True).start()

    def arguments(self) -> Any:
        self._received.wait()
        return json.loads(self._arguments)

    def report(self, **fields: object) -> None:
        with open(self._reports, "w", closefd=False) as pipe:
            print(json.dumps(fields), file=pipe)

    def _listen(self, descriptor: int) -> None:
        while data := os.read(descriptor, 1 << 16):
            self._arguments += data
            if data.endswith(b"\n"):
                self._received.set()
        thread = threading.Thread(target=self.on_exit, daemon=True)
        thread.start()
        thread.join(EXIT_TIMEOUT)
        _end()


def _end() -> NoReturn:
    """Kill this process group. Petals' own shutdown can hang, and can leave its daemons behind."""
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


async def _bootstrap(parent: Parent) -> None:
    from hivemind.dht import DHTNode

    arguments = parent.arguments()
    node = await DHTNode.create(
        host_maddrs=[arguments["listen"]], identity_path=arguments["identity"], **shims.NO_NAT_OR_RELAY
    )
    parent.report(addresses=[str(address) for address in await node.get_visible_maddrs()])
    await node.p2p._child.wait()
    raise LoadError("its libp2p daemon has ended")


async def _list_models(parent: Parent) -> None:
    from .network import PetalsNetwork

    arguments = parent.arguments()
    network = PetalsNetwork(arguments["peers"], arguments["timeout"])
    await network.join()
    models = {}
    for prefix, blocks in (await network.models()).items():
        models[prefix] = {"blocks": blocks, "servers": list(map(asdict, await network.find_servers(prefix, blocks)))}
    await network.leave()
    parent.report(models=models)


def _record_reference(parent: Parent) -> None:
    from .model.forward import record_reference
    from .server.arguments import choose_device

    arguments = parent.arguments()
    device = choose_device(arguments["device"])
    int4_threads = arguments["threads"] if arguments["int4"] and device == "cpu" else 0
    part = Path(arguments["path"]), range(*arguments["blocks"]), arguments["dtype"], device
    if reference := record_reference(*part, int4_threads, lambda block: parent.report(block=block)):
        reference.save(Path(arguments["folder"]))
    parent.report(rounds=bool(reference and device == "cpu" and not reference.quantized))


def _serve(parent: Parent) -> None:
    from .model.reference import Reference
    from .server import fused, stock
    from .server.arguments import ServerArguments

    def on_ready(peer: str, go_offline: Callable[[], object]) -> None:
        parent.on_exit = go_offline
        parent.report(peer=peer)

    def on_loading(block: int) -> None:
        parent.report(loading=block)

    arguments = ServerArguments(**parent.arguments())
    if reference := Reference.find(Path(arguments.reference)):
        fused.serve(arguments, reference, on_loading, on_ready)
    else:
        stock.serve(arguments, on_loading, on_ready)


def main(role: str) -> None:
    parent = Parent()
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("rollserve_engine").setLevel(logging.INFO)
    try:
        if role == "reference":
            _record_reference(parent)
            _end()
        shims.apply("INFO")
        if role == "server":
            _serve(parent)
        else:
            asyncio.run({"bootstrap": _bootstrap, "list_models": _list_models}[role](parent))
    except (LoadError, Unreachable) as error:
        parent.report(error=str(error))
    except Exception as error:
        logging.exception("The node failed")
        parent.report(error=f"{type(error).__name__}: {error}")
    _end()


if __name__ == "__main__":
    main(sys.argv[1])
