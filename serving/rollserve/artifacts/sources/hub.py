"""Downloads from the Hugging Face hub into its usual cache: only the files that a worker reads."""

import glob
import json
import logging
import math
import posixpath
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from rollserve_engine.metadata.files import INDEX, weights_entry
from rollserve_engine.metadata.gguf.names import part_names
from rollserve_engine.metadata.lora import WEIGHT_FILES as ADAPTER_FILES
from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.storage.cache import Report

from ...config.settings.model import ModelSettings
from ...errors import LoadFailed
from .. import checkpoint, gguf_choice
from ..checkpoint import ADAPTER_CONFIG, CONFIG, ConfigCheck, WeightFilter
from ..downloads import current_downloads, offline_error
from ..locations import split_tag
from ..model_directory import cache_folder, hub_snapshot

log = logging.getLogger("rollserve.load")

LISTING_TIMEOUT = 10
RETRIES = 5  # while the hub answers 429
LONGEST_WAIT = 600  # seconds; the hub counts requests in windows of five minutes
SMALL_FILES = (".json", ".txt", ".model", ".spm", ".codes", ".tiktoken", ".jinja")
# Of the files that are downloaded, those without which a model would fail or answer differently.
ESSENTIAL = re.compile(
    r"config\.json$|token|vocab|merges|template|modules|\.(index\.json|safetensors|bin|model|spm|py)$"
)
MODULES = "modules.json"
CHAT_TEMPLATES = "additional_chat_templates"


class DownloadProgress:
    """One count for a download. The hub client keeps several, and sets them back when it tries a file again."""

    def __init__(self, phase: str, report: Report) -> None:
        self._phase, self._report, self._lock = phase, report, threading.Lock()
        self._done = 0

    def bar(self, cached: int = 0, total: int = 0) -> type[Any]:
        """The hub client reports progress only by driving a tqdm. This one draws nothing."""
        advance = self._advance

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: Any, **options: Any) -> None:
                self._counts_bytes = options.get("unit") == "B"
                super().__init__(*args, **{**options, "disable": True})

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                if self._counts_bytes:
                    advance(cached + int(self.n), total)

        return Bar

    def _advance(self, done: int, total: int) -> None:
        with self._lock:
            self._done = max(self._done, min(done, total or done))
            self._report(LoadProgress(self._phase, self._done, total, "bytes"))


def _weights(folder: str, files: list[str], get: Callable[[str], Path], needs: WeightFilter | None) -> list[str]:
    """Those that transformers and PEFT would read there."""

    def path(name: str) -> str:
        return posixpath.join(folder, name)

    config = checkpoint.read_config(get(CONFIG)) if not folder and CONFIG in files else {}
    entry = weights_entry(config, lambda name: path(name) in files)
    shards = checkpoint.shards_of(get(path(entry)), needs) if entry and entry.endswith(INDEX) else []
    adapter = next((name for name in ADAPTER_FILES if path(name) in files), None)
    return [path(name) for name in (entry, *shards, adapter) if name and path(name) in files]


def _choose(files: list[str], get: Callable[[str], Path], with_code: bool, needs: WeightFilter | None) -> list[str]:
    suffixes = (*SMALL_FILES, ".py") if with_code else SMALL_FILES
    modules = _module_folders(get(MODULES)) if MODULES in files else []  # of a sentence-transformers model
    wanted = []
    for folder in dict.fromkeys(("", CHAT_TEMPLATES, *modules)):
        wanted += [file for file in files if posixpath.dirname(file) == folder and file.endswith(suffixes)]
        wanted += _weights(folder, files, get, None if folder else needs)
    return [file for file in dict.fromkeys(wanted) if not posixpath.basename(file).startswith("._")]


def _module_folders(file: Path) -> list[str]:
    try:
        return [module["path"].strip("/") for module in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise LoadFailed(f"cannot read {file}: it must list modules, each with a path") from error


def _cached_listing(repository: str, snapshot: Path) -> list[str]:
    try:
        return [file.path for file in hub.get_cached_repo_tree(repository, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:  # Another program filled the cache, or we had only just begun.
        return []


def _gguf_parts(model_id: str, files: list[str]) -> list[str]:
    """Empty if the id means a transformers or PEFT checkpoint, which comes first unless there is a tag."""
    repository, tag = split_tag(model_id)
    has_others = any("/" not in name and name.endswith((".safetensors", ".bin", INDEX)) for name in files)
    if not tag and ((has_others and {CONFIG, ADAPTER_CONFIG} & {*files}) or not gguf_choice.models_among(files)):
        return []
    return part_names(gguf_choice.choose(repository, files, tag))


def cached_gguf(model_id: str, snapshot: Path) -> list[Path]:
    """Where the parts of the GGUF model that the id means would lie, if it means one."""
    listing = _cached_listing(split_tag(model_id)[0], snapshot)
    present = (str(file.relative_to(snapshot)) for file in snapshot.rglob("*"))
    return [snapshot / name for name in _gguf_parts(model_id, listing or list(present))]


def _cached_copy(model_id: str, settings: ModelSettings, needs: WeightFilter | None, failure: LoadFailed) -> Path:
    """Raises `failure` unless the cache has a whole copy."""
    snapshot = hub_snapshot(cache_folder(model_id), settings.revision)
    if snapshot is None:
        raise failure
    try:
        parts = cached_gguf(model_id, snapshot)
    except LoadFailed as error:
        raise LoadFailed(f"{failure}; in the cache, {error}") from None
    if not (parts or (snapshot / CONFIG).is_file() or (snapshot / ADAPTER_CONFIG).is_file()):
        raise failure

    def get(name: str) -> Path:
        if not (snapshot / name).is_file():
            raise LoadFailed(f"{failure}; the cached copy is incomplete, and lacks {name}")
        return snapshot / name

    if parts:
        for part in parts:
            get(str(part.relative_to(snapshot)))
    else:
        wanted = _choose(_cached_listing(model_id, snapshot), get, settings.trust_remote_code, needs)
        for name in filter(ESSENTIAL.search, wanted):
            get(name)
        if not checkpoint.has_weights(snapshot) and not any((snapshot / name).is_file() for name in ADAPTER_FILES):
            raise LoadFailed(f"{failure}; the cached copy is incomplete, and lacks its weights")
    log.warning("Using the cached copy, since the hub gave none: %s", failure)
    return parts[0] if parts else snapshot


def _explain(model_id: str, revision: str | None, error: Exception) -> LoadFailed:
    if isinstance(error, errors.GatedRepoError):
        return LoadFailed(f"{model_id} is gated: accept its terms on the hub, and set HF_TOKEN")
    if isinstance(error, errors.RevisionNotFoundError):
        return LoadFailed(f"{model_id} has no revision {revision!r} (option.revision)")
    if isinstance(error, errors.RepositoryNotFoundError):
        return LoadFailed(f"{model_id} is neither a directory nor a model on the hub; if it is private, set HF_TOKEN")
    if (wait := _retry_after(error)) is not None:
        again = f"try again in {wait:.0f} s" if wait else "try again later"
        return LoadFailed(f"cannot download {model_id}: the hub limits our requests (429); {again}, or set HF_TOKEN")
    return LoadFailed(f"cannot download {model_id}: {' '.join(str(error).split()) or type(error).__name__}")


def _retry_after(error: BaseException | None) -> float | None:
    """The seconds that a 429 asks for; 0 if it does not say. None for any other failure."""
    if not isinstance(error, errors.HfHubHTTPError):
        return _retry_after(error.__cause__) if error else None
    if error.response.status_code != 429:
        return None
    headers: Mapping[str, str] = error.response.headers
    if (asked := headers.get("retry-after", "").strip()).isdecimal():
        return int(asked)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(asked).timestamp() - time.time())
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit else 0


def _wait(seconds: float, report: Report) -> None:
    """Each second counts as progress, so the wait is no stall, and an unload ends it."""
    whole = math.ceil(seconds)
    for second in range(whole):
        report(LoadProgress("waiting, since the hub limits our requests", second, whole, "seconds"))
        time.sleep(1)


def download(
    model_id: str, settings: ModelSettings, report: Report, judge: ConfigCheck, needs: WeightFilter | None
) -> Path:
    """The snapshot, or a GGUF file in it."""
    if current_downloads().offline:
        return _cached_copy(model_id, settings, needs, offline_error(model_id))
    progress = DownloadProgress(f"downloading {model_id}", report)
    report(LoadProgress(f"looking up {model_id}"))
    for retry in range(RETRIES):
        try:
            return _download_once(model_id, settings, progress, judge, needs)
        except LoadFailed as failure:
            if (wait := _retry_after(failure)) is None or wait > LONGEST_WAIT:
                raise
        _wait(wait or 2**retry, report)
    return _download_once(model_id, settings, progress, judge, needs)


def _download_once(
    model_id: str, settings: ModelSettings, progress: DownloadProgress, judge: ConfigCheck, needs: WeightFilter | None
) -> Path:
    revision, token = settings.revision, (settings.env or {}).get("HF_TOKEN")  # None: the client finds its own
    repository = split_tag(model_id)[0]
    try:
        about = hub.model_info(repository, revision=revision, token=token, timeout=LISTING_TIMEOUT, files_metadata=True)
    except Exception as error:  # The client's HTTP library, and so its errors, differ between its releases.
        try:
            return _cached_copy(model_id, settings, needs, _explain(repository, revision, error))
        except LoadFailed as failure:
            raise failure from error

    sizes = {file.rfilename: file.size or 0 for file in about.siblings or ()}
    files = list(sizes)
    parts = _gguf_parts(model_id, files)
    if missing := [name for name in parts if name not in sizes]:
        raise LoadFailed(f"{model_id} is split, and lacks its part {missing[0]}", "name another file")
    if not (parts or CONFIG in files or ADAPTER_CONFIG in files):
        problem = f"{model_id} has no {CONFIG}"
        if "params.json" in files:
            checkpoint.refuse_other_weights(files, problem)
        raise LoadFailed(f"{problem}, so it is not a transformers checkpoint")
    unseen = DownloadProgress("", lambda progress: None).bar()

    def get(name: str) -> Path:
        return Path(hub.hf_hub_download(model_id, name, revision=revision, token=token, tqdm_class=unseen))

    def get_all(wanted: list[str], revision: str | None, snapshot: Path) -> Path:
        cached = sum(sizes[name] for name in wanted if (snapshot / name).is_file())
        bar, patterns = progress.bar(cached, sum(sizes[name] for name in wanted)), list(map(glob.escape, wanted))
        return Path(
            hub.snapshot_download(repository, revision=revision, token=token, allow_patterns=patterns, tqdm_class=bar)
        )

    try:
        if parts:  # By branch, so that the cache records the branch's commit for a load without the hub.
            return get_all(parts, revision, cache_folder(repository) / "snapshots" / str(about.sha)) / parts[0]
        first = get(ADAPTER_CONFIG if ADAPTER_CONFIG in files else CONFIG)
        if first.name == CONFIG:  # An unsupported model is refused before its weights are fetched.
            judge(config := checkpoint.read_config(first))
            if not weights_entry(config, files.__contains__):
                checkpoint.refuse_other_weights(files, f"{model_id} has no weights that transformers reads")
        # By commit: given a branch that it cannot look up, the client returns whatever part of it is in the cache.
        return get_all(_choose(files, get, settings.trust_remote_code, needs), first.parent.name, first.parent)
    except LoadFailed:
        raise
    except Exception as error:
        raise _explain(repository, revision, error) from error
