"""The paged cache on a GPU, the launches that write and read it, and their CUDA graphs."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from ..interface import AttentionConfig, CacheShape, Rows, Span
from ..reference import SlotCache, TorchOp
from . import attention, rowwise
from .plan import TILE_TOKENS, Extent, lay_out, padded_extents
from .rowwise import ELEMENTS, lanes_for, row_stride

NO_WINDOW = 1 << 30
# Keys are split until a step has about this many programs: a few for each multiprocessor of a large card.
BUSY_PROGRAMS = 512
MAX_SPLITS = 32
# Of a block of queries, keys or values. Shared memory holds up to five.
BLOCK_BYTES = 16 << 10
# Graphs read their plan at a fixed address. This is room for the block tables of 16 million tokens.
RECORDED_PLAN_SIZE = 1 << 20


class Recorder:
    """Captures steps as CUDA graphs, one launch each. They never run at once, so they share their scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            run()  # cuBLAS sets itself up for a stream and a shape on first use, which cannot be recorded.
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        return graph.replay


class TritonCache(SlotCache):
    def __init__(self, shapes: Sequence[CacheShape], blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(shapes, blocks, device, dtype)
        self._extent = Extent(0, 0, 0)
        self._plan = self._recorded_plan = torch.empty(0, dtype=torch.int32, device=device)
        self._graphs: dict[Extent, Callable[[], None]] = {}
        self._replay: Callable[[], None] | None = None

    def begin_step(self, spans: Sequence[Span]) -> None:
        needed = Extent.of(spans)
        self._extent = next((extent for extent in self._graphs if extent.holds(needed)), needed)
        plan = lay_out(spans, self._extent)
        self._replay = self._graphs.get(self._extent) if len(plan) <= len(self._recorded_plan) else None
        if self._replay:
            self._plan = self._recorded_plan
            self._plan[: len(plan)].copy_(plan, non_blocking=True)
        else:
            self._plan = plan.to(self.device, non_blocking=True)

    def record(
        self, run: Callable[[], None], rows: Rows, max_rows: int, max_sequences: int, others: Sequence[Self] = ()
    ) -> Callable[[], None]:
        recorder, graphs, caches = Recorder(self.device), {}, (self, *others)
        for cache in caches:
            cache._plan = cache._recorded_plan = cache._plan.new_empty(RECORDED_PLAN_SIZE)
        extents = padded_extents(max_rows, max_sequences)
        for extent in sorted(extents, reverse=True):  # The smaller ones then fit in the first one's scratch memory.
            for cache in caches:
                cache._extent, rows.value = extent, extent.rows
                cache._plan[: extent.tables_at].copy_(lay_out([], extent))
            graphs[extent] = recorder(run)
        for cache in caches:
            cache._graphs = {extent: graphs[extent] for extent in extents}

        def step() -> None:
            (self._replay if self._replay and all(cache._replay for cache in others) else run)()

        return step

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, rule: AttentionConfig) -> list[TorchOp]:
        keys, values = self.keys[layer], self.values[layer]
        heads, (kv_heads, key_width), value_width = q.shape[1], keys.shape[1:], values.shape[2]
        fits = not k.shape[1] or (k.shape[1:], v.shape[1:]) == (keys.shape[1:], values.shape[1:])
        if not fits or q.shape[2] != key_width or heads % kv_heads:
            raise ValueError(f"attention {layer} was given tensors that do not fit its cache")
        group, key_lanes, value_lanes = heads // kv_heads, lanes_for(key_width), lanes_for(value_width)
        # Float32 products run on registers, not on the matrix units.
        largest = 32 if q.dtype == torch.float32 else 64
        block = max(16, min(largest, BLOCK_BYTES // (max(key_lanes, value_lanes) * q.itemsize)))
        sinks = None if rule.sinks is None else rule.sinks.to(self.device).contiguous()
        window = NO_WINDOW if rule.window is None else min(rule.window, NO_WINDOW)
        scoring = (window, float(rule.scale), float(rule.softcap) if rule.softcap else None, rule.bidirectional)
        out_row = row_stride(out)
        shape = (row_stride(q), out_row, kv_heads, group, key_width, value_width, key_lanes, value_lanes)
        sizes = (kv_heads * key_width, kv_heads * value_width)
        stored = (row_stride(k), row_stride(v), *sizes, ELEMENTS)

        def launch(tiles: int, at: int, tokens: int, queries: int, splits: int, partials: Tensor | None) -> None:
            grid = (tiles * splits, kv_heads, -(-tokens * group // queries))
            tensors = (q, keys, values, out, partials, sinks, self._plan)
            attention.attend[grid](*tensors, at, splits, *scoring, *shape, queries, block, num_stages=2)

        def run() -> None:
            extent = self._extent
            if k.shape[1]:
                rowwise.store[extent.rows, -(-max(sizes) // ELEMENTS)](k, v, keys, values, self._plan, *stored)
            if extent.tiles:
                launch(extent.tiles, extent.tiles_at, TILE_TOKENS, block, 1, None)
            if extent.decodes:
                splits = min(MAX_SPLITS, -(-BUSY_PROGRAMS // (extent.decodes * kv_heads)))
                partials = q.new_empty((extent.decodes, heads, splits, value_width + 2), dtype=torch.float32)
                launch(extent.decodes, extent.decodes_at, 1, 16, splits, partials)
                attention.merge[extent.decodes, heads](
                    partials, out, self._plan, extent.decodes_at, splits, out_row, value_width, value_lanes, MAX_SPLITS
                )

        return [run]
