"""`python -m tests.support.ranks STORE RANK DIRECTORY...` is one of two ranks that load each checkpoint in turn.

A directory whose name ends in `-quantized` is read as a `WidenedCheckpoint`.
"""

import sys
from dataclasses import replace

import pytest
import torch

from rollserve_engine.backends.deepspeed.autotp import AutoTensorParallel
from rollserve_engine.backends.deepspeed.group import RankGroup
from rollserve_engine.backends.huggingface.backend import HuggingFaceBackend
from rollserve_engine.protocol.config import EngineConfig
from tests.support.widened import read_as_quantized


def main(store, rank, *directories):
    config, cpu = (
        EngineConfig("", 4, 1, rank=int(rank), ranks=2, rank_timeout=120, cache_tokens=128),
        torch.device("cpu"),
    )
    tp_group = AutoTensorParallel(RankGroup(config, torch.distributed.FileStore(store, 2), cpu), cpu)
    for directory in directories:
        with pytest.MonkeyPatch.context() as monkeypatch:
            if directory.endswith("-quantized"):
                read_as_quantized(monkeypatch)
            backend = HuggingFaceBackend(replace(config, model_path=directory), lambda progress: None, tp_group)
        print(backend.description)


if __name__ == "__main__":
    main(*sys.argv[1:])
