"""Where rollserve keeps what it can make again. Nothing is ever written into a model's directory."""

import os
from pathlib import Path

import platformdirs


def cache_directory(kind: str, *variables: str) -> Path:
    """The folder for one kind of thing. The first of `variables` that is set names it outright."""
    for name in variables:
        if os.environ.get(name):
            return Path(os.environ[name]).absolute()
    root = os.environ.get("ROLLSERVE_CACHE_DIR") or os.environ.get("DJL_CACHE_DIR")
    return Path(root or platformdirs.user_cache_dir("rollserve")).absolute() / kind
