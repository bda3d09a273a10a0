"""Petals' stream for inference, and what our servers add to it."""

from asyncio import StreamWriter
from typing import Any

from hivemind import P2P

INFERENCE = "TransformerConnectionHandler.rpc_inference"
# The words of a server's `version` in its record. The number is that of the two fields below.
VERSION, REWINDS = "rollserve/1", "rewinds"
# In a step's metadata
START = "start_from_position"  # The session forgets its tokens from this position on, before the step.
LONG_ROPE = "long_rope"  # as in `Chunk`


def send(writer: StreamWriter, message: Any, marker: bytes = P2P.MESSAGE_MARKER) -> None:
    """In one write. hivemind makes three, each of which wakes both daemons and may be a packet of its own."""
    data = message.SerializeToString()
    writer.write(marker + len(data).to_bytes(P2P.HEADER_LEN, P2P.BYTEORDER) + data)
