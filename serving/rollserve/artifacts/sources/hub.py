"""Downloads from the Hugging Face hub into its usual cache: only the files that a worker reads."""

import glob
import json
import logging
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm import tqdm

from rollserve_engine.protocol.control import LoadProgress

from ...config.settings.model import ModelSettings
from ...errors import LoadFailed
from .. import checkpoint
from ..cache import Report
from ..checkpoint import ADAPTER_CONFIG, ADAPTER_PATTERNS, CONFIG, WEIGHT_PATTERNS, ConfigCheck, WeightFilter
from ..downloads import current_downloads, offline_error

log = logging.getLogger("rollserve.load")

LISTING_TIMEOUT = 10
SMALL_FILES = (".json", ".txt", ".model", ".spm", ".codes", ".tiktoken", ".jinja")
# Of the files that are downloaded, those without which a model would fail or answer differently.
ESSENTIAL = re.compile(
    r"config\.json$|token|vocab|merges|template|modules|\.(index\.json|safetensors|bin|model|spm|py)$"
)
MODULES = "modules.json"
CHAT_TEMPLATES = "additional_chat_templates"


def _progress_bar(phase: str, report: Report) -> type[Any]:
    class Bar(tqdm):  # type: ignore[type-arg]
        """The hub client reports progress only by driving a tqdm. This one draws nothing."""

        def __init__(self, *args: Any, **options: Any) -> None:
            self._counts_bytes = options.get("unit") == "B"
            super().__init__(*args, **{**options, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self._counts_bytes:
                report(LoadProgress(phase, int(self.n), int(self.total or 0), "bytes"))

    return Bar


def _wanted(files: list[str], modules: list[str], with_code: bool) -> list[str]:
    """`modules` are the folders that a sentence-transformers model lists."""
    suffixes = (*SMALL_FILES, ".py") if with_code else SMALL_FILES
    wanted = []
    for folder in dict.fromkeys(("", CHAT_TEMPLATES, *modules)):
        names = [posixpath.basename(file) for file in files if posixpath.dirname(file) == folder]
        weights = checkpoint.preferred(names, WEIGHT_PATTERNS) + checkpoint.preferred(names, ADAPTER_PATTERNS)
        wanted += [posixpath.join(folder, name) for name in names if name in weights or name.endswith(suffixes)]
    return wanted


def _choose(files: list[str], get: Callable[[str], Path], with_code: bool, needs: WeightFilter | None) -> list[str]:
    wanted = _wanted(files, _module_folders(get(MODULES)) if MODULES in files else [], with_code)
    weights = checkpoint.preferred((name for name in wanted if "/" not in name), WEIGHT_PATTERNS)
    if needs and (index := checkpoint.index_of(weights)) in files:
        unneeded = set(weights) - checkpoint.shards_in(get(index), needs)
        return [name for name in wanted if name not in unneeded]
    return wanted


def _module_folders(file: Path) -> list[str]:
    try:
        return [module["path"].strip("/") for module in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise LoadFailed(f"cannot read {file}: it must list modules, each with a path") from error


def _cached_copy(model_id: str, settings: ModelSettings, needs: WeightFilter | None, failure: LoadFailed) -> Path:
    """Raises `failure` unless the cache has a whole copy."""
    revision = settings.revision
    found = (hub.try_to_load_from_cache(model_id, name, revision=revision) for name in (CONFIG, ADAPTER_CONFIG))
    snapshot = next((Path(file).parent for file in found if isinstance(file, str)), None)
    if snapshot is None:
        raise failure
    try:
        files = [file.path for file in hub.get_cached_repo_tree(model_id, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:  # Another program filled the cache, or we had only just begun.
        files = []

    def get(name: str) -> Path:
        if not (snapshot / name).is_file():
            raise LoadFailed(f"{failure}; the cached copy is incomplete, and lacks {name}")
        return snapshot / name

    for name in filter(ESSENTIAL.search, _choose(files, get, settings.trust_remote_code, needs)):
        get(name)
    if not checkpoint.has_weights(snapshot) and not any((snapshot / name).is_file() for name in ADAPTER_PATTERNS):
        raise LoadFailed(f"{failure}; the cached copy is incomplete, and lacks its weights")
    log.warning("Using the cached copy, since the hub gave none: %s", failure)
    return snapshot


def _explain(model_id: str, revision: str | None, error: Exception) -> LoadFailed:
    if isinstance(error, errors.GatedRepoError):
        return LoadFailed(f"{model_id} is gated: accept its terms on the hub, and set HF_TOKEN")
    if isinstance(error, errors.RevisionNotFoundError):
        return LoadFailed(f"{model_id} has no revision {revision!r} (option.revision)")
    if isinstance(error, errors.RepositoryNotFoundError):
        return LoadFailed(f"{model_id} is neither a directory nor a model on the hub; if it is private, set HF_TOKEN")
    return LoadFailed(f"cannot download {model_id}: {' '.join(str(error).split()) or type(error).__name__}")


def download(
    model_id: str, settings: ModelSettings, report: Report, judge: ConfigCheck, needs: WeightFilter | None
) -> Path:
    revision, token = settings.revision, (settings.env or {}).get("HF_TOKEN")  # None: the client finds its own
    if current_downloads().offline:
        return _cached_copy(model_id, settings, needs, offline_error(model_id))
    report(LoadProgress(f"looking up {model_id}"))
    try:
        listing = hub.model_info(model_id, revision=revision, token=token, timeout=LISTING_TIMEOUT)
    except Exception as error:  # The client's HTTP library, and so its errors, differ between its releases.
        return _cached_copy(model_id, settings, needs, _explain(model_id, revision, error))

    files = [file.rfilename for file in listing.siblings or ()]
    if CONFIG not in files and ADAPTER_CONFIG not in files:
        raise LoadFailed(f"{model_id} has no {CONFIG}, so it is not a transformers checkpoint")
    bar = _progress_bar(f"downloading {model_id}", report)

    def get(name: str) -> Path:
        return Path(hub.hf_hub_download(model_id, name, revision=revision, token=token, tqdm_class=bar))

    try:
        if ADAPTER_CONFIG not in files:  # An unsupported model is refused before its weights are fetched.
            judge(checkpoint.read_config(get(CONFIG)))
        patterns = [glob.escape(name) for name in _choose(files, get, settings.trust_remote_code, needs)]
        return Path(
            hub.snapshot_download(model_id, revision=revision, token=token, allow_patterns=patterns, tqdm_class=bar)
        )
    except LoadFailed:
        raise
    except Exception as error:
        raise _explain(model_id, revision, error) from error
