"""A real server with two ranks: over NCCL on two cards, and over gloo where there is no card."""

import pytest
import torch

from tests.backends.test_served_parity import CRAMPED, check_parity
from tests.support.checkpoints import SERVED, save_tiny
from tests.support.gpu import HAS_GPU
from tests.support.server import write_properties

TWO_RANKS = {"engine": "DeepSpeed", "option.tensor_parallel_degree": 2, "load_on_devices": 0}


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_give_the_tokens_of_transformers(start, tmp_path):
    directory = write_properties(tmp_path / "models/m/serving.properties", CRAMPED | TWO_RANKS)
    save_tiny(directory, *SERVED["llama"])
    server = start().ready()
    (worker,) = server.workers()
    assert len(worker["ranks"]) == 2
    assert ("on cuda" in worker["backend"]) == HAS_GPU
    check_parity(server, directory)
