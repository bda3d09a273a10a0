"""Where `POST /models` may load from. Loading a model may run its code."""

from fnmatch import fnmatchcase

from ..config.server import ServerConfig
from ..errors import Forbidden, ModelNotFound
from ..urls import is_under
from .locations import HUB_ID, classify, local_path, scheme_of
from .sources import Source, from_hub, locate

SAGEMAKER_ROOT = "/opt/ml"


def allows_url(config: ServerConfig, url: str) -> bool:
    return any(is_under(url, prefix) for prefix in config.settings.allowed_model_urls if scheme_of(prefix))


def allowed_source(url: str, config: ServerConfig) -> Source:
    """Outside the allowed places, the answer does not tell whether a file exists."""
    if scheme_of(url) and allows_url(config, classify(url).address):
        return locate(url, config.home)
    settings, path = config.settings, local_path(url, config.home)
    places = (settings.model_store, SAGEMAKER_ROOT, *settings.allowed_model_urls)
    roots = [root.resolve() for place in places if (root := local_path(place, config.home))]
    inside = path is not None and any(map(path.resolve().is_relative_to, roots))
    if inside and path and path.exists():
        return locate(url, config.home)
    if HUB_ID.fullmatch(url) and any(fnmatchcase(url, pattern) for pattern in settings.allowed_model_urls):
        return from_hub(url)
    if inside:
        raise ModelNotFound(f"there is nothing at {path}")
    raise Forbidden(f"models may be loaded only from the model store, {SAGEMAKER_ROOT} and allowed_model_urls")
