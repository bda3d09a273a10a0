"""A real server with two ranks: over NCCL on two cards, and on the CPU where there is no card."""

import pytest
import torch

from rollserve_engine.backends.huggingface.backend import HuggingFaceBackend
from rollserve_engine.protocol.config import EngineConfig
from tests.backends.test_served_parity import CRAMPED, check_parity
from tests.support.checkpoints import SERVED, save_tiny
from tests.support.gpu import HAS_GPU, load_as_on_a_card
from tests.support.ranks import start_ranks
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


def load_quantized(group, path):
    load_as_on_a_card(pytest.MonkeyPatch())
    config = EngineConfig(path, 1, 1, rank=group.rank, ranks=2, int8=True, cache_tokens=64, prefill_tokens=8)
    return HuggingFaceBackend(config, lambda progress: None, group).description


if not HAS_GPU:  # The server above then runs neither Triton's kernels nor torch's collectives.

    @pytest.mark.slow
    def test_shards_of_codes_pass_the_check_at_load_in_the_interpreter(tmp_path):
        family, shape = SERVED["llama"]
        path = save_tiny(tmp_path / "m", family, shape | {"num_hidden_layers": 1, "hidden_size": 64})
        with start_ranks(tmp_path, 2, shares_memory=False) as ranks:
            for description in ranks.run(load_quantized, str(path)):
                assert "Triton kernels on cpu, 8-bit weights" in description
