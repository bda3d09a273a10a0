"""The arithmetic behind the parts' figures, and a run that goes on after a failure."""

import json

import numpy
import pytest
from safetensors.numpy import save_file

from benchmarks import roofline, suite
from benchmarks.checkpoint import ModelFolder, ModelShape
from benchmarks.harness import Run
from benchmarks.parts.long_prompt import gaps_around
from benchmarks.parts.sampling import full_step
from benchmarks.parts.speed import competitive_peers
from benchmarks.records import Failure, Finished, RunRecords
from benchmarks.workspace import Workspace
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest

SHAPE = ModelShape(layers=2, layer_weights=1000, head_weights=100, query_width=8, key_width=4)


@pytest.fixture
def model(tmp_path):
    shapes = {"h.0.c.weight": (20, 25), "h.1.c.weight": (25, 20), "h.0.bias": (1, 1, 9, 9), "wte.weight": (10, 10)}
    save_file({name: numpy.zeros(shape, "float32") for name, shape in shapes.items()}, tmp_path / "model.safetensors")
    config = {"n_embd": 10, "n_layer": 2, "n_head": 2, "head_dim": 4, "num_key_value_heads": 1, "vocab_size": 10}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").touch()
    return str(tmp_path)


def test_the_shape_counts_only_the_matrices_that_a_step_reads(model):
    checkpoint = ModelFolder.fetch(model)
    assert (checkpoint.shape, checkpoint.is_float32) == (SHAPE, True)
    assert SHAPE.cache_bytes_per_token == 32


def test_a_shared_prefix_is_computed_once_and_unsampled_tokens_skip_the_last_layer():
    def token(position):
        return 2 * 1000 + 4 * 2 * 8 * position

    job = roofline.work(SHAPE, [BenchRequest("", 4, 2)] * 3, clients=2, shared_tokens=2)
    unsampled, sampled = token(1) + token(2) + 3 * token(3), 3 * (token(4) + token(5) + 2 * 200)
    assert job == {"steps": 3, "weights": 1100, "operations": unsampled / 2 + sampled, "new_tokens": 6}


@pytest.mark.parametrize(
    ("cache", "int8", "seconds"), [(0, False, 20), (50, False, 15), (0, True, 10), (999, False, 2), (999, True, 1)]
)
def test_the_bound_is_the_slower_of_reading_past_the_cache_and_multiplying(cache, int8, seconds):
    job, rates = {"steps": 10, "weights": 100, "operations": 8}, {"read": 100, "float32": 2, "int16": 4, "int8": 8}
    assert roofline.min_seconds(job, rates, cache, int8) == seconds


@pytest.mark.parametrize(
    ("rates", "left"),
    [
        ({"openvino": 100, "openvino-unchunked": 96, "llama.cpp": 74}, ["openvino", "openvino-unchunked"]),
        ({"openvino": 90, "openvino-unchunked": 100, "llama.cpp": 76}, ["openvino-unchunked", "llama.cpp"]),
        ({"openvino": 100, "generate": 99}, ["openvino"]),
        ({"peer:a-1": 100, "peer:a-2": 80}, ["peer:a-1", "peer:a-2"]),
    ],
)
def test_only_a_peer_that_may_be_the_fastest_gets_more_rounds(rates, left):
    assert competitive_peers(rates) == left


def test_the_gap_before_a_long_prompt_starts_once_all_streams_run():
    streams = [[0, 30, 60, 61, 62, 69, 71], [60, 61, 62, 69, 71]]
    assert gaps_around(streams, Trace(62.5, [69], 2000, 1)) == {"gap_before": 1, "longest_gap": 7}


def test_a_step_is_timed_only_while_the_batch_is_full():
    assert full_step([Trace(0, [0, 1, 2, 3, 8], 1, 5), Trace(0, [3, 8, 9, 10, 11], 1, 5)]) == 5


def test_a_failure_loses_no_other_part_or_model(model, tmp_path):
    run = Run(Workspace(tmp_path), RunRecords(), 1, [], [], model)
    (tmp_path / "empty").mkdir()
    suite.run_suite(run, ["speed", "perplexity"], [str(tmp_path / "empty"), model], [], 1)
    assert [(one.model == model, one.part) for one in run.results.all(Failure)] == [
        (False, "speed"),
        (False, "perplexity"),
        (True, "perplexity"),  # Its tokenizer is an empty file.
    ]
    assert [one.part for one in run.results.all(Finished)] == ["speed", "perplexity"]
