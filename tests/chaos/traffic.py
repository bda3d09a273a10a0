"""The kinds of client, and what each must get."""

import asyncio
import http.client
import io
import json
import socket
from dataclasses import dataclass
from types import SimpleNamespace

MIX = {"stream": 45, "buffered": 15, "openai": 12, "bad": 12, "hang-up": 10, "slow reader": 5.8, "never reads": 0.2}
GOOD = ("stream", "buffered", "openai", "slow reader")
BAD_BODIES = [
    b'{"inputs": ',
    b'{"inputs": []}',
    b'{"inputs": "a", "parameters": {"top_p": 7}}',
    b'{"inputs": "a", "parameters": {"stop_token_ids": [999999]}}',
    b'{"inputs": ' + b"[" * 999,
    json.dumps({"inputs": "too long " * 5000}).encode(),
]
# More than the system buffers for a client, so that the server is left holding some.
UNREAD_BYTES = 5_000_000


@dataclass
class Call:
    id: str
    kind: str
    prompt: str
    length: int
    sampling: dict
    dice: float
    text: str | None = None
    endings: int = 0
    problem: str | None = None

    def encode(self):
        parameters = {"max_new_tokens": self.length, "ignore_eos": True, **self.sampling}
        path, document = (
            "/invocations",
            {"inputs": self.prompt, "parameters": parameters, "stream": self.kind != "buffered"},
        )
        if self.kind == "openai":
            path = "/v1/completions"
            document = {
                "prompt": self.prompt,
                "max_tokens": self.length,
                "ignore_eos": True,
                "stream": True,
                "temperature": 0,
                **self.sampling,
            }
        elif self.kind == "hang-up":
            document["stream"] = self.dice < 0.6
            parameters["max_new_tokens"] = 400  # so that it is still running, and would hold its blocks for long
        elif self.kind == "never reads":
            document["inputs"] = "x" * UNREAD_BYTES + self.prompt
            parameters |= {"truncate": 8, "return_full_text": True}
        data = BAD_BODIES[int(self.dice * len(BAD_BODIES))] if self.kind == "bad" else json.dumps(document).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nX-Request-Id: {self.id}\r\n"
        return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data

    def judge(self, raw):
        reply = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: io.BytesIO(raw)))
        try:
            reply.begin()
            content = reply.read().decode()
        except http.client.HTTPException as error:
            self.problem = f"the reply was cut off: {error!r}"
            return
        if reply.status != 200 or self.kind == "bad":
            self.endings = 1
            if (self.kind, reply.status) != ("bad", 424):
                self.problem = f"status {reply.status}: {content}"
            return
        records = [
            json.loads(line.removeprefix("data: ")) for line in content.split("\n") if line not in ("", "data: [DONE]")
        ]
        ends = [
            bool(r.keys() & {"generated_text", "error"} or r.get("choices", [{}])[0].get("finish_reason"))
            for r in records
        ]
        self.endings = sum(ends) if ends[-1] else 0
        if "error" in records[-1]:
            self.problem = str(records[-1]["error"])
        elif self.kind == "buffered":
            self.text = records[0]["generated_text"]
        else:
            self.text = "".join(
                r["choices"][0]["text"] if self.kind == "openai" else r["token"]["text"] for r in records
            )


async def perform(call, port, left_open):
    loop = asyncio.get_running_loop()
    connection = socket.socket()
    connection.setblocking(False)
    if call.kind in ("slow reader", "never reads"):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    await loop.sock_connect(connection, ("127.0.0.1", port))
    await loop.sock_sendall(connection, call.encode())
    if call.kind == "never reads":  # It is for the server to end this one.
        left_open.append(connection)
        return
    with connection:
        if call.kind == "hang-up":
            await (loop.sock_recv(connection, 1) if call.dice < 0.4 else asyncio.sleep(call.dice / 20))
            return
        raw = bytearray()
        while part := await loop.sock_recv(connection, 256 if call.kind == "slow reader" else 1 << 16):
            raw += part
            if call.kind == "slow reader":
                await asyncio.sleep(0.02)
    call.judge(bytes(raw))


async def perform_all(calls, port, clients, left_open, finished=lambda: None):
    pending = iter(calls)

    async def client():
        for call in pending:
            await perform(call, port, left_open)
            finished()

    await asyncio.gather(*(client() for _ in range(clients)))
