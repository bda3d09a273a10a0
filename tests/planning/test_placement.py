"""Devices, ranks and the estimate of memory, which are pure functions."""

import pytest

from rollserve.config.properties import ConfigError
from rollserve.config.resolve import Resolved
from rollserve.config.settings.model import ModelSettings
from rollserve.planning.placement import Device, placement_warnings, plan_groups, plan_parallelism, visible_gpus

CPU, GPU0, GPU1 = Device(), Device((0,)), Device((1,))


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (0, {}, "cpu 1-1"),
        (0, {"tensor_parallel_degree": 4, "gpu_min_workers": 3}, "cpu 1-1"),
        (0, {"min_workers": 3}, "cpu 3-3"),
        (0, {"min_workers": 0}, "cpu 0-1"),
        (0, {"min_workers": 4, "max_workers": 2}, "cpu 2-2"),
        (2, {"engine": "DeepSpeed"}, "gpu0+gpu1 1-1"),
        (2, {}, "gpu0 1-1, gpu1 1-1"),
        (4, {"tensor_parallel_degree": 2}, "gpu0+gpu1 1-1, gpu2+gpu3 1-1"),
        (5, {"tensor_parallel_degree": 2, "load_on_devices": "1"}, "gpu2+gpu3 1-1"),
        (2, {"tensor_parallel_degree": "max"}, "gpu0+gpu1 1-1"),
        (
            4,
            {"load_on_devices": "gpu3;3;-1", "max_workers": 2, "gpu_min_workers": 0, "cpu_max_workers": 5},
            "gpu3 0-2, cpu 1-5",
        ),
    ],
)
def test_placement(gpus, settings, expected):
    groups = plan_groups(ModelSettings(**settings), gpus)
    assert ", ".join(f"{group.device} {group.min_workers}-{group.max_workers}" for group in groups) == expected


@pytest.mark.parametrize(
    ("settings", "error"),
    [({"tensor_parallel_degree": 4}, "is 4.* has 2"), ({"load_on_devices": "2"}, "GPU 2.* has 2")],
)
def test_a_layout_that_does_not_fit_gives_both_numbers(settings, error):
    with pytest.raises(ConfigError, match=error):
        plan_groups(ModelSettings(**settings), 2)


LLAMA = {"model_type": "llama", "num_attention_heads": 9, "num_key_value_heads": 3}
STARCODER = {"model_type": "gpt_bigcode", "n_head": 48, "num_key_value_heads": 1, "multi_query": True}
FLAT_LLAMA = LLAMA | {"hidden_act": "gelu"}
PHI3 = {"model_type": "phi3", "num_attention_heads": 32, "auto_map": {"AutoModelForCausalLM": "own.Model"}}
NAMED = {"engine": "DeepSpeed"}


@pytest.mark.parametrize(
    ("settings", "gpus", "config", "expected", "warning"),
    [
        ({}, 0, LLAMA, (1, False), None),
        ({}, 1, LLAMA, (1, False), None),
        ({}, 2, LLAMA, (2, True), None),
        (NAMED, 0, LLAMA, (1, True), None),
        ({"rolling_batch": "deepspeed", "tensor_parallel_degree": "max"}, 0, LLAMA, (1, True), None),
        ({"entry_point": "djl_python.deepspeed", "tensor_parallel_degree": 2}, 0, LLAMA, (2, True), None),
        ({"engine": "MPI", "tensor_parallel_degree": 4}, 0, LLAMA, (1, False), "only engine=DeepSpeed"),
        (NAMED | {"tensor_parallel_degree": 8}, 0, FLAT_LLAMA, (3, True), "lowered to 3, as many as it has heads"),
        ({"runner": "flat"}, 4, LLAMA, (3, True), "lowered to 3"),
        ({}, 8, LLAMA, (8, True), None),
        ({}, 16, LLAMA, (9, True), "lowered to 9"),
        ({}, 4, {"model_type": "qwen3_next", "num_attention_heads": 16, "linear_num_key_heads": 2}, (2, True), "to 2"),
        ({}, 2, {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, (2, True), None),
        (
            {},
            2,
            {"model_type": "qwen2_vl", "num_attention_heads": 12, "rope_scaling": {"type": "mrope"}},
            (2, True),
            None,
        ),
        ({}, 2, PHI3, (2, True), None),
        ({"trust_remote_code": True}, 2, PHI3, (1, False), "split by layers"),
        ({}, 2, PHI3 | {"rope_scaling": {"type": "spiral"}}, (1, False), "split by layers"),
        (NAMED | {"tensor_parallel_degree": 8}, 0, STARCODER, (4, True), "lowered to 4, the number of cores"),
        ({}, 8, STARCODER, (8, True), None),
        (NAMED | {"tensor_parallel_degree": 2}, 0, {"model_type": "bloom", "n_head": 8}, (1, False), "cannot shard"),
        (
            {},
            2,
            {"model_type": "gpt2", "n_head": 12, "activation_function": "relu"},
            (1, False),
            "split by layers over 2 GPUs",
        ),
        ({}, 2, FLAT_LLAMA | {"num_key_value_heads": 1}, (1, False), "split by layers"),
    ],
)
def test_ranks_and_back_end(settings, gpus, config, expected, warning):
    layout = plan_parallelism(ModelSettings(**settings), Device(tuple(range(gpus))), config, cores=4)
    assert layout[:2] == expected
    assert warning in layout.warning if warning else layout.warning is None


def test_worker_counts_without_effect_are_named():
    settings = ModelSettings(gpu_min_workers=1, min_workers=4, max_workers=2)
    assert [one.problem for one in placement_warnings(Resolved(settings), plan_groups(settings, 0))] == [
        "gpu.minWorkers has no effect: the model runs on the CPU",
        "minWorkers is lowered from 4 to maxWorkers, 2, on cpu",
    ]


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, "abc"), ("", ""), ("-1", ""), ("2,0", "ca"), ("GPU-b,7,0", "b")]
)
def test_cuda_visible_devices(visible, expected):
    assert "".join(gpu.uuid[4] for gpu in visible_gpus("GPU-a1, 10\nGPU-b2, 20\nGPU-c3, [N/A]\n", visible)) == expected
