"""Where a server is, and plain requests to it."""

import json
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

from ..urls import DEFAULT_PORTS, hide_credentials

SECONDS = 10  # to connect, and for a question that needs no model
LONGEST_REASON = 400
_ROUTE = re.compile(r"(/chat)?/completions$")
_VERSION = re.compile(r"/v\d+[a-z\d]*(?=/|$)")


class ClientError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Endpoint:
    def __init__(self, url: str, key: str | None = None, *, insecure: bool = False) -> None:
        """`url` may lack its scheme, and may end at the host, at `/v1` or at a completions route."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self.host = (parts.hostname or "").encode("idna").decode()
            self.port = parts.port or DEFAULT_PORTS[parts.scheme]
            if parts.scheme not in DEFAULT_PORTS or not re.fullmatch(r"[\w.:%-]+", self.host):
                raise ValueError(url)
        except (KeyError, ValueError):
            shown = hide_credentials(url if "://" in url else f"http://{url}")
            raise ClientError(f"{shown!r} is not an http or https URL, such as http://127.0.0.1:8080") from None
        if "@" in parts.netloc or parts.query:
            raise ClientError("the URL may hold no user, password or query; give a key with --api-key")
        if key and not (key.isascii() and key.isprintable()):
            raise ClientError("the API key may hold only printable ASCII characters")
        path = _ROUTE.sub("", quote(parts.path.rstrip("/"), safe="/%:@"))
        self.prefix = path if _VERSION.search(path) else f"{path}/v1"
        self.url = f"{parts.scheme}://{parts.netloc}"
        self.tls = _tls_context(insecure) if parts.scheme == "https" else None
        authority = (f"[{self.host}]" if ":" in self.host else self.host) + (f":{parts.port}" if parts.port else "")
        self.headers = {"Host": authority, "User-Agent": "rollserve", "Content-Type": "application/json"}
        self.headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._key = key

    @contextmanager
    def open(
        self, path: str, document: Mapping[str, Any] | None = None, timeout: float | None = SECONDS
    ) -> Iterator[HTTPResponse]:
        """A reply of any status. Leaving the block hangs up, which is how a generation is cancelled."""
        if self.tls:
            connection: HTTPConnection = HTTPSConnection(self.host, self.port, timeout=SECONDS, context=self.tls)
        else:
            connection = HTTPConnection(self.host, self.port, timeout=SECONDS)
        with closing(connection):
            try:
                connection.connect()
            except OSError as error:
                raise self.unreachable(error) from error
            connection.sock.settimeout(timeout)
            try:
                body = None if document is None else json.dumps(document).encode()
                connection.request("POST" if body else "GET", path, body, self.headers)
                with connection.getresponse() as reply:
                    yield reply
            except (OSError, HTTPException) as error:
                raise ClientError(f"the connection to {self.url} broke: {self.reason(str(error))}") from error

    def fetch(self, route: str, document: Mapping[str, Any] | None = None, timeout: float = SECONDS) -> Any:
        """The JSON of a route under the API's prefix."""
        with self.open(self.prefix + route, document, timeout) as reply:
            status, body = reply.status, reply.read()
        if status != 200:
            raise self.refusal(status, body)
        try:
            return json.loads(body)
        except ValueError:
            raise ClientError(f"{self.url}{self.prefix}{route} did not answer with JSON") from None

    def only_model(self) -> str:
        try:
            names = [str(entry["id"]) for entry in self.fetch("/models")["data"]]
        except (KeyError, TypeError):
            raise ClientError(f"{self.url} gave no list of models; name one with --model") from None
        except ClientError as error:
            if error.status != 404:
                raise
            raise ClientError(f"{self.url} has no {self.prefix}/models; check the URL, or give --model") from error
        if not names:
            raise ClientError(f"{self.url} has no models")
        if len(names) > 1:
            raise ClientError(f"choose a model with --model: {self.reason(', '.join(names))}")
        return names[0]

    def loading_phase(self, model: str) -> str | None:
        """What a rollserve that is still loading the model is doing. Other servers do not say."""
        try:
            with self.open(self.prefix.removesuffix("/v1") + "/ping") as reply:
                states = json.load(reply)
            (state,) = [one for title, one in states.items() if len(states) == 1 or title.partition(":")[0] == model]
            return str(state["phase"] or "starting") if state["status"] == "PENDING" else None
        except (ClientError, ValueError, AttributeError, KeyError, TypeError):
            return None

    def unreachable(self, error: OSError) -> ClientError:
        if isinstance(error, ssl.SSLCertVerificationError):
            return ClientError(f"cannot trust {self.url}: {error.verify_message}; --insecure accepts its certificate")
        return ClientError(f"no server answers at {self.url}: {error.strerror or str(error) or type(error).__name__}")

    def refusal(self, status: int, body: bytes) -> ClientError:
        text = body.decode(errors="replace")
        try:
            reason = self.reason(json.loads(text))
        except ValueError:
            reason = self.reason(text)
        hint = "; give a key with --api-key or ROLLSERVE_API_KEY" if status == 401 and not self._key else ""
        return ClientError(f"the server answered {status}: {reason or 'no reason given'}{hint}", status)

    def reason(self, error: object) -> str:
        """One short line from an error document, without the key, which some servers repeat."""
        while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
            error = inner
        text = str(error).replace(self._key, "***") if self._key else str(error)
        return " ".join(text.split())[:LONGEST_REASON]


def _tls_context(insecure: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
