"""A real server whose worker is killed in the middle of a stream."""

import os
import signal

import pytest

from tests.support.checkpoints import SERVED, save_tiny
from tests.support.gpu import HAS_GPU
from tests.support.server import write_properties

# The interpreter is slow, so it gets few graphs to record.
INTERPRETED = {
    "option.backend_class": "tests.support.gpu:OnACard",
    "option.max_rolling_batch_size": 1,
    "option.max_rolling_batch_prefill_tokens": 8,
    "option.speculative_length": 0,
}
LENGTH = 1500 if HAS_GPU else 12


@pytest.mark.slow
def test_a_sampled_stream_outlives_its_worker(start, tmp_path, triton):
    properties = {"option.enforce_eager": "false", "load_on_devices": 0} | ({} if HAS_GPU else INTERPRETED)
    family, shape = SERVED["llama"]
    save_tiny(
        write_properties(tmp_path / "models/m/serving.properties", properties),
        family,
        shape | {"max_position_embeddings": 4096, "num_hidden_layers": 1},
    )
    server = start().ready()
    assert "CUDA graphs" in server.log
    options = {"do_sample": True, "seed": 5, "top_p": 0.9, "repetition_penalty": 1.1, "ignore_eos_token": True}
    whole, (worker,) = server.stream("Hello", LENGTH, **options).read().records, server.workers()
    stream = server.stream("Hello", LENGTH, **options).read(2)
    os.kill(worker["pid"], signal.SIGKILL)
    assert [r["token"]["id"] for r in stream.read().records] == [r["token"]["id"] for r in whole]
    assert server.workers(status="READY")[0]["pid"] != worker["pid"]
