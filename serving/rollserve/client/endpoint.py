"""An OpenAI-compatible server, found from a URL as a user types it."""

import json
import re
from urllib.parse import quote, urlsplit

from ..urls import DEFAULT_PORTS, hide_credentials
from .http import ClientError, HttpClient

_ROUTE = re.compile(r"(/chat)?/completions$")
_VERSION = re.compile(r"/v\d+[a-z\d]*(?=/|$)")


class Endpoint(HttpClient):
    def __init__(self, url: str, key: str | None = None, *, insecure: bool = False) -> None:
        """`url` may lack its scheme, and may end at the host, at `/v1` or at a completions route."""
        url = url if "://" in url else f"http://{url}"
        try:
            parts = urlsplit(url)
            self.host = (parts.hostname or "").encode("idna").decode()
            self.port = parts.port or DEFAULT_PORTS[parts.scheme]
            if parts.scheme not in DEFAULT_PORTS or not re.fullmatch(r"[\w.:%-]+", self.host):
                raise ValueError(url)
        except (KeyError, ValueError):
            shown = hide_credentials(url)
            raise ClientError(f"{shown!r} is not an http or https URL, such as http://127.0.0.1:8080") from None
        if "@" in parts.netloc or parts.query:
            raise ClientError("the URL may hold no user, password or query; give a key with --api-key")
        if key and not (key.isascii() and key.isprintable()):
            raise ClientError("the API key may hold only printable ASCII characters")
        super().__init__(f"{parts.scheme}://{parts.netloc}", key, insecure=insecure)
        path = _ROUTE.sub("", quote(parts.path.rstrip("/"), safe="/%:@"))
        self.prefix = path if _VERSION.search(path) else f"{path}/v1"
        host = f"[{self.host}]" if ":" in self.host else self.host
        self.headers["Host"] = f"{host}:{parts.port}" if parts.port else host

    def models(self) -> list[str]:
        """Raises KeyError or TypeError if the answer is not OpenAI's list."""
        try:
            return [str(entry["id"]) for entry in json.loads(self.read(f"{self.prefix}/models"))["data"]]
        except ValueError:
            raise ClientError(f"{self.url}{self.prefix}/models did not answer with JSON") from None

    def only_model(self) -> str:
        try:
            names = self.models()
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
                states = json.loads(reply.read())
            (state,) = [one for title, one in states.items() if len(states) == 1 or title.partition(":")[0] == model]
            return str(state["phase"] or "starting") if state["status"] == "PENDING" else None
        except (ClientError, ValueError, AttributeError, KeyError, TypeError):
            return None
