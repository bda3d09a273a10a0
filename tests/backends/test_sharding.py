"""Every family and format on real ranks, against one process."""

from typing import NamedTuple
from unittest import mock

import gguf
import pytest
import torch

from rollserve_engine.backends.deepspeed.backend import DeepSpeedBackend
from rollserve_engine.generation.backend import LoadError
from rollserve_engine.generation.engine import Engine
from rollserve_engine.kernels.cpu.jit.object_cache import OBJECT_CACHE
from rollserve_engine.metadata.families import READERS, TEXT_MODELS
from rollserve_engine.metadata.ranks import AUTOTP_TYPES, autotp_max_ranks
from rollserve_engine.modeling import packing
from rollserve_engine.protocol.config import CacheDirectory, EngineConfig
from rollserve_engine.protocol.generate import Generate
from rollserve_engine.runners.base import flatten
from rollserve_engine.runners.probe import deviation
from rollserve_engine.storage import packed
from tests.runners.test_runners import save_longrope
from tests.runners.vision.test_families import GREEDY, QUESTION, TALL, WIDE, job, scores
from tests.support import gguf_files
from tests.support.checkpoints import FUSED, GROUPED, SERVED, save_tiny
from tests.support.in_process import load, logits_of, run_steps
from tests.support.quantized_checkpoints import copy_quantized
from tests.support.ranks import CPU, start_ranks
from tests.support.vision import VISION_LANGUAGE, save_vision_language
from tests.support.widened import read_as_quantized
from tests.weights.formats.write_fixtures import FIXTURES

pytestmark = pytest.mark.slow

IDS = [id * 7 % 30 for id in range(43)]
OPTIONS = {"max_batch_size": 4, "threads": 1, "cache_tokens": 512, "prefill_tokens": 24}
ROUNDED = 0.1  # Ranks round a row's activations in other segments than one process does. A wrong cut gives about 1.
LARGER = GROUPED | {"hidden_size": 256, "intermediate_size": 768, "tie_word_embeddings": True}
FOR_AUTOTP = [
    name for name, (kind, shape) in SERVED.items() if autotp_max_ranks({"model_type": kind, "n_head": 2} | shape)
]


class Outcome(NamedTuple):
    description: str
    logits: torch.Tensor
    scores: list  # of each of a few requests, which share a prefix and a batch
    mapped_bytes: int
    dequantizes: bool = False


def outcome_of(backend):
    engine, events, logits = Engine(backend, 4), [], logits_of(backend, IDS)
    longest = min(70, backend.capacity.max_length - GREEDY.max_new_tokens)
    requests = [Generate(0, IDS[:40], GREEDY), Generate(1, (IDS[:35] * 2)[:longest], GREEDY)]
    for request in [*requests, *([job(backend, 2, QUESTION, [WIDE, TALL])] if backend.images else [])]:
        engine.add(request)
        events += run_steps(engine, 3)
    events += run_steps(engine)
    return Outcome(backend.description, logits, [scores(events, id) for id in range(3)], backend.mapped_bytes)


@torch.inference_mode()
def load_and_run(group, path, widened=False, **options):
    """With `widened`, it is read as a `WidenedCheckpoint`."""
    config = EngineConfig(str(path), rank=group.rank, ranks=group.size, **OPTIONS | options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if widened:
            read_as_quantized(monkeypatch)
        monkeypatch.setattr(packing.log, "warning", warn := mock.Mock())
        backend = DeepSpeedBackend(config, lambda _: None, group)
    if group.rank == 0:
        outcome = outcome_of(backend)
        backend.keep_alive()
        return outcome._replace(logits=outcome.logits.numpy(), dequantizes=warn.called)
    while chunks := group.broadcast_step():
        backend.runner.forward(flatten(chunks, CPU))
    return Outcome(backend.description, None, [], backend.mapped_bytes)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with start_ranks(tmp_path_factory.mktemp("ranks"), 2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def three_over_gloo(tmp_path_factory):
    with start_ranks(tmp_path_factory.mktemp("ranks"), 3, shares_memory=False) as ranks:
        yield ranks


def compare(ranks, path, tolerance=None, runner="fused", widened=False, **options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if widened:
            read_as_quantized(monkeypatch)
        alone = outcome_of(load(path, **OPTIONS | options, runner=runner))
    first, *_ = ranks.run(load_and_run, path, widened, runner=runner, **options)
    assert first.description.replace(f"DeepSpeed on {len(ranks.pools)} rank(s), ", "") == alone.description
    assert deviation(torch.from_numpy(first.logits), alone.logits) < (tolerance or 1e-4)
    if not tolerance:
        assert first.scores == [[(id, pytest.approx(score, abs=2e-3)) for id, score in own] for own in alone.scores]
    return first


def test_the_tests_below_leave_out_no_type():
    text_types = {f"{kind}_text" for kind in VISION_LANGUAGE}
    assert {kind for kind, _ in FUSED.values()} | text_types >= READERS.keys()
    assert VISION_LANGUAGE.keys() >= TEXT_MODELS.keys()
    assert {SERVED[name][0] for name in FOR_AUTOTP} == AUTOTP_TYPES


@pytest.mark.parametrize("name", FUSED)
def test_each_family(two, tmp_path, name):
    compare(two, save_tiny(tmp_path, *FUSED[name]))


def test_a_cut_that_no_group_fits_is_dequantized_with_a_warning(two, tmp_path):
    assert compare(two, save_tiny(tmp_path, *FUSED["llama"]), ROUNDED, widened=True).dequantizes


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_each_vision_language_model_with_its_images(two, tmp_path, kind):
    save_vision_language(tmp_path, kind)
    compare(two, tmp_path)


def test_a_long_sequence_has_the_long_rope_on_every_rank(two, tmp_path):
    save_longrope(tmp_path)
    compare(two, tmp_path)


@pytest.mark.parametrize("name", ["llama", "phi3", "gpt_bigcode", "gpt_oss", "gemma4_shared_keys", "gemma4_experts"])
def test_more_ranks_than_key_value_heads(three_over_gloo, tmp_path, name):
    compare(three_over_gloo, save_tiny(tmp_path, *FUSED[name]))


def test_too_few_heads_are_named(three_over_gloo, tmp_path):
    path = save_tiny(tmp_path, *FUSED["qwen3_next"])
    for future in [three_over_gloo.submit(rank, load_and_run, path, runner="fused") for rank in range(3)]:
        with pytest.raises(LoadError, match="2 linear attention heads cannot be divided among 3 ranks"):
            future.result()


@pytest.mark.parametrize("widened", [False, True], ids=["dense", "quantized"])
@pytest.mark.parametrize("name", {SERVED[name][0]: name for name in reversed(FOR_AUTOTP)}.values())
def test_the_flat_runner_under_autotp(two, tmp_path, name, widened):
    compare(two, save_tiny(tmp_path, *SERVED[name]), ROUNDED * widened, "flat", widened)


@pytest.mark.parametrize("name", sorted(folder.name for folder in FIXTURES.iterdir() if "scaled" not in folder.name))
def test_each_quantized_format(two, tmp_path, name):
    assert not compare(two, copy_quantized(name, tmp_path), ROUNDED).dequantizes


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_oss", "qwen3_5_moe", "gemma4_experts"])
def test_gguf_files(two, tmp_path, name):
    keys, tensors = gguf_files.convert(gguf_files.tiny_model(name, 128))
    file = gguf_files.write(tmp_path / "m.gguf", keys, tensors, gguf.GGMLQuantizationType.Q4_0)
    assert not compare(two, file, ROUNDED).dequantizes


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("llama", LARGER, {}),
        ("llama", LARGER, {"int4": True}),
        ("llama", LARGER, {"int8": True, "int8_cache": True}),
        ("mixtral", LARGER | {"num_local_experts": 4}, {"int4": True}),
    ],
)
def test_each_rank_maps_half_of_the_weights(two, tmp_path, monkeypatch, kind, shape, options):
    monkeypatch.setattr(OBJECT_CACHE, "folder", None)
    path = save_tiny(tmp_path / "m", kind, shape | {"num_hidden_layers": 1}, torch.bfloat16)
    cache = CacheDirectory(str(tmp_path / "cache"), 10**9)
    first, second = (two.run(load_and_run, path, packed_cache=cache, **options) for _ in range(2))
    assert all(outcome.mapped_bytes for outcome in (*first, *second))
    assert (first[0].logits == second[0].logits).all()
    compare(two, path, ROUNDED * 2, packed_cache=cache, **options)
    # Each file ends with zeros, up to a whole huge page.
    files = {
        entry.contents.partition(", ")[2]: entry.folder
        for entry in packed.entries_in(tmp_path / "cache")
        if "weights" in entry.contents
    }
    sizes = {name: len(next(folder.rglob("tensors")).read_bytes().rstrip(b"\0")) for name, folder in files.items()}
    whole = max(sizes.values())
    assert sorted(size / whole for size in sizes.values()) == [pytest.approx(0.5, abs=0.05)] * 2 + [1]


@pytest.mark.parametrize("damage", ["tensors", "index"])
def test_all_ranks_pack_again_if_one_cannot_map_its_share(two, tmp_path, damage):
    path, cache = save_tiny(tmp_path / "m", *FUSED["llama"]), CacheDirectory(str(tmp_path / "cache"), 10**9)
    before, _ = two.run(load_and_run, path, packed_cache=cache)
    (entry,) = [entry for entry in packed.entries_in(tmp_path / "cache") if "rank 1 of 2" in entry.contents]
    file = next(entry.folder.rglob(damage))
    file.write_bytes(content := file.read_bytes()[::-1])
    after = two.run(load_and_run, path, packed_cache=cache)
    assert (after[0].logits == before.logits).all()
    assert all(outcome.mapped_bytes for outcome in after)
    assert file.read_bytes() != content
