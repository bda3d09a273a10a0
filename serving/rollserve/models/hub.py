"""Downloads from the Hugging Face hub into its usual cache: only the files that a worker reads."""

import glob
import logging
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm import tqdm

from rollserve_engine.protocol.messages import LoadProgress

from ..config.model_settings import ModelSettings
from ..errors import LoadFailed
from .artifacts import WEIGHT_PATTERNS, Judge, Report, read_config

log = logging.getLogger("rollserve.load")

LISTING_TIMEOUT = 10
SMALL_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja")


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


def _wanted(files: list[str], with_code: bool) -> list[str]:
    top_level = [name for name in files if "/" not in name]
    weights = next(filter(None, (matching(top_level, pattern) for pattern in WEIGHT_PATTERNS)), [])
    return weights + [name for name in top_level if name.endswith(SMALL_FILES) or (with_code and name.endswith(".py"))]


def _explain(model_id: str, revision: str | None, error: Exception) -> LoadFailed:
    if isinstance(error, errors.GatedRepoError):
        return LoadFailed(f"{model_id} is gated: accept its terms on the hub, and set HF_TOKEN")
    if isinstance(error, errors.RevisionNotFoundError):
        return LoadFailed(f"{model_id} has no revision {revision!r} (option.revision)")
    if isinstance(error, errors.RepositoryNotFoundError):
        return LoadFailed(f"{model_id} is neither a directory nor a model on the hub; if it is private, set HF_TOKEN")
    return LoadFailed(f"cannot download {model_id}: {' '.join(str(error).split()) or type(error).__name__}")


def download(model_id: str, settings: ModelSettings, report: Report, judge: Judge) -> Path:
    revision = settings.revision
    report(LoadProgress(f"looking up {model_id}"))
    try:
        listing = hub.model_info(model_id, revision=revision, timeout=LISTING_TIMEOUT)
    except Exception as error:  # The client's HTTP library, and so its errors, differ between its releases.
        cached = hub.try_to_load_from_cache(model_id, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise _explain(model_id, revision, error) from error
        log.warning("Using the cached copy, since the hub gave none: %s", _explain(model_id, revision, error))
        return Path(cached).parent

    files = _wanted([file.rfilename for file in listing.siblings or ()], settings.trust_remote_code)
    if "config.json" not in files:
        raise LoadFailed(f"{model_id} has no config.json, so it is not a transformers checkpoint")
    bar = _progress_bar(f"downloading {model_id}", report)
    try:
        # First the config, so that an unsupported model is refused before its weights are fetched.
        judge(read_config(Path(hub.hf_hub_download(model_id, "config.json", revision=revision, tqdm_class=bar))))
        patterns = [glob.escape(name) for name in files]
        return Path(hub.snapshot_download(model_id, revision=revision, allow_patterns=patterns, tqdm_class=bar))
    except LoadFailed:
        raise
    except Exception as error:
        raise _explain(model_id, revision, error) from error
