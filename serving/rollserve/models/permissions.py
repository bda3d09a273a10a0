"""Where the management API may load from. Loading a model may run its code."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from ..artifacts.locations import Source, classify, is_hub_id, local_path, scheme_of, split_tag
from ..config.server import ServerConfig
from ..errors import BadRequest, Forbidden, InvalidInput, ModelNotFound
from ..urls import is_under
from .store import from_hub, locate

SAGEMAKER_ROOT = "/opt/ml"


def allows_url(config: ServerConfig, url: str) -> bool:
    return any(is_under(url, prefix) for prefix in config.settings.allowed_model_urls if scheme_of(prefix))


def _roots(config: ServerConfig) -> list[Path]:
    places = (config.settings.model_store, SAGEMAKER_ROOT, *config.settings.allowed_model_urls)
    return [root.resolve() for place in places if (root := local_path(place, config.home))]


def allowed_adapter(src: str, config: ServerConfig, model_directories: Iterable[Path | None]) -> Path:
    """Its directory, with no link in the path. A link inside it must lead to an allowed place too."""
    roots = [*_roots(config), *(directory.resolve() for directory in model_directories if directory)]

    def checked(path: Path) -> Path:
        if not any(map((real := path.resolve()).is_relative_to, roots)):
            places = f"the model's directory, the model store, {SAGEMAKER_ROOT} and allowed_model_urls"
            raise Forbidden(f"adapters may be loaded only from {places}")
        return real

    try:
        if (given := local_path(src, config.home)) is None:
            raise BadRequest("`src` must be a directory on the server's machine")
        if not (folder := checked(given)).is_dir():
            raise InvalidInput(f"there is no directory {folder}")
        for path in folder.rglob("*"):
            checked(path)
    except (ValueError, OSError, RuntimeError) as error:  # a NUL, a name too long, a loop of links
        raise BadRequest(f"`src` is not a usable path: {type(error).__name__}") from error
    return folder


def allowed_source(url: str, config: ServerConfig) -> Source:
    """Outside the allowed places, the answer does not tell whether a file exists."""
    if scheme_of(url) and allows_url(config, classify(url).address):
        return locate(url, config.home)
    settings, path = config.settings, local_path(url, config.home)
    inside = path is not None and any(map(path.resolve().is_relative_to, _roots(config)))
    if inside and path and path.exists():
        return locate(url, config.home)
    names = (url, split_tag(url)[0])  # To allow a repository is to allow each of its files.
    if is_hub_id(url) and any(fnmatchcase(name, pattern) for name in names for pattern in settings.allowed_model_urls):
        return from_hub(url)
    if inside:
        raise ModelNotFound(f"there is nothing at {path}")
    raise Forbidden(f"models may be loaded only from the model store, {SAGEMAKER_ROOT} and allowed_model_urls")
