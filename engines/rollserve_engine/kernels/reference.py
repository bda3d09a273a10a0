"""The kernels in plain torch. They run on any device, and the compiled ones are tested against them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..metadata.roles import Role
from .interface import (
    BLOCK_SIZE,
    AttentionConfig,
    CacheShape,
    Consumed,
    Gate,
    Kernels,
    Linear,
    PagedCache,
    Router,
    Routing,
    Rows,
    Span,
    StateShape,
    in_order,
    no_op,
)
from .recurrent import TorchStateCache

TorchOp = Callable[[], object]

# Bounds the keys that one batched attention call gathers from the cache.
GATHERED_TOKENS = 1 << 16
SCORES_AT_ONCE = 1 << 25  # A long prompt's queries attend a few at a time, so that no more scores are held than this.
GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    Gate.TANH_GELU: partial(functional.gelu, approximate="tanh"),
    Gate.SILU: functional.silu,
    Gate.SIGMOID: torch.sigmoid,
}


def joined(weights: Sequence[Tensor], device: torch.device, dtype: torch.dtype, consumed: Consumed) -> Tensor:
    sizes = [len(part) for part in weights]
    weight = torch.empty(sum(sizes), weights[0].shape[1], device=device, dtype=dtype)
    for part, rows in zip(weights, weight.split(sizes), strict=True):
        rows.copy_(part)  # `torch.cat` would leave a lazy weight lazy, to be dequantized in every step.
        consumed(part)
    return weight


class TorchLinear(Linear[TorchOp]):
    def __init__(self, weight: Tensor, bias: Tensor | None, gated: bool) -> None:
        self.weight, self.bias, self.gated = weight, bias, gated
        self.inputs = weight.shape[1]
        self.outputs = weight.shape[0] // (2 if gated else 1)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> TorchOp:
        return self.multiply_in_python(x, out, rows, accumulate)

    def __call__(self, x: Tensor) -> Tensor:
        product = functional.linear(x, self.weight, self.bias)
        if not self.gated:
            return product
        gate, up = product.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def lookup(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weight)


class SpanGroup(NamedTuple):
    """Spans of equal length, which attend in one call."""

    rows: Tensor  # [spans, length]
    positions: Tensor  # [spans, length]
    slots: Tensor  # [spans, context]
    earliest: int  # of the positions
    bidirectional: bool


def group_spans(spans: Sequence[Span]) -> list[list[tuple[int, Span]]]:
    """Batch the one-token spans, longest first so that little is padded. Each comes with its first row."""
    placed = list(zip(accumulate((span.length for span in spans), initial=0), spans, strict=False))
    groups = [[entry] for entry in placed if entry[1].length > 1]
    singles = sorted((entry for entry in placed if entry[1].length == 1), key=lambda entry: -entry[1].start)
    while singles:
        size = max(1, GATHERED_TOKENS // (singles[0][1].start + 1))
        groups.append(singles[:size])
        del singles[:size]
    return groups


class SlotCache(PagedCache[TorchOp]):
    """For each layer, keys and values as [slot, head, width]."""

    def __init__(self, shapes: Sequence[CacheShape], blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        def allocate(heads: int, width: int) -> Tensor:
            return torch.empty(blocks * BLOCK_SIZE, heads, width, device=device, dtype=dtype)

        self.device = device
        self.keys = [allocate(shape.heads, shape.key_width) for shape in shapes]
        self.values = [allocate(shape.heads, shape.value_width) for shape in shapes]

    def tensors(self, block: int) -> list[Tensor]:
        return [layer[block * BLOCK_SIZE :][:BLOCK_SIZE] for layer in (*self.keys, *self.values)]


class TorchCache(SlotCache):
    def __init__(self, shapes: Sequence[CacheShape], blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(shapes, blocks, device, dtype)
        self.groups: list[SpanGroup] = []
        self.slots = torch.empty(0, dtype=torch.long)

    def begin_step(self, spans: Sequence[Span]) -> None:
        slots = [
            span.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
            for span in spans
            for position in range(span.start, span.start + span.length)
        ]
        self.slots = torch.tensor(slots, device=self.device)
        self.groups = [self._locate(members) for members in group_spans(spans)]

    def _locate(self, members: list[tuple[int, Span]]) -> SpanGroup:
        width = max(len(span.blocks) for _, span in members)
        tables = [[*span.blocks, *[0] * (width - len(span.blocks))] for _, span in members]
        first_rows, starts = torch.tensor([(row, span.start) for row, span in members], device=self.device).T
        offsets = torch.arange(members[0][1].length, device=self.device)
        positions = starts[:, None] + offsets
        context = torch.arange(max(span.start + span.length for _, span in members), device=self.device)
        # Padding repeats a real token: unwritten memory may hold NaN, which a zero weight does not cancel.
        written = torch.minimum(context, positions[:, -1:])
        slots = torch.tensor(tables, device=self.device).gather(1, written // BLOCK_SIZE) * BLOCK_SIZE
        bidirectional = len(members) == 1 and members[0][1].bidirectional
        rows, earliest = first_rows[:, None] + offsets, min(span.start for _, span in members)
        return SpanGroup(rows, positions, slots + written % BLOCK_SIZE, earliest, bidirectional)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, rule: AttentionConfig) -> list[TorchOp]:
        keys, values = self.keys[layer], self.values[layer]

        def run() -> None:
            if k.shape[1]:
                keys[self.slots] = k[: len(self.slots)].to(keys.dtype)
                values[self.slots] = v[: len(self.slots)].to(values.dtype)
            for group in self.groups:
                _attend_in_slices(group, q, keys, values, out, rule)

        return [run]


def _attend_in_slices(
    group: SpanGroup, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, rule: AttentionConfig
) -> None:
    first_key = 0 if rule.window is None else max(0, group.earliest - rule.window + 1)
    slots = group.slots[:, first_key:]
    k, v = keys[slots].float(), values[slots].to(q.dtype)
    context = torch.arange(first_key, group.slots.shape[1], device=q.device)
    at_once = max(1, SCORES_AT_ONCE // (slots.numel() * q.shape[1]))
    for rows, positions in zip(group.rows.split(at_once, 1), group.positions.split(at_once, 1), strict=True):
        distance = positions[..., None] - context
        if rule.bidirectional and group.bidirectional:
            distance.clamp_(min=0)
        out[rows] = attention(q[rows], k, v, distance, rule)


def attention(q: Tensor, k: Tensor, v: Tensor, distance: Tensor, rule: AttentionConfig) -> Tensor:
    """Grouped-query attention over [spans, tokens, heads, width] tensors.

    `distance` is [spans, queries, keys]: the query's position minus the key's.
    """
    grouped = q.unflatten(2, (k.shape[2], -1)).float()
    scores = torch.einsum("sqhgd,skhd->shgqk", grouped, k.float()).mul_(rule.scale)
    if rule.softcap:
        scores = scores.div_(rule.softcap).tanh_().mul_(rule.softcap)
    masked = distance < 0 if rule.window is None else (distance < 0) | (distance >= rule.window)
    scores.masked_fill_(masked[:, None, None], -torch.inf)
    if rule.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = rule.sinks.to(scores).view(1, k.shape[2], -1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return torch.einsum("shgqk,skhd->sqhgd", weights.to(q.dtype), v.to(q.dtype)).flatten(2, 3)


class TorchRouter(Router[TorchOp]):
    """Its `multiply` waits for the device to learn which experts were chosen, so it cannot be part of a CUDA graph."""

    def __init__(self, routing: Routing, device: torch.device) -> None:
        self._routing, self.sorted_rows = routing, Rows(0)
        self._scales = (torch.ones(routing.experts) if routing.scales is None else routing.scales).float().to(device)
        self._bounds = torch.arange(routing.experts + 1, device=device)

    def route(self, logits: Tensor, x: Tensor, out: Tensor, rows: Rows) -> TorchOp:
        _, top_k, normalized, _ = self._routing

        def run() -> None:
            weights, chosen = logits[: rows.value].float().softmax(-1).topk(top_k)
            self._weights = (weights / weights.sum(-1, keepdim=True) if normalized else weights) * self._scales[chosen]
            by_expert, order = chosen.flatten().sort(stable=True)
            self._places = order.argsort().view_as(chosen)
            self._offsets = torch.searchsorted(by_expert, self._bounds, out_int32=True)  # of each expert's rows
            self.sorted_rows.value = len(order)
            out[: len(order)] = x[order // top_k]

        return run

    def multiply(self, experts: Sequence[Linear[TorchOp]], x: Tensor, out: Tensor) -> TorchOp:
        def run() -> None:
            for expert, (first, end) in zip(experts, pairwise(self._offsets.tolist()), strict=True):
                if first < end:
                    out[first:end] = expert(x[first:end])

        return run

    def combine(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool) -> TorchOp:
        write = Tensor.add_ if accumulate else Tensor.copy_
        return lambda: write(out[: rows.value], (x[self._places] * self._weights[..., None]).sum(1).to(out.dtype))


class TorchKernels(Kernels[TorchOp]):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.cache_dtype = device, dtype, dtype
        self.description = f"torch kernels on {device}"

    @property
    def waits_for_device(self) -> bool:
        """Whether a step's work may depend on more than its size, so that it cannot be recorded as a CUDA graph."""
        return True

    def pack(
        self,
        weights: Sequence[Tensor],
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        role: Role = Role.OTHER,
        consumed: Consumed = no_op,
    ) -> Linear[TorchOp]:
        weight = joined(weights, self.device, self.dtype, consumed)
        return TorchLinear(weight, None if bias is None else bias.to(self.device, self.dtype), gated)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, rows: Rows) -> TorchOp:
        weight = weight.to(self.device, self.dtype, copy=True)
        return lambda: out[: rows.value].copy_(functional.rms_norm(x[: rows.value], weight.shape, weight, epsilon))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor, rows: Rows) -> TorchOp:
        weight, bias = (vector.to(self.device, self.dtype, copy=True) for vector in (weight, bias))
        return lambda: out[: rows.value].copy_(
            functional.layer_norm(x[: rows.value], weight.shape, weight, bias, epsilon)
        )

    def gelu(self, x: Tensor, out: Tensor, rows: Rows, *, exact: bool) -> TorchOp:
        form = "none" if exact else "tanh"
        return lambda: out[: rows.value].copy_(functional.gelu(x[: rows.value], approximate=form))

    def gate(self, gate: Tensor, x: Tensor, out: Tensor, rows: Rows, function: Gate) -> TorchOp:
        return lambda: out[: rows.value].copy_(GATES[function](gate[: rows.value]) * x[: rows.value])

    def clamped_swiglu(self, x: Tensor, out: Tensor, rows: Rows, alpha: float, limit: float) -> TorchOp:
        def run() -> None:
            gate, value = x[: rows.value, ::2].clamp(max=limit), x[: rows.value, 1::2].clamp(-limit, limit)
            out[: rows.value] = gate * torch.sigmoid(gate * alpha) * (value + 1)

        return run

    def add(self, x: Tensor, out: Tensor, rows: Rows, scale: float = 1.0) -> TorchOp:
        if scale == 1:
            return lambda: out[: rows.value].add_(x[: rows.value])
        return lambda: out[: rows.value].add_(x[: rows.value]).mul_(scale)

    def softcap(self, x: Tensor, cap: float, rows: Rows) -> TorchOp:
        return lambda: x[: rows.value].div_(cap).tanh_().mul_(cap)

    def router(self, routing: Routing, max_rows: int) -> TorchRouter:
        return TorchRouter(routing, self.device)

    def gather(self, x: Tensor, columns: Tensor, out: Tensor, rows: Rows) -> TorchOp:
        columns = columns.to(self.device)
        return lambda: out[: rows.value].copy_(x[: rows.value].index_select(1, columns))

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, rows: Rows) -> TorchOp:
        def run() -> None:
            live, c, s = x[: rows.value, :, : 2 * cos.shape[1]], cos[: rows.value, None], sin[: rows.value, None]
            low, high = live.chunk(2, dim=-1)
            live.copy_(torch.cat([low * c - high * s, high * c + low * s], dim=-1))

        return run

    def cache(self, shapes: Sequence[CacheShape], blocks: int) -> PagedCache[TorchOp]:
        return TorchCache(shapes, blocks, self.device, self.cache_dtype)

    def state_cache(self, shapes: Sequence[StateShape], slots: int) -> TorchStateCache:
        return TorchStateCache(shapes, slots, self.device)

    def program(self, ops: Sequence[TorchOp]) -> Callable[[], None]:
        return in_order(ops)

    def argmax_with_logprob(self, logits: Tensor) -> tuple[list[int], list[float]]:
        return logits.argmax(-1).tolist(), logits.float().log_softmax(-1).amax(-1).tolist()
