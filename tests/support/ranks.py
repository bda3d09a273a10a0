"""Real ranks without a server. Tests share the processes, since importing takes far longer than a load."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch

from rollserve_engine.backends.deepspeed import shared_region
from rollserve_engine.backends.deepspeed.group import RankGroup
from rollserve_engine.protocol.config import EngineConfig

CPU = torch.device("cpu")
TIMEOUT = 600
this_rank = {}


def _join(store, rank, size, shares_memory):
    if not shares_memory:  # as on different machines
        shared_region.share_memory = lambda *how: None
    config = EngineConfig("", 1, 1, rank=rank, ranks=size, rank_timeout=TIMEOUT)
    this_rank["group"] = RankGroup(config, torch.distributed.FileStore(store, size), CPU)


def _call(function, *arguments, **options):
    return function(this_rank["group"], *arguments, **options)


class Ranks:
    def __init__(self, pools):
        self.pools = pools

    def submit(self, rank, function, *arguments, **options):
        """`function` gets the rank's group first."""
        return self.pools[rank].submit(functools.partial(_call, function, *arguments, **options))

    def run(self, function, *arguments, **options):
        futures = [self.submit(rank, function, *arguments, **options) for rank in range(len(self.pools))]
        return [future.result(TIMEOUT) for future in futures]


@contextmanager
def start_ranks(folder, size, shares_memory=True):
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(size)]
    try:
        joins = [
            pool.submit(_join, str(folder / "store"), rank, size, shares_memory) for rank, pool in enumerate(pools)
        ]
        for join in joins:
            join.result(TIMEOUT)
        yield Ranks(pools)
    finally:
        for pool in pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
