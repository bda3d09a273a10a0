"""The settings that a refusal for memory advises."""

import random
import re
from dataclasses import replace

import pytest

from rollserve.config.settings.model import ModelSettings
from rollserve.errors import OutOfMemory
from rollserve.planning.memory import estimate_memory, require_memory
from rollserve.planning.placement import Device, ParallelConfig
from rollserve.planning.weights import StoredWeights
from rollserve_engine.metadata.quantization import int4

MB, CPU, ONE_RANK = 10**6, Device(), ParallelConfig()
SHAPE = {"num_hidden_layers": 36, "num_attention_heads": 40, "hidden_size": 5120}
PYTHIA = estimate_memory(StoredWeights("float16", 12 * 10**9, 2), SHAPE)
INT4_MB = round(12_000 * int4.BITS_PER_WEIGHT / 8)
PACKED = estimate_memory(StoredWeights("AWQ, 4 bits", 10**8, 2, 12 * 10**9, 6400 * MB), SHAPE)


def advice(estimate, free_mb, device=CPU, workers=1, **settings):
    """None if it fits."""
    try:
        require_memory(estimate, ModelSettings(**settings), device, ONE_RANK, free_mb * MB, workers)
    except OutOfMemory as refusal:
        return refusal.fix
    return None


@pytest.mark.parametrize(
    ("settings", "bytes_per_head"), [({}, 2 * 128), ({"dtype": "fp32"}, 4 * 128), ({"kv_cache_dtype": "int8"}, 128 + 4)]
)
def test_the_cache_follows_its_precision(settings, bytes_per_head):
    grouped = estimate_memory(PYTHIA.weights, SHAPE | {"num_key_value_heads": 8})
    need = grouped.footprint(ModelSettings(kv_cache_tokens=1000, **settings), CPU, ONE_RANK)
    assert need.cache == 1000 * 2 * 36 * 8 * bytes_per_head


def test_sliding_windows_and_recurrent_layers_hold_less_of_a_long_context():
    def cache(**fields):
        settings = ModelSettings(kv_cache_tokens=100_000, max_rolling_batch_size=1)
        return estimate_memory(PYTHIA.weights, SHAPE | fields).footprint(settings, CPU, ONE_RANK).cache

    assert cache(layer_types=["sliding_attention", "full_attention"] * 18, sliding_window=744) == cache() * 0.51
    state = {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    assert cache(layer_types=["linear_attention", "full_attention"] * 18, **state) == cache() / 2 + 3 * 18 * (2 << 20)


def test_24_gb_of_weights_are_admitted_to_a_24_gb_machine_as_int4():
    assert advice(PYTHIA, 22_000, quantize="int4") is None
    expected = r"it would fit with option.quantize=int8 \(14009 MB\), or with option.quantize=int4 \(\d{4} MB\)"
    assert re.fullmatch(expected, advice(PYTHIA, 22_000))


@pytest.mark.parametrize(
    ("estimate", "free_mb", "options", "expected"),
    [
        (PYTHIA, 26_000, {}, r"with option.kv_cache_dtype=int8 \(25278 MB\), or with option.kv_cache_tokens=1280 "),
        (PYTHIA, 30_000, {"dtype": "fp32"}, r"^it would fit with option.dtype=bf16 \(26009 MB\), or with"),
        (PYTHIA, 60_000, {"workers": 3}, "^it would fit with 2 workers, or with option.quantize=int8"),
        (PYTHIA, INT4_MB + 2000, {}, r"fit with option.quantize=int4 and option.kv_cache_dtype=int8 \(\d+ MB\)$"),
        (PYTHIA, 4_000, {}, "^no setting would make it fit, not even option.quantize=int4 and .*tokens=256"),
        (PYTHIA, 22_000, {"device": Device((0,))}, r"^it would fit with option.quantize=int8 \(14759 MB\), or"),
        (PYTHIA, 22_000, {"required_memory_mb": 30_000}, "^lower required_memory_mb"),
        (replace(PYTHIA, plain=True), 22_000, {}, r"^no setting would make it fit, not even option.dtype=bf16 \("),
        (PACKED, 7_000, {}, "^no setting would make it fit, not even option.kv_cache_dtype=int8 and"),
    ],
)
def test_a_refusal_says_what_would_fit(estimate, free_mb, options, expected):
    assert re.search(expected, advice(estimate, free_mb, **options))


def test_all_that_is_advised_fits_and_nothing_fits_if_nothing_is_advised():
    choose, followed = random.Random(0), 0
    least = {"dtype": "bf16", "quantize": "int4", "kv_cache_dtype": "int8", "kv_cache_tokens": 256}
    for _ in range(300):
        case = choose.choice([PYTHIA, PACKED]), choose.randrange(30_000), choose.choice([CPU, CPU, Device((0,))])
        given = {"dtype": choose.choice(["auto", "fp32"]), "kv_cache_tokens": choose.choice([None, 20_000])}
        fix = advice(*case, **given) or ""
        if fix.startswith("no setting"):
            assert advice(*case, **least), fix
            continue
        for way in fix.split(", or ") if fix else ():
            change = {key: int(text) if text.isdigit() else text for key, text in re.findall(r"\.(\w+)=(\w+)", way)}
            assert advice(*case, **given | change) is None, fix
            followed += 1
    assert followed > 100
