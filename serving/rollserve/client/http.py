"""Plain requests to one server, over TCP, TLS or a Unix socket, and their failures as short messages."""

import json
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

TIMEOUT = 10  # seconds: to connect, and for a request that needs no model
MAX_REASON_LENGTH = 400


class ClientError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class HttpClient:
    def __init__(self, url: str, key: str | None = None, *, insecure: bool = False, socket: str | None = None) -> None:
        """`url` ends before the path. With `socket`, requests go to that Unix socket instead of the URL's host."""
        self.url, self._key, self._socket = url, key, socket
        self.headers = {"User-Agent": "rollserve", "Content-Type": "application/json", "Accept-Encoding": "identity"}
        self.headers |= {"Authorization": f"Bearer {key}".strip()} if key else {}
        # The system's certificates, not the bundle that httpx would choose.
        self.tls = ssl.create_default_context() if url.startswith("https:") else None
        if self.tls and insecure:
            self.tls.check_hostname, self.tls.verify_mode = False, ssl.CERT_NONE

    @contextmanager
    def open(
        self, path: str, document: Mapping[str, Any] | None = None, timeout: float | None = TIMEOUT
    ) -> Iterator[httpx.Response]:
        """A reply of any status, its body unread. Leaving the block hangs up, which cancels a generation."""
        body = None if document is None else json.dumps(document).encode()
        # Without `trust_env`, a proxy variable cannot send the request and its key to another host.
        with httpx.Client(
            transport=httpx.HTTPTransport(verify=self.tls or False, uds=self._socket),
            headers=httpx.Headers(self.headers, encoding="utf-8"),
            timeout=httpx.Timeout(timeout, connect=TIMEOUT),
            trust_env=False,
        ) as client:
            try:
                with client.stream("POST" if body else "GET", self.url + path, content=body) as reply:
                    yield reply
            except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL) as error:
                raise self.connect_error(_system_error(error)) from error
            except httpx.RequestError as error:
                raise ClientError(f"the connection to {self.url} broke: {self.reason(str(error))}") from error

    def read(self, path: str, document: Mapping[str, Any] | None = None, timeout: float = TIMEOUT) -> bytes:
        """The body of a reply with status 200."""
        with self.open(path, document, timeout) as reply:
            if reply.status_code != 200:
                raise self.status_error(reply.status_code, reply.read())
            return reply.read()

    def connect_error(self, error: BaseException) -> ClientError:
        if isinstance(error, ssl.SSLCertVerificationError):
            return ClientError(f"cannot trust {self.url}: {error.verify_message}; --insecure accepts its certificate")
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return ClientError(f"no server answers at {self.url}: {cause}")

    def status_error(self, status: int, body: bytes) -> ClientError:
        text = body.decode(errors="replace")
        try:
            reason = self.reason(json.loads(text))
        except ValueError:
            reason = self.reason(text)
        hint = "; give a key with --api-key or SERVING_API_KEY" if status == 401 and not self._key else ""
        return ClientError(f"the server answered {status}: {reason or 'no reason given'}{hint}", status)

    def reason(self, error: object) -> str:
        """One short line from an error document, without the key, which some servers repeat."""
        while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
            error = inner
        text = str(error).replace(self._key, "***") if self._key else str(error)
        return " ".join(text.split())[:MAX_REASON_LENGTH]


def _system_error(error: BaseException) -> BaseException:
    """The socket's or TLS's own error, which httpx wraps twice."""
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return error
