"""An OpenAI-compatible server that is not ours, on loopback. A test says how it answers."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


def event(*choices, **rest):
    return f"data: {json.dumps({'choices': choices, **rest})}\n\n".encode()


def usage(new_tokens, *choices):
    return event(*choices, usage={"prompt_tokens": 5, "completion_tokens": new_tokens})


@contextlib.contextmanager
def foreign_server(answer):
    """`answer(request)` gives a status, a body and perhaps headers. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*((200, b'{"data": [{"id": "theirs"}]}') if self.path == "/v1/models" else (404, b"")))

        def do_POST(self):
            self.reply(*answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def reply(self, status, body, headers=None):
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for header in (headers or {}).items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
