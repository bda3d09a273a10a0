"""AWS's event-stream framing, which SageMaker's gateway puts around a container's chunks."""

import json
import struct
import zlib

STRING = 7


def _message(headers: dict[str, str], payload: bytes) -> bytes:
    block = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), STRING, len(value)) + value.encode()
        for name, value in headers.items()
    )
    lengths = struct.pack(">II", 16 + len(block) + len(payload), len(block))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + block + payload
    return message + struct.pack(">I", zlib.crc32(message))


def payload_part(data: bytes) -> bytes:
    headers = {":message-type": "event", ":event-type": "PayloadPart", ":content-type": "application/octet-stream"}
    return _message(headers, data)


def stream_error(message: str, code: str) -> bytes:
    headers = {":message-type": "exception", ":exception-type": "ModelStreamError", ":content-type": "application/json"}
    return _message(headers, json.dumps({"Message": message, "ErrorCode": code}).encode())
