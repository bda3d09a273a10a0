"""Opens the prefix cache on disk, under a key of all that this worker's blocks depend on."""

import logging
from contextlib import suppress
from pathlib import Path

from ...protocol.config import EngineConfig
from ...runners.base import PagedRunner, Runner
from ...storage.cache import digest
from ...storage.fingerprints import fingerprint, software_digest
from ...storage.prefixes import PrefixStore

log = logging.getLogger(__name__)


def checkpoint_key(config: EngineConfig) -> str | None:
    """To be taken before the load, so that files which change meanwhile cannot get the old weights' blocks."""
    if config.prefix_cache and config.prefix_caching:
        with suppress(OSError):  # The load will say what is wrong.
            content, stamps = fingerprint(*map(Path, filter(None, (config.model_path, config.adapter_path))))
            return digest(content, [stamp.modified for stamp in stamps])
    return None


def open_prefix_store(config: EngineConfig, checkpoint: str, runner: Runner, arithmetic: object) -> PrefixStore | None:
    """`arithmetic` tells the precision, the kernels and the layout of the blocks."""
    assert config.prefix_cache
    if config.ranks > 1 or not isinstance(runner, PagedRunner):
        reason = "each rank has its own part of them" if config.ranks > 1 else "the fallback runner has no prefix cache"
    else:
        key = digest(checkpoint, software_digest(), arithmetic, config.mm_processor_kwargs)
        try:
            return PrefixStore(Path(config.prefix_cache.path), config.prefix_cache.max_bytes, key)
        except OSError as error:
            reason = str(error)
    log.warning("Prefixes are not saved in prefix_cache_dir: %s", reason)
    return None
