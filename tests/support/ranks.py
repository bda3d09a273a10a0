"""`python -m tests.support.ranks STORE RANK DIRECTORY...` is one of two ranks that load each checkpoint in turn."""

import sys
from dataclasses import replace

import torch

from rollserve_engine.backends.deepspeed.autotp import AutoTensorParallel
from rollserve_engine.backends.deepspeed.group import RankGroup
from rollserve_engine.backends.huggingface.backend import HuggingFaceBackend
from rollserve_engine.protocol.config import EngineConfig


def main(store, rank, *directories):
    config, cpu = (
        EngineConfig("", 4, 1, rank=int(rank), ranks=2, rank_timeout=120, cache_tokens=128),
        torch.device("cpu"),
    )
    tp_group = AutoTensorParallel(RankGroup(config, torch.distributed.FileStore(store, 2), cpu), cpu)
    for directory in directories:
        print(HuggingFaceBackend(replace(config, model_path=directory), lambda progress: None, tp_group).description)


if __name__ == "__main__":
    main(*sys.argv[1:])
