"""Each Triton kernel against the torch reference in float32."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from rollserve_engine.kernels.cuda.plan import Extent, padded_extents
from rollserve_engine.kernels.interface import BLOCK_SIZE, AttentionConfig, CacheShape, Rows, Span
from rollserve_engine.kernels.reference import TorchKernels, attention
from tests.support.gpu import HAS_GPU, assert_near, noise

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(("heads", "width", "turned"), [(3, 6, 6), (3, 16, 4), (40, 70, 70), (1, 4100, 4100)])
def test_norm_and_rotation(kernels, heads, width, turned):
    start, weight, angles = noise(kernels, 3, heads * width + 5), noise(kernels, width), torch.randn(3, turned // 2)
    results = []
    for each in (kernels, REFERENCE):
        buffer, rows, turn = start.to(each.device, each.dtype, copy=True), Rows(2), angles.to(each.device)
        x = buffer[:, : heads * width].unflatten(1, (heads, width))
        each.program([each.rms_norm(x, weight, 1e-2, x, rows), each.rotate(x, turn.cos(), turn.sin(), rows)])()
        results.append(buffer)
    assert_near(*results)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("gated", "accumulate"), [(False, False), (True, False), (False, True), (True, True)])
def test_products_write_only_their_live_rows(kernels, gated, accumulate, biased):
    weights = [noise(kernels, 1030, 9) / 4 for _ in range(1 + gated)]
    bias = noise(kernels, 1030 * len(weights)) / 4 if biased else None
    x, start, results = noise(kernels, 4, 9), noise(kernels, 4, 1030), []
    for each in (kernels, REFERENCE):
        given, out = (tensor.to(each.device, each.dtype, copy=True) for tensor in (x, start))
        each.program([each.pack(weights, bias, gated=gated).multiply(given, out, Rows(3), accumulate=accumulate)])()
        results.append(out)
    assert_near(*results)


def poisoned_cache(kernels, shape, blocks):
    cache = kernels.cache([CacheShape(1, 3, 2), shape], blocks)
    for tensor in (*cache.keys, *cache.values):
        tensor.fill_(math.nan)
    return cache


def check_attention(kernels, heads, shape, rule, steps):
    """`steps` has each sequence's chunk length in each step. The blocks are shuffled, and hold NaN until written."""
    lengths = [sum(column) for column in zip(*steps, strict=True)]
    sizes = [(heads, shape.key_width), (shape.heads, shape.key_width), (shape.heads, shape.value_width)]
    sequences = [[noise(kernels, length, *size) for size in sizes] for length in lengths]
    needed = [math.ceil(length / BLOCK_SIZE) for length in lengths]
    free = random.Random(0).sample(range(sum(needed)), sum(needed))
    cache, tables = poisoned_cache(kernels, shape, sum(needed)), [[free.pop() for _ in range(n)] for n in needed]
    done = [0] * len(lengths)
    for step in steps:
        spans = {index: Span(done[index], length, tables[index]) for index, length in enumerate(step) if length}
        parts = [[part[span.start :][: span.length] for part in sequences[index]] for index, span in spans.items()]
        q, k, v = (torch.cat(column) for column in zip(*parts, strict=True))
        out = q.new_full((len(q), heads, shape.value_width), math.nan)
        cache.begin_step(list(spans.values()))
        kernels.program(cache.attend(1, q, k, v, out, rule))()
        for (index, span), rows in zip(spans.items(), out.split([s.length for s in spans.values()]), strict=True):
            done[index] = end = span.start + span.length
            q, k, v = (part[None, :end].float().cpu() for part in sequences[index])
            distance = torch.arange(span.start, end)[None, :, None] - torch.arange(end)
            assert_near(rows, attention(q[:, span.start :], k, v, distance, rule)[0])


@pytest.mark.parametrize("window", [None, 5])
def test_the_tokens_of_a_bidirectional_span_see_one_another(kernels, window):
    rule, (q, k, v) = AttentionConfig(0.3, window, bidirectional=True), (noise(kernels, 75, 1, 16) for _ in range(3))
    cache, out = poisoned_cache(kernels, CacheShape(1, 16, 16), 5), torch.zeros_like(q)
    cache.begin_step([Span(0, 3, range(5)), Span(3, 70, range(5), bidirectional=True), Span(73, 2, range(5))])
    kernels.program(cache.attend(1, q, k, v, out, rule))()
    distance = torch.arange(75)[:, None] - torch.arange(75)
    distance[3:73, 3:73].clamp_(min=0)
    assert_near(out, attention(*(part[None].float().cpu() for part in (q, k, v)), distance[None], rule)[0])


CASES = {
    "plain": (2, CacheShape(2, 16, 16), {}),
    "groups of three, odd widths": (6, CacheShape(2, 20, 10), {}),
    "more heads than a block has rows": (18, CacheShape(1, 8, 24), {}),
    "window": (2, CacheShape(1, 16, 16), {"window": 6}),
    "window of one": (1, CacheShape(1, 16, 16), {"window": 1}),
    "softcap": (2, CacheShape(1, 16, 16), {"softcap": 1.5}),
    "sinks": (4, CacheShape(2, 16, 16), {"sinks": torch.tensor([-2.0, 0.5, 3.0, 200.0])}),
    "wide": (2, CacheShape(1, 256, 192), {"scale": 0.06}),
}


@pytest.mark.parametrize(("heads", "shape", "options"), CASES.values(), ids=CASES)
def test_attention_on_prompts_beside_single_tokens(kernels, heads, shape, options):
    long = 70 if heads < 8 else 9
    steps = [(1, long, 15), (17, 1, 1), (1, 2, 1)]
    check_attention(kernels, heads, shape, AttentionConfig(**{"scale": 0.3} | options), steps)


@pytest.mark.parametrize(
    "options", [{}, {"window": 140, "softcap": 4.0, "sinks": torch.tensor([5.0])}], ids=["plain", "all"]
)
def test_a_long_context_is_split_and_joined(kernels, options):
    steps = [(9000 if HAS_GPU else 270, 1), (1, 1)]
    check_attention(kernels, 1, CacheShape(1, 16, 16), AttentionConfig(0.5, **options), steps)


def test_padding_touches_neither_the_cache_nor_a_live_row(kernels):
    shape, spans, results = CacheShape(1, 16, 16), [Span(0, 1, [1]), Span(0, 3, [0])], []
    q, k, v = (noise(kernels, 8, 1, 16) for _ in range(3))
    for tensor in (q, k, v):
        tensor[4:] = math.inf
    for recorded in ({}, {Extent(8, 3, 2): None}):
        cache, out = poisoned_cache(kernels, shape, 2), torch.zeros_like(q)
        cache._graphs = recorded
        cache.begin_step(spans)
        assert cache._extent.rows == (8 if recorded else 4)
        kernels.program(cache.attend(1, q, k, v, out, AttentionConfig(0.3)))()
        results.append((out, cache.keys[1], cache.values[1]))
    assert_close(*results, equal_nan=True)


@pytest.mark.parametrize(("max_rows", "max_sequences"), [(19, 1), (19, 4), (2080, 32), (2348, 300)])
def test_every_batch_of_single_tokens_has_a_graph_that_fits_the_buffers(max_rows, max_sequences):
    extents = padded_extents(max_rows, max_sequences)
    assert all(extent.decodes <= extent.rows <= max_rows for extent in extents)
    for size in range(1, max_sequences + 1):
        chosen = next(extent for extent in extents if extent.holds(Extent(size, size, 0)))
        assert (chosen.tiles, chosen.rows < 2 * size) == (0, True)
