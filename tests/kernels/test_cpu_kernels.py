"""Each compiled kernel against the torch reference, for every vector width that this processor can run."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from rollserve_engine.kernels.cpu.jit.target import describe, host_target
from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.interface import BLOCK_SIZE, AttentionConfig, CacheShape, Rows, Span
from rollserve_engine.kernels.reference import TorchKernels

TARGETS = {"host": host_target()}
if host_target().lanes > 4:
    TARGETS["sse2"] = describe("x86-64", set())
if host_target().lanes > 8:
    TARGETS["avx2"] = describe("haswell", {"avx2", "fma", "f16c"})

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(params=TARGETS.values(), ids=TARGETS)
def target(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_product_on_odd_shapes(target, dtype):
    kernels = CpuKernels(dtype, 3, target)
    for inputs, parts in [(1, [1]), (7, [33]), (64, [40, 5, 83]), (130, [64, 64])]:
        weights = [torch.randn(outputs, inputs).to(dtype) for outputs in parts]
        bias = torch.randn(sum(parts))
        ours, reference = kernels.pack(weights, bias), REFERENCE.pack(weights, bias)
        for rows in [*range(15), 25, 97, 200]:
            x = torch.randn(rows, inputs)
            assert_close(ours(x), reference(x), atol=1e-4, rtol=1e-5)
        ids = torch.randperm(sum(parts))
        assert torch.equal(ours.lookup(ids), reference.lookup(ids))


def test_gated_product(target):
    weights, bias, x = [torch.randn(37, 20).bfloat16() for _ in range(2)], torch.randn(74), torch.randn(14, 20)
    x[0] *= 100  # far into both tails of the sigmoid
    ours = CpuKernels(torch.bfloat16, 2, target).pack(weights, bias, gated=True)
    assert_close(ours(x), REFERENCE.pack(weights, bias, gated=True)(x), atol=1e-4, rtol=1e-4)


def test_accumulating_product_writes_only_its_live_rows_and_columns(target):
    kernels = CpuKernels(torch.float32, 2, target)
    weight, x, buffer = torch.randn(21, 9), torch.randn(8, 9), torch.randn(8, 40)
    expected = buffer.clone()
    expected[:5, :21] += x[:5] @ weight.T
    kernels.program([kernels.pack([weight]).multiply(x, buffer[:, :21], Rows(5), accumulate=True)])()
    assert_close(buffer, expected)


def test_bfloat16_weights_keep_their_range(target):
    weight = torch.tensor([[1e30], [1e-30]]).bfloat16()
    assert torch.equal(CpuKernels(torch.bfloat16, 1, target).pack([weight])(torch.ones(1, 1)), weight.float().T)


def test_a_row_does_not_depend_on_its_batch_or_the_thread_count(target):
    weight, x = torch.randn(100, 300).bfloat16(), torch.randn(130, 300)
    together = CpuKernels(torch.bfloat16, 3, target).pack([weight])(x)
    alone = CpuKernels(torch.bfloat16, 1, target).pack([weight])
    assert torch.equal(together, torch.cat([alone(row[None]) for row in x]))


def test_threads_keep_the_order_of_a_long_program():
    kernels = CpuKernels(torch.float32, 5)
    shift = kernels.pack([torch.eye(200).roll(1, 0)])
    a, b, rows = torch.randn(3, 200), torch.empty(3, 200), Rows(3)
    start = a.clone()
    run = kernels.program([shift.multiply(a, b, rows), shift.multiply(b, a, rows)] * 7)
    for _ in range(301):
        run()
    assert torch.equal(a, start.roll(14 * 301, 1))


def on_both(target, start, ops_for):
    """What the compiled kernels leave in a copy of `start`, and what the reference does."""
    results = [start.clone(), start.clone()]
    for kernels, buffer in zip((CpuKernels(torch.float32, 2, target), REFERENCE), results, strict=True):
        kernels.program(ops_for(kernels, buffer))()
    return results


@pytest.mark.parametrize(("width", "turned"), [(6, 6), (64, 16), (70, 70)])
def test_norm_and_rotation(target, width, turned):
    weight, angles, rows = torch.randn(width), torch.randn(11, turned // 2), Rows(10)

    def ops_for(kernels, buffer):
        x = buffer[:, : 3 * width].unflatten(1, (3, width))
        return [kernels.rms_norm(x, weight, 1e-2, x, rows), kernels.rotate(x, angles.cos(), angles.sin(), rows)]

    assert_close(*on_both(target, torch.randn(11, 3 * width + 5), ops_for))


@pytest.mark.parametrize("width", [6, 70])
def test_layer_norm_far_from_zero_and_gathering(target, width):
    (weight, bias), rows = torch.randn(2, width), Rows(10)

    def ops_for(kernels, buffer):
        x, out = buffer[:, : 6 * width].unflatten(1, (6, width)), buffer[:, -6 * width :]
        return [
            kernels.layer_norm(x, weight, bias, 1e-2, x, rows),
            kernels.gather(x.flatten(1), torch.arange(6 * width).flip(0), out, rows),
        ]

    assert_close(*on_both(target, torch.randn(11, 12 * width + 5) + 300, ops_for), atol=1e-3, rtol=0)


def attend_in_steps(kernels, shape, rule, sequences, chunk_sizes):
    """Feed (q, k, v) sequences in chunks over shuffled blocks that earlier held NaN; give each one's output."""
    blocks = sum(math.ceil(len(q) / BLOCK_SIZE) for q, _, _ in sequences)
    cache = kernels.cache([CacheShape(1, 3, 2), shape], blocks)

    def step(spans, q, k, v):
        out = torch.full((*q.shape[:2], shape.value_width), math.nan)
        cache.begin_step(spans)
        kernels.program(cache.attend(1, q, k, v, out, rule))()
        return out

    stale = [torch.full((blocks * BLOCK_SIZE, *part.shape[1:]), math.nan) for part in sequences[0]]
    step([Span(0, blocks * BLOCK_SIZE, range(blocks))], *stale)
    chance = random.Random(1)
    free = chance.sample(range(blocks), blocks)
    tables = [[free.pop() for _ in range(math.ceil(len(q) / BLOCK_SIZE))] for q, _, _ in sequences]
    outputs = [[] for _ in sequences]
    while spans := {
        index: Span(len(done), min(chance.choice(chunk_sizes), len(sequences[index][0]) - len(done)), tables[index])
        for index, done in enumerate(outputs)
        if len(done) < len(sequences[index][0])
    }:
        parts = [[part[span.start :][: span.length] for part in sequences[index]] for index, span in spans.items()]
        out = step(list(spans.values()), *(torch.cat(column) for column in zip(*parts, strict=True)))
        for index, rows in zip(spans, out.split([span.length for span in spans.values()]), strict=True):
            outputs[index].extend(rows)
    return [torch.stack(rows) for rows in outputs]


def random_sequences(shape, group):
    widths = [(shape.heads * group, shape.key_width), (shape.heads, shape.key_width), (shape.heads, shape.value_width)]
    return [[torch.randn(length, *width) for width in widths] for length in (1, 16, 17, 150)]


@pytest.mark.parametrize(
    ("shape", "group", "rule"),
    [
        (CacheShape(3, 64, 64), 3, AttentionConfig(0.125)),
        (CacheShape(2, 24, 10), 1, AttentionConfig(0.3, window=6)),
        (CacheShape(1, 7, 80), 8, AttentionConfig(1.0, window=40, softcap=2.0, sinks=torch.linspace(-3, 3, 8))),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3), (torch.int8, 6e-2)])
def test_paged_attention(target, shape, group, rule, dtype, tolerance):
    sequences, kernels = random_sequences(shape, group), CpuKernels(torch.float32, 3, target)
    kernels.cache_dtype = torch.float32 if dtype == torch.float16 and not target.converts_float16 else dtype
    chunked = attend_in_steps(kernels, shape, rule, sequences, [1, 1, 2, 7, 40])
    assert_close(chunked, attend_in_steps(REFERENCE, shape, rule, sequences, [1, 5, 33]), atol=tolerance, rtol=0)
    assert_close(chunked, attend_in_steps(kernels, shape, rule, sequences, [999]), atol=0, rtol=0)


def test_an_8_bit_cache_scales_each_token_by_itself_and_a_bad_one_spoils_only_what_follows():
    shape, kernels = CacheShape(2, 64, 64), CpuKernels(torch.float32, 2)
    kernels.cache_dtype = torch.int8
    q, k, v = random_sequences(shape, 1)[3]
    v *= torch.logspace(-12, 12, len(v))[:, None, None]
    (expected,) = attend_in_steps(REFERENCE, shape, AttentionConfig(0.125), [(q, k, v)], [999])
    v[100, 0, 5] = math.inf
    (ours,) = attend_in_steps(kernels, shape, AttentionConfig(0.125), [(q, k, v)], [999])
    assert ((ours - expected).norm(dim=2) / expected.norm(dim=2))[:100].max() < 0.03
    assert ours[100:, 0].isnan().all()
    assert ours[100:, 1].isfinite().all()


def test_the_reference_is_ordinary_causal_attention():
    shape = CacheShape(2, 8, 8)
    sequences = random_sequences(shape, 2)
    outputs = attend_in_steps(REFERENCE, shape, AttentionConfig(8**-0.5), sequences, [1, 1, 9])
    for parts, output in zip(sequences, outputs, strict=True):
        q, k, v = (part.transpose(0, 1)[None] for part in parts)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        assert_close(output, expected[0].transpose(0, 1))


def test_summary_gives_the_first_best_token_and_flags_unusable_rows(target):
    logits = torch.randn(6, 1003) * 10
    logits[1, [700, 19, 1002]] = 99
    logits[2, 1002], logits[3, :900], logits[4, 5], logits[5, 1001] = 99, -math.inf, math.nan, math.inf
    tokens, logprobs = CpuKernels(torch.float32, 2, target).argmax_with_logprob(logits)
    expected_tokens, expected_logprobs = REFERENCE.argmax_with_logprob(logits)
    assert tokens[:4] == expected_tokens[:4]
    assert tokens[1:3] == [19, 1002]
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-5, nan_ok=True)
    assert [math.isnan(logprob) for logprob in logprobs] == [False] * 4 + [True] * 2


@pytest.mark.parametrize("exact", [False, True])
def test_gelu_on_odd_shapes_and_in_its_tails(target, exact):
    start = torch.randn(22, 41) * torch.logspace(-2, 4, 22)[:, None]
    ours, expected = on_both(
        target, start, lambda kernels, x: [kernels.gelu(x[:, :37], x[:, :37], Rows(21), exact=exact)]
    )
    assert_close(ours, expected, atol=1e-6, rtol=1e-5)
